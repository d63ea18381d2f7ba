"""The DiT's weights as its kernels read them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

MIN_GROUP = 64  # channels; smaller groups of a convolution are joined, with zeros between them


class Affine(NamedTuple):
    weight: Tensor  # fp16: (outputs, inputs), or for a convolution (groups, taps, inputs, outputs)
    bias: Tensor


class Block(NamedTuple):
    qkv: Affine
    o: Affine
    up: Affine
    down: Affine


class DiTWeights(NamedTuple):
    project_in: Affine
    position: tuple[Affine, ...]
    blocks: tuple[Block, ...]
    project_out: Affine
    # (steps, norms, 3, width), for each norm in turn: the gate of the update before it, one plus its scale, its shift.
    vectors: Tensor
    cosines: Tensor  # (positions, head_dim / 2)
    sines: Tensor
    norm_eps: float
