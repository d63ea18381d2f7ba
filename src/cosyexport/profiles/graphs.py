"""The graphs that the runtime runs. Their inputs and outputs are float32 or int32 on every rung, the KV cache aside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.profiles.encoder_cache import encoder_with_cache
from cosyexport.profiles.flow_cache import with_cache
from cosyexport.profiles.rungs import BF16, FLOW_LADDER, FP16, FP16_GUARDED, FP32, FP32_SPLIT
from cosyexport.profiles.spec import Axis, GraphSpec, Limits, Memory, Profile, Range, TensorSpec

MIN_FRAMES = 4
USUAL_FRAMES = 500
# No profile has both the largest batch and the longest length: 32 rows of 3000 frames have 9 GB of scores.
WIDE_FLOW_FRAMES = 1000
WIDE_VOCODER_FRAMES = 256
MIN_CONTEXT = 64  # tokens
USUAL_CONTEXT = 512
# A kernel that TensorRT-RTX 1.4 compiled for one row is reused for more, and then misreads what is added to its
# product. A second row costs nothing: a step's time goes into reading the weights.
MIN_DECODE_ROWS = 2
PREFILL_TOKENS = 512  # a longer prompt goes in several calls

POWERS_OF_TWO = tuple(2**n for n in range(16))
FLOW_REQUESTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
FLOW_FRAMES = (*range(64, 1024, 64), *range(1024, 3072, 256), *range(3072, 15000, 1024))
# Few, because TensorRT-RTX takes seconds to compile the convolutions for each. By default, a stream's head start fits
# the smallest, its first two chunks the next, and each later one the third.
VOCODER_BUCKETS = {"rows": POWERS_OF_TWO, "frames": (64, 160, *POWERS_OF_TWO[8:])}

ROWS = Axis("rows")
FRAMES = Axis("frames")
TOKENS = Axis("tokens")
LENGTHS = TensorSpec("lengths", (ROWS,), "int32")

Item = TypeVar("Item")


def runtime_graphs(dims: ModelDims, limits: Limits) -> dict[str, GraphSpec]:
    """Declare the model's graphs, by name. A declaration returns None for a model that has no such graph."""
    declarations = _talker, _encoder, _encoder_cached, _flow, _flow_cached, _pitch, _source, _vocoder
    specs = {}
    for declare in declarations:
        spec = declare(dims, limits)
        if spec:
            specs[spec.name] = spec
    return specs


def cache_inputs(slabs: Sequence[Item]) -> dict[str, Item]:
    """The talker's cache by input name: block 0's keys, its values, block 1's keys and so on."""
    return {f"{('keys', 'values')[n % 2]}_{n // 2}": slab for n, slab in enumerate(slabs)}


def scores_gb(dims: ModelDims, pairs: int) -> float:
    """The memory that a CPU needs for the estimator's scores of so many pairs of frames: in float32, twice over."""
    return 2 * 4 * dims.flow.estimator.heads * pairs / 1e9


def _span(minimum: int, optimum: int, maximum: int) -> Range:
    return Range(minimum, min(optimum, maximum), maximum)


