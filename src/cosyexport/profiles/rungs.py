"""The forms in which a graph is exported. Each rung owns its types, its safe range, its tolerances and its cards."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Float = Literal["float16", "bfloat16", "float32"]
# How attention keeps large scores from overflowing. "plain" leaves that to the engine's fused kernel. "centred" takes
# the first key from every key, which softmax cancels, so the scores lose the offset that they share. "upcast" casts
# queries, keys and values to float32, which asks a fused kernel to accumulate in float32.
# "unfused" keeps the engine's fused kernel out. The talker takes it on every rung.
Attention = Literal["plain", "centred", "upcast", "unfused"]
Capability = tuple[int, int]  # a card's CUDA compute capability

FP16_MAX = 65504.0
ANY_CARD: Capability = (0, 0)
AMPERE: Capability = (8, 0)
ADA: Capability = (8, 9)


class Decibels(NamedTuple):
    """The largest distances that pass. A mistake shows in every case, and rounding goes far in few."""

    typical: float
    worst: float


@dataclass(frozen=True)
class ErrorLimits:
    """The largest errors from the float32 reference that pass. Plain numbers are relative, and None means `usual`."""

    label: str  # reports name a tolerance by it
    usual: float
    waveform: float  # audio made from a mel, whose phase drifts
    audio: float | None = None  # audio for a given source
    hot: float | None = None  # of a network whose activations pass fp16's range
    deep: float | None = None  # of a network as deep as the released ones
    tf32: float | None = None  # on an engine that rounds float32 products to TF32
    worst: float | None = None  # for any one case inside a network; a smaller limit then bounds the typical case
    mel_db: Decibels | None = None
    audio_db: Decibels | None = None  # of audio made from the reference's mel
    spectrum_db: Decibels | None = None  # of audio made from the tokens, which has the flow's error too


@dataclass(frozen=True, kw_only=True)
class Rung:
    """One form of a graph. A ladder lists them from fast to safe."""

    name: str
    dtype: Float  # of the stored weights, the products' operands and the KV cache
    compute: Float  # of all that lies between the products, attention scores included
    safe_peak: float  # the largest activation to trust `dtype` with
    limits: ErrorLimits
    oldest_card: Capability
    attention: Attention = "plain"
    # Each product is made of parts that TF32 cannot round, for engines that use it whatever their flags say.
    split: bool = False

    @property
    def guarded(self) -> bool:
        """Whether only its products are narrow. One whose operands pass `safe_peak` is scaled by a power of two."""
        return self.compute != self.dtype

    @property
    def is_narrow(self) -> bool:
        return self.dtype != "float32"

    @property
    def keeps_8_bits(self) -> bool:
        """Whether it stores quantised weights as such. The others hold the same numbers in their own type."""
        return not self.split and self.dtype != "bfloat16"

    def holds(self, peak: float) -> bool:
        """Whether it can run a network whose activations reach `peak`."""
        return self.guarded or peak <= self.safe_peak

    def runs_on(self, card: Capability) -> bool:
        return card >= self.oldest_card


FP16 = Rung(
    name="fp16",
    dtype="float16",
    compute="float16",
    safe_peak=FP16_MAX / 4,  # speech that the cases did not cover may peak higher than they did
    limits=ErrorLimits(
        "fp16",
        usual=5e-3,
        hot=1e-2,
        deep=1e-2,
        worst=1e-2,
        waveform=5e-2,
        audio=5e-2,
        mel_db=Decibels(typical=0.04, worst=0.2),
        audio_db=Decibels(typical=0.08, worst=0.3),
        spectrum_db=Decibels(typical=0.12, worst=0.5),  # the sums of those two
    ),
    oldest_card=ANY_CARD,
)
FP16_CENTRED = replace(FP16, name="fp16-centred", attention="centred")
FP16_UPCAST = replace(FP16, name="fp16-upcast", attention="upcast")
FP16_GUARDED = replace(FP16, name="fp16-guarded", compute="float32")
BF16 = Rung(
    name="bf16",
    dtype="bfloat16",
    compute="float32",
    safe_peak=math.inf,
    limits=ErrorLimits("bf16", usual=3e-2, waveform=3e-2),
    oldest_card=AMPERE,
)
FP32 = Rung(
    name="fp32",
    dtype="float32",
    compute="float32",
    safe_peak=math.inf,
    limits=ErrorLimits("float32", usual=1e-4, waveform=1e-2, audio=1e-4, hot=1e-3, tf32=2e-3),
    oldest_card=ANY_CARD,
)
FP32_SPLIT = replace(FP32, name="fp32-split", split=True)

# Unfused attention is several times slower, so two forms that an engine can still fuse come before the guarded one.
FLOW_LADDER = FP16, FP16_CENTRED, FP16_UPCAST, FP16_GUARDED, FP32, FP32_SPLIT

# For artifacts that have a type and no ladder, such as the talker folders.
RUNG_OF_DTYPE: dict[str, Rung] = {rung.dtype: rung for rung in (BF16, FP16, FP32)}
