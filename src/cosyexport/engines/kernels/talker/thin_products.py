"""Matrix products for a few rows, each fused with the norm before it and with what follows it.

A program holds all the weights of SHARE outputs in registers, which it fills before its inputs are ready; TILE is
SHARE rounded up to a power of two. Its WARPS warps share out the inputs, 32 at a time. Rows pass through ROWS at a
time, so one compilation serves any batch.
"""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from cosyexport.engines.kernels.fragments import as_operand, fragment_indices, sum_over_warps
from cosyexport.engines.kernels.overlap import prefetch, start_next_kernel, wait_for_inputs
from cosyexport.engines.kernels.talker.widening import widened


@triton.jit
def _own(SHARE: tl.constexpr, TILE: tl.constexpr, TOTAL: tl.constexpr):
    """This program's indices, and which of them are really its own, (1, TILE) each."""
    place = tl.arange(0, TILE)[None, :]
    index = tl.program_id(0) * SHARE + place
    return index, (place < SHARE) & (index < TOTAL)


@triton.jit
def _load_weights(
    weights, gains,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARE: tl.constexpr, TILE: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """A tuple of fp16 (WARPS, 32, TILE) operands that together span the inputs.

    8-bit weights are widened here, and take the norm's `gains` if there are any, before the inputs are ready.
    """
    PADDED: tl.constexpr = (INPUTS + 31) // 32 * 32
    BITS: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth
    warp, line, column = fragment_indices(WARPS, TILE, 32, 8)
    offset = line // 8 * (8 * PADDED) + warp * (8 * 32) + line % 8 * 32 + column
    pointers = weights + tl.program_id(0) * (SHARE * PADDED) + offset
    # Lines past SHARE are known when compiling, so they take no registers.
    own = (line // 8 < SHARE // 8) & (tl.program_id(0) * SHARE + line < OUTPUTS)
    operands = ()
    for start in tl.static_range(0, INPUTS, 32 * WARPS):
        tile = tl.load(pointers + 8 * start, own & (start + 32 * warp < PADDED), 0.0, eviction_policy="evict_first")
        if BITS == 8:
            tile = widened(tile)
            if gains is not None:
                tile = _times_gains(tile, gains + start, PADDED - start, WARPS)
            tile = tl.where(line // 8 < SHARE // 8, tile, tl.zeros_like(tile))  # so that those lines still take none
        operands += (as_operand(tile, WARPS, TILE, BITS).permute(0, 2, 1),)
    return operands


@triton.jit
def _times_gains(tile, gains, count, WARPS: tl.constexpr):
    """A lane holds the same columns of every eighth line, so it loads their gains once. `count` gains are left."""
    warp, _, column = fragment_indices(WARPS, 8, 32, 8)
    own = tl.load(gains + 32 * warp + column, 32 * warp < count, 0.0)
    return (tile.reshape(tile.shape[0] // own.shape[0], own.shape[0], 8) * own[None]).reshape(tile.shape)


@triton.jit
def _multiply(x, weights, operands, first_row, rows, eps, INPUTS: tl.constexpr, ROWS: tl.constexpr):
    """Multiply with the loaded `operands` of `weights`, to (ROWS, TILE) float32.

    A float32 `x` is the residual stream, which is normalised first.
    """
    BITS: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth
    WARPS: tl.constexpr = operands[0].shape[0]
    NORMALIZE: tl.constexpr = x.dtype.element_ty == tl.float32
    warp, line, column = fragment_indices(WARPS, ROWS, 32, 4 if NORMALIZE else 8)
    column += 32 * warp
    pointers = x + (first_row + line) * INPUTS + column
    present = first_row + line < rows
    parts = ()
    for start in tl.static_range(0, INPUTS, 32 * WARPS):
        tile = tl.load(pointers + start, present & (start + column < INPUTS), 0.0)
        parts += (as_operand(tile, WARPS, ROWS, BITS),)
    if NORMALIZE:
        parts = _normalize(parts, eps, INPUTS)
    total = tl.zeros((WARPS, ROWS, operands[0].shape[2]), tl.float32)
    for n in tl.static_range(len(parts)):
        total = tl.dot(parts[n], operands[n], total)
    return sum_over_warps(total)


@triton.jit
def _normalize(parts, eps, INPUTS: tl.constexpr):
    """Apply the RMS norm.

    Its gains are folded into the weights, so the result is at most sqrt(INPUTS) and fp16 holds it.
    """
    squares = parts[0] * parts[0]
    for n in tl.static_range(1, len(parts)):
        squares += parts[n] * parts[n]
    factor = tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / INPUTS + eps)[None, :, None]
    narrow = ()
    for n in tl.static_range(len(parts)):
        narrow += ((parts[n] * factor).to(tl.float16),)
    return narrow


@triton.jit(do_not_specialize=["rows", "later_count", "opens_step"])
def project_qkv(
    x, weights, gains, scales, later, later_count, rows, eps, biases, rotary, queries, keys, values, opens_step,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARE: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Project to queries, keys and values, and apply the rotary embedding.

    Outputs come in the pairs that rotate together. `rotary` is (rows, 2, HEAD_DIM / 2): cosines, then sines.
    """
    if opens_step:  # attention reads the cache early, so whatever wrote to it must have finished
        wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    HALF: tl.constexpr = HEAD_DIM // 2
    operands = _load_weights(weights, gains, INPUTS, OUTPUTS, SHARE, TILE, WARPS)
    output, own = _own(SHARE, TILE, OUTPUTS)
    scale = tl.load(scales + output, own, 0.0)
    bias = tl.load(biases + output, own, 0.0)
    prefetch(later, later_count, OVERLAP)
    pair, own_pair = _own(SHARE // 2, TILE // 2, OUTPUTS // 2)
    head = pair // HALF
    channel = pair % HALF
    wait_for_inputs(OVERLAP)
    first_row = tl.program_id(1) * ROWS
    while first_row < rows:
        row = first_row + tl.arange(0, ROWS)[:, None]
        rotated = (row < rows) & (head < HEADS + KV_HEADS)
        cos = tl.load(rotary + row * HEAD_DIM + channel, rotated, 1.0)
        sin = tl.load(rotary + row * HEAD_DIM + HALF + channel, rotated, 0.0)
        y = _multiply(x, weights, operands, first_row, rows, eps, INPUTS, ROWS) * scale + bias
        first, second = y.reshape(ROWS, TILE // 2, 2).split()
        entry = (row * KV_HEADS + head - HEADS) * HEAD_DIM
        target = tl.where(head < HEADS + KV_HEADS, keys + entry, values + (entry - KV_HEADS * HEAD_DIM))
        target = tl.where(head < HEADS, queries + (row * HEADS + head) * HEAD_DIM, target) + channel
        present = (row < rows) & own_pair
        tl.store(target, first * cos - second * sin, present)
        tl.store(target + HALF, second * cos + first * sin, present)
        first_row += tl.num_programs(1) * ROWS


@triton.jit(do_not_specialize=["rows", "later_count"])
def project_gated(
    x, weights, gains, scales, later, later_count, rows, eps, hidden,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARE: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Compute the MLP's gated product.

    Outputs come in pairs of gate and up; `hidden` (rows, OUTPUTS / 2) gets silu(gate) * up.
    """
    start_next_kernel(OVERLAP)
    operands = _load_weights(weights, gains, INPUTS, OUTPUTS, SHARE, TILE, WARPS)
    output, own = _own(SHARE, TILE, OUTPUTS)
    scale = tl.load(scales + output, own, 0.0)
    prefetch(later, later_count, OVERLAP)
    pair, own_pair = _own(SHARE // 2, TILE // 2, OUTPUTS // 2)
    wait_for_inputs(OVERLAP)
    first_row = tl.program_id(1) * ROWS
    while first_row < rows:
        row = first_row + tl.arange(0, ROWS)[:, None]
        y = _multiply(x, weights, operands, first_row, rows, eps, INPUTS, ROWS) * scale
        gate, up = y.reshape(ROWS, TILE // 2, 2).split()
        tl.store(hidden + row * (OUTPUTS // 2) + pair, gate * tl.sigmoid(gate) * up, (row < rows) & own_pair)
        first_row += tl.num_programs(1) * ROWS


@triton.jit(do_not_specialize=["rows", "later_count"])
def project(
    x, weights, gains, scales, later, later_count, rows, eps, residual, result,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARE: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Write the product to `result` (rows, OUTPUTS), plus `residual` unless that is None."""
    start_next_kernel(OVERLAP)
    operands = _load_weights(weights, gains, INPUTS, OUTPUTS, SHARE, TILE, WARPS)
    output, own = _own(SHARE, TILE, OUTPUTS)
    scale = tl.load(scales + output, own, 0.0)
    prefetch(later, later_count, OVERLAP)
    wait_for_inputs(OVERLAP)
    first_row = tl.program_id(1) * ROWS
    while first_row < rows:
        row = first_row + tl.arange(0, ROWS)[:, None]
        offset = row * OUTPUTS + output
        present = (row < rows) & own
        before = 0.0 if residual is None else tl.load(residual + offset, present, 0.0)
        target = result + offset
        y = _multiply(x, weights, operands, first_row, rows, eps, INPUTS, ROWS) * scale
        tl.store(target, before + y, present)
        first_row += tl.num_programs(1) * ROWS