def _long_and_wide(axis: str, long: Range, wide: int, requests: int, rows_each: int = 1) -> tuple[Profile, ...]:
    alone = Profile("long", {"rows": Range(rows_each, rows_each, rows_each), axis: long})
    if requests == 1:
        return (alone,)
    rows = _span(2 * rows_each, 8 * rows_each, requests * rows_each)
    return alone, Profile("wide", {"rows": rows, axis: _span(long.minimum, wide // 2, min(wide, long.maximum))})


def _talker(dims: ModelDims, limits: Limits) -> GraphSpec:
    """Declare the talker. Prefill and decode are two profiles of one graph, so that they share their weights.

    The graph only reads the cache: the caller writes `entries` into it, from position `past` on.
    `logits` follow the new position `last`, and new positions after it are padding.
    """
    talker = dims.talker
    new = Axis("new")
    slab = ROWS, talker.kv_heads, Axis("context"), talker.head_dim
    context = _span(MIN_CONTEXT, USUAL_CONTEXT, limits.max_context)
    prefill = _span(2, 192, min(PREFILL_TOKENS, limits.max_context))
    return GraphSpec(
        "talker",
        inputs=(
            TensorSpec("embeddings", (ROWS, new, talker.width)),
            TensorSpec("past", (ROWS,), "int32"),
            TensorSpec("last", (ROWS,), "int32"),
            *(TensorSpec(name, slab, "rung") for name in cache_inputs(range(2 * talker.layers))),
        ),
        outputs=(
            TensorSpec("logits", (ROWS, talker.head_size)),
            TensorSpec("entries", (2 * talker.layers, ROWS, talker.kv_heads, new, talker.head_dim), "rung"),
        ),
        profiles=(
            Profile(
                "decode",
                {
                    "rows": Range(MIN_DECODE_ROWS, MIN_DECODE_ROWS, max(MIN_DECODE_ROWS, limits.max_batch)),
                    "new": Range(1, 1, 1),
                    "context": context,
                },
            ),
            Profile("prefill", {"rows": Range(1, 1, 1), "new": prefill, "context": context}),
        ),
        ladder=(FP16, FP16_GUARDED, BF16, FP32, FP32_SPLIT),
        quantity="logits",
        network="talker",
        weights="llm",
        stage="talker",
        blamed_for=("logits",),
        memory=Memory(weight_copies=1.5),
        buckets={"rows": POWERS_OF_TWO, "new": (16, 128, 256), "context": POWERS_OF_TWO[8:]},
        specialized=True,
        has_few_rows=True,
        refittable=not talker.quantization,  # a refit would leave the 8-bit values as they were
        blocks=tuple(f"blocks.{n}" for n in range(talker.layers)),
    )


def _encoder(dims: ModelDims, limits: Limits) -> GraphSpec:
    """Declare the token encoder.

    In an encoder that attends, token `t` of a row sees the first `visible[row, t]` tokens.
    """
    flow = dims.flow
    attends = dims.flow.encoder.conformer is not None

    def tokens(frames: int) -> int:
        return frames // flow.frames_per_token + flow.encoder.lookahead

    long = _span(1, tokens(USUAL_FRAMES), tokens(limits.max_frames))
    return GraphSpec(
        "encoder",
        inputs=(
            TensorSpec("tokens", (ROWS, TOKENS), "int32"),
            LENGTHS,
            TensorSpec("speaker", (ROWS, flow.speaker_size)),
            *([TensorSpec("visible", (ROWS, TOKENS), "int32")] if attends else []),
        ),
        outputs=(
            TensorSpec("mu", (ROWS, Axis("tokens", flow.frames_per_token), dims.mel.bins)),
            TensorSpec("spks", (ROWS, dims.mel.bins)),
        ),
        profiles=_long_and_wide("tokens", long, tokens(WIDE_FLOW_FRAMES), limits.max_batch),
        ladder=(FP32, FP32_SPLIT) if attends else (FP32,),
        quantity="encoding",
        network="flow.encoder",
        weights="flow",
        buckets={"rows": FLOW_REQUESTS, "tokens": tuple(map(tokens, POWERS_OF_TWO[7:]))},
    )


def _encoder_cached(dims: ModelDims, limits: Limits) -> GraphSpec | None:
    flow = _flow_cached(dims, limits)
    return flow and encoder_with_cache(_encoder(dims, limits), dims.flow, limits, flow.longest("blocks"))


def _flow(dims: ModelDims, limits: Limits) -> GraphSpec:
    """Declare one call of the estimator at Euler step `step`. A request takes two rows, or one without guidance.

    Frame `t` of a row attends to the first `visible[row, t]` frames. That one input carries the row's
    length and its chunk borders, wherever they lie.
    """
    mel = ROWS, FRAMES, dims.mel.bins
    long = _span(MIN_FRAMES, USUAL_FRAMES, limits.max_frames)
    profiles = _long_and_wide("frames", long, WIDE_FLOW_FRAMES, limits.max_batch, rows_each=dims.flow.rows)
    largest = max(p.ranges["rows"].maximum * p.ranges["frames"].maximum ** 2 for p in profiles)
    return GraphSpec(
        "flow",
        inputs=(
            *(TensorSpec(name, mel) for name in ("x", "mu", "cond")),
            TensorSpec("spks", (ROWS, dims.mel.bins)),
            TensorSpec("visible", (ROWS, FRAMES), "int32"),
            TensorSpec("step", (1,), "int32"),
        ),
        outputs=(TensorSpec("velocity", mel),),
        profiles=profiles,
        ladder=FLOW_LADDER,
        quantity="velocity",
        network="flow.estimator",
        weights="flow",
        blamed_for=("mel", "mel_streaming"),
        memory=Memory(weight_copies=1.5, on_cpu_gb=scores_gb(dims, largest)),
        buckets={"rows": tuple(dims.flow.rows * requests for requests in FLOW_REQUESTS), "frames": FLOW_FRAMES},
        fused_attention=True,
        blocks=dims.flow.estimator.block_names,
    )


def _flow_cached(dims: ModelDims, limits: Limits) -> GraphSpec | None:
    return with_cache(_flow(dims, limits), dims, limits)


def _vocoder_profiles(limits: Limits) -> tuple[Profile, ...]:
    long = _span(MIN_FRAMES, USUAL_FRAMES, max(limits.max_frames, WIDE_VOCODER_FRAMES))
    return _long_and_wide("frames", long, WIDE_VOCODER_FRAMES, limits.max_batch)


def _pitch(dims: ModelDims, limits: Limits) -> GraphSpec:
    return GraphSpec(
        "pitch",
        inputs=(TensorSpec("mel", (ROWS, dims.mel.bins, FRAMES)), LENGTHS),
        outputs=(TensorSpec("f0", (ROWS, FRAMES)),),
        profiles=_vocoder_profiles(limits),
        ladder=(FP32_SPLIT,),
        quantity="pitch",
        network="hift.pitch",
        weights="hift",
        buckets=VOCODER_BUCKETS,
        stage="vocoder",
        specialized=True,
    )


def _source(dims: ModelDims, limits: Limits) -> GraphSpec:
    """Declare the vocoder's source.

    `phase` is the fundamental's, in cycles, before the first frame. A phase that glides stops at a row's end.
    """
    samples = Axis("frames", dims.vocoder.samples_per_frame)
    return GraphSpec(
        "source",
        inputs=(
            TensorSpec("f0", (ROWS, FRAMES)),
            TensorSpec("phase", (ROWS,)),
            TensorSpec("noise", (ROWS, FRAMES, samples.times, dims.vocoder.harmonics)),
            *([] if dims.vocoder.causal else [LENGTHS]),
        ),
        outputs=(TensorSpec("source", (ROWS, samples)),),
        profiles=_vocoder_profiles(limits),
        ladder=(FP32,),
        quantity="source",
        network="hift.source",
        weights="hift",
        buckets=VOCODER_BUCKETS,
        stage="vocoder",
    )


def _vocoder(dims: ModelDims, limits: Limits) -> GraphSpec:
    samples = ROWS, Axis("frames", dims.vocoder.samples_per_frame)
    return GraphSpec(
        "vocoder",
        inputs=(TensorSpec("mel", (ROWS, dims.mel.bins, FRAMES)), TensorSpec("source", samples), LENGTHS),
        outputs=(TensorSpec("audio", samples),),
        profiles=_vocoder_profiles(limits),
        ladder=(FP16, FP16_GUARDED, FP32, FP32_SPLIT),
        quantity="audio",
        network="hift.decoder",
        weights="hift",
        blamed_for=("waveform",),
        memory=Memory(compiling_gb=7.5),  # what TensorRT-RTX takes for the convolutions, whatever their size
        buckets=VOCODER_BUCKETS,
        stage="vocoder",
        blocks=tuple(f"stages.{n}" for n in range(len(dims.vocoder.upsample_rates))),
    )
