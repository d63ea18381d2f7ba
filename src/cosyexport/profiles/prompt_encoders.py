"""The prompt encoders as graphs. They come with the checkpoint as ONNX files, so they have no PyTorch module."""

from __future__ import annotations

from cosyexport.profiles.rungs import FP16, FP32
from cosyexport.profiles.spec import Axis, GraphSpec, Memory, Profile, Range, TensorSpec

FRAMES_PER_TOKEN = 4
DIGITS_PER_TOKEN = 8
TOKENS = Axis("tokens")  # of 40 ms
FRAMES = Axis("tokens", FRAMES_PER_TOKEN)
MASK = TensorSpec("mask", (FRAMES,))  # 1 for the recording, 0 for the padding
# A recording is padded to 10 s or to 30 s. Both are whole numbers of the speaker encoder's pooling windows, of 2 s.
PADDED = Profile("padded", {"tokens": Range(250, 250, 750)})
BUCKETS = {"tokens": (250,)}

SPEAKER_ENCODER = GraphSpec(
    name="speaker_encoder",
    inputs=(TensorSpec("features", (1, FRAMES, 80)), MASK),
    outputs=(TensorSpec("speaker", (192,)),),
    profiles=(PADDED,),
    ladder=(FP32,),
    quantity="speaker",
    network="speaker_encoder",
    weights="speaker_encoder",
    buckets=BUCKETS,
    memory=Memory(compiling_gb=1.0),
)
SPEECH_TOKENIZER = GraphSpec(
    name="speech_tokenizer",
    inputs=(TensorSpec("features", (1, 128, FRAMES)), MASK),
    # Parity tells a value on a rounding edge from a wrong token by the digits before they are rounded.
    outputs=(TensorSpec("tokens", (TOKENS,), "int32"), TensorSpec("unrounded", (Axis("tokens", DIGITS_PER_TOKEN),))),
    profiles=(PADDED,),
    ladder=(FP16, FP32),
    quantity="digits",
    network="speech_tokenizer",
    weights="speech_tokenizer",
    buckets=BUCKETS,
    memory=Memory(weight_copies=4.0),
)
PROMPT_ENCODERS = {spec.name: spec for spec in (SPEAKER_ENCODER, SPEECH_TOKENIZER)}


def encoder_file(spec: GraphSpec) -> str:
    """Its name in a bundle's `frontend/`."""
    return f"{spec.name}.onnx"
