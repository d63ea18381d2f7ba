"""How the tokens of many sequences lie side by side in one step of the fused kernels. It needs no Triton."""

from __future__ import annotations

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

# The columns of a layout, which has one line for each token. The first three say where the token's keys and values go.
# The last two list attention's tiles, each a few neighbouring tokens of one sequence; there are fewer than lines.
CACHE, CAPACITY, POSITION, TILE_START, TILE_TOKENS = range(COLUMNS := 5)
CACHE_UNIT = 8  # fp16 values: counting in these tells the compiler that it may load 16 bytes at once


class Segment(NamedTuple):
    """The new tokens of one sequence."""

    address: int  # of its KV cache: (2 * layers, kv_heads, capacity, head_dim), fp16 and contiguous
    capacity: int
    past: int  # positions that the cache holds already
    new: int


@runtime_checkable
class PackedTalker(Protocol):
    """A talker that reads and writes each sequence's own cache. `prefill` and `decode` can be captured in CUDA graphs.

    With `invariant`, a token's result has the same bits in every step of either kind, whatever else the step holds.
    """

    def layout(self, segments: list[Segment], tokens: int) -> np.ndarray:
        """(tokens, COLUMNS) int64 for the segments, one after the other, and then padding."""

    def prefill(self, x: Tensor, layout: Tensor, last: Tensor, invariant: bool) -> Tensor:
        """Embeddings (tokens, width), overwritten -> the logits (rows, head_size) after each segment's `last` token."""

    def decode(self, x: Tensor, layout: Tensor, context: int, invariant: bool) -> Tensor:
        """The same, where each segment is one token, and no sequence is longer than `context`."""


def lay_out(segments: list[Segment], tokens: int, tile_tokens: int, origin: int) -> np.ndarray:
    """Caches are given by their distance from `origin`, the address of a cache of one position for the padding."""
    layout = np.zeros((tokens, COLUMNS), np.int64)
    layout[:, CAPACITY] = 1
    fields = np.array(segments, np.int64).reshape(-1, len(Segment._fields))
    counts = fields[:, -1]
    address, capacity, past, new = fields.repeat(counts, axis=0).T
    within = np.arange(len(new)) - (counts.cumsum() - counts).repeat(counts)
    layout[: len(new), CACHE] = (address - origin) // (2 * CACHE_UNIT)
    layout[: len(new), CAPACITY] = capacity
    layout[: len(new), POSITION] = past + within
    starts = np.flatnonzero(within % tile_tokens == 0)
    layout[: len(starts), TILE_START] = starts
    layout[: len(starts), TILE_TOKENS] = np.minimum(new - within, tile_tokens)[starts]
    return layout
