"""The prompt encoders as graphs. They come with the checkpoint as ONNX files, so they have no PyTorch module."""

from __future__ import annotations

import math

from cosyexport.profiles.rungs import FP16_GUARDED, FP32
from cosyexport.profiles.spec import Axis, GraphSpec, Memory, Profile, Range, Sizes, TensorSpec

FRAMES = Axis("frames")  # of 10 ms
FRAMES_PER_TOKEN = 4
DIGITS_PER_TOKEN = 8
ANY_RECORDING = Profile("any", {"frames": Range(8, 600, 3000)})  # 0.1 to 30 s


class _PerToken(TensorSpec):
    """Flat, with `shape[0]` values for each token. The last token may have fewer frames than the others."""

    def sized(self, sizes: Sizes) -> tuple[int, ...]:
        (values,) = super().sized(sizes)
        return (values * math.ceil(sizes["frames"] / FRAMES_PER_TOKEN),)


# Neither is padded to a bucket: both see all of a recording at once, so padding would change what they give.
SPEAKER_ENCODER = GraphSpec(
    name="speaker_encoder",
    inputs=(TensorSpec("features", (1, FRAMES, 80)),),
    outputs=(TensorSpec("speaker", (192,)),),
    profiles=(ANY_RECORDING,),
    ladder=(FP32,),
    quantity="speaker",
    network="speaker_encoder",
    weights="speaker_encoder",
    buckets={},
    memory=Memory(compiling_gb=1.0),
)
SPEECH_TOKENIZER = GraphSpec(
    name="speech_tokenizer",
    inputs=(TensorSpec("features", (1, 128, FRAMES)),),
    # Parity tells a value on a rounding edge from a wrong token by the digits before they are rounded.
    outputs=(_PerToken("tokens", (1,), "int32"), _PerToken("unrounded", (DIGITS_PER_TOKEN,))),
    profiles=(ANY_RECORDING,),
    ladder=(FP16_GUARDED, FP32),
    quantity="digits",
    network="speech_tokenizer",
    weights="speech_tokenizer",
    buckets={},
    memory=Memory(weight_copies=4.0),
)
PROMPT_ENCODERS = {spec.name: spec for spec in (SPEAKER_ENCODER, SPEECH_TOKENIZER)}


def encoder_file(spec: GraphSpec) -> str:
    """Its name in a bundle's `frontend/`."""
    return f"{spec.name}.onnx"
