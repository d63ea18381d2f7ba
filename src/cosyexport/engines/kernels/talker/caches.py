"""How a kernel finds a token's KV cache in a step's layout."""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from cosyexport.engines.kernels.talker import packing

COLUMNS = tl.constexpr(packing.COLUMNS)
TILE_START = tl.constexpr(packing.TILE_START)
TILE_TOKENS = tl.constexpr(packing.TILE_TOKENS)
_CACHE = tl.constexpr(packing.CACHE)
_CAPACITY = tl.constexpr(packing.CAPACITY)
_POSITION = tl.constexpr(packing.POSITION)
_CACHE_UNIT = tl.constexpr(packing.CACHE_UNIT)


@triton.jit
def locate(origin, layout, token, HEAD_DIM: tl.constexpr):
    """The token's cache, the distance in it from one head to the next, and the token's position."""
    line = layout + token * COLUMNS
    cache = origin + tl.load(line + _CACHE) * _CACHE_UNIT
    return cache, tl.load(line + _CAPACITY).to(tl.int32) * HEAD_DIM, tl.load(line + _POSITION).to(tl.int32)
