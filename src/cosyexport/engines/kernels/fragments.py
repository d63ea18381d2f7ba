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
    """The warp, line and column of each element of a (WARPS, LINES, COLUMNS) tile, as (loads, VECTOR).

    Triton deals the loads out to the threads in turn, so a load's number stands for (LINES / 8, a lane's loads of one
    line, WARPS, 8 lanes, 4 lanes). These are one axis because versions of Triton deal several axes in opposite orders.
    """
    LOADS: tl.constexpr = COLUMNS // 4 // VECTOR
    load = tl.arange(0, WARPS * LINES * COLUMNS // VECTOR)[:, None]
    turn = load // (32 * WARPS)
    warp = load // 32 % WARPS
    line = turn // LOADS * 8 + load // 4 % 8
    column = load % 4 * (COLUMNS // 4) + turn % LOADS * VECTOR + tl.arange(0, VECTOR)[None, :]
    return warp, line, column


@triton.jit
def as_operand(tile, WARPS: tl.constexpr, LINES: tl.constexpr, BITS: tl.constexpr = 16):
    """A tile loaded through `fragment_indices` -> (WARPS, LINES, COLUMNS), its columns renamed.

    BITS is the size in memory of the product's narrower operand. Triton gives a lane runs of 32 bits of that one.
    """
    RUN: tl.constexpr = 32 // BITS
    VECTOR: tl.constexpr = tile.shape[1]
    COLUMNS: tl.constexpr = tile.shape[0] * VECTOR // (WARPS * LINES)
    by_thread = tile.reshape(LINES // 8, COLUMNS // 4 // VECTOR, WARPS, 8, 4, VECTOR)
    runs = by_thread.permute(2, 0, 3, 4, 1, 5).reshape(WARPS, LINES, 4, COLUMNS // 4 // RUN, RUN)
    return runs.permute(0, 1, 3, 2, 4).reshape(WARPS, LINES, COLUMNS)


@triton.jit
def sum_over_warps(parts):
    """(WARPS, lines, columns) -> (lines, columns), in one exchange through shared memory where `tl.sum` needs three."""
    parts = parts.permute(1, 2, 0)
    for _ in tl.static_range(5):  # halves up to 32 warps
        if parts.shape[2] > 1:
            even, odd = parts.reshape(parts.shape[0], parts.shape[1], parts.shape[2] // 2, 2).split()
            parts = even + odd
    return parts.reshape(parts.shape[0], parts.shape[1])
