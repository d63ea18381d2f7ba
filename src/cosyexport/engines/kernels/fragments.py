"""Loads that put the operands of a product straight into the registers where tensor cores expect them.

A sum does not care about the order of its terms. So each lane loads neighbouring columns, and both operands then
rename their columns alike. Triton sees that the layouts agree and skips shared memory; if it did not, results would
be the same, only slower.
"""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl


@triton.jit
def fragment_indices(WARPS: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr):
    """The warp, line and column of each element of a (WARPS, LINES, COLUMNS) tile, read VECTOR columns a load.

    Triton deals out the leading axes first: (4 lanes, 8 lanes, WARPS, LINES / 8, loads, VECTOR).
    """
    warp = tl.arange(0, WARPS)[None, None, :, None, None, None]
    line = tl.arange(0, 8)[:, None, None, None, None] + tl.arange(0, LINES // 8)[:, None, None] * 8
    lane = tl.arange(0, 4)[:, None, None, None, None, None]
    return (
        warp,
        line,
        lane * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4 // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR),
    )


@triton.jit
def as_operand(tile):
    """A tile loaded through `fragment_indices` -> (WARPS, LINES, COLUMNS), its columns renamed."""
    WARPS: tl.constexpr = tile.shape[2]
    LINES: tl.constexpr = 8 * tile.shape[3]
    COLUMNS: tl.constexpr = 4 * tile.shape[4] * tile.shape[5]
    pairs = tile.permute(2, 3, 1, 0, 4, 5).reshape(WARPS, LINES, 4, COLUMNS // 8, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(WARPS, LINES, COLUMNS)


@triton.jit
def sum_over_warps(parts):
    """(WARPS, lines, columns) -> (lines, columns), in one exchange through shared memory where `tl.sum` needs three."""
    parts = parts.permute(1, 2, 0)
    for _ in tl.static_range(5):  # halves up to 32 warps
        if parts.shape[2] > 1:
            even, odd = parts.reshape(parts.shape[0], parts.shape[1], parts.shape[2] // 2, 2).split()
            parts = even + odd
    return parts.reshape(parts.shape[0], parts.shape[1])
