"""The vocoder's weights as its kernels read them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

CHANNEL_TILE = 64  # every width is padded with zeros to a multiple of it


class Conv(NamedTuple):
    weight: Tensor  # (taps, inputs, outputs) in fp16
    bias: Tensor
    behind: int
    dilation: int = 1
    stride: int = 1


class Layer(NamedTuple):
    """An activation is a table (4, channels) of `a`, `b`, `c` and `d` in `(a if x > 0 else b) x + c sin²(π d x)`."""

    activation: Tensor
    conv: Conv


Block = list[Layer]  # each two of them are a residual branch


class Stage(NamedTuple):
    up: Layer  # each of its steps holds several of the stage's, side by side
    down: Conv
    source: Block
    blocks: list[Block]


class VocoderWeights(NamedTuple):
    analysis: Tensor  # (fft_size, channels)
    first: Conv
    stages: list[Stage]
    last: Layer
    synthesis: Tensor  # (fft_size + 2, fft_size)
    window_power: Tensor
    log_limit: float  # of a magnitude
