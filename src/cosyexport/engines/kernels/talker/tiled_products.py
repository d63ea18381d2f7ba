"""Matrix products for many tokens, each fused with what follows it. They read the weights of the thin products.

A program makes ROWS tokens by TILE outputs, and takes in DEPTH inputs at a time. A product with few outputs and many
inputs is cut into SPLITS partial sums, which `add_and_normalize` adds in their order: no result depends on timing,
or on the other tokens.
"""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from cosyexport.engines.kernels.talker.caches import locate
from cosyexport.engines.kernels.talker.widening import widened


@triton.jit
def _multiply(
    x, weights, scales, tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """This program's tokens (ROWS, 1), its first output, and its tile (ROWS, TILE) in float32."""
    PADDED: tl.constexpr = (INPUTS + 31) // 32 * 32
    STEPS: tl.constexpr = (INPUTS + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    token = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    first_output = tl.program_id(0) // SPLITS * TILE
    output = first_output + tl.arange(0, TILE)[None, :]
    start = tl.program_id(0) % SPLITS * (STEPS * DEPTH)
    depth = tl.arange(0, DEPTH)
    x += token * INPUTS + start + depth[None, :]
    weights += output // 8 * (8 * PADDED) + output % 8 * 32 + 8 * start + (depth // 32 * 256 + depth % 32)[:, None]
    scale = tl.load(scales + output, output < OUTPUTS, 0.0)
    total = tl.zeros((ROWS, TILE), tl.float32)
    for step in range(STEPS):
        x_present = token < tokens
        weights_present = output < OUTPUTS
        if STEPS * DEPTH * SPLITS != INPUTS:
            x_present = x_present & (start + step * DEPTH + depth[None, :] < INPUTS)
            weights_present = weights_present & (start + step * DEPTH + depth[:, None] < PADDED)
        inputs = tl.load(x + step * DEPTH, x_present, 0.0)
        tile = tl.load(weights + step * (8 * DEPTH), weights_present, 0.0)
        total = tl.dot(inputs, widened(tile), total)
    return token, first_output, total * scale


@triton.jit(do_not_specialize=["tokens", "block"])
def project_qkv(
    x, weights, scales, tokens, biases, rotary, layout, origin, block, queries,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Project to queries, keys and values, and apply the rotary embedding.

    Keys and values go straight into the caches. `rotary` is (tokens, 2, HEAD_DIM / 2): cosines, then sines.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    token, first_output, y = _multiply(x, weights, scales, tokens, INPUTS, OUTPUTS, ROWS, TILE, DEPTH, SPLITS)
    output = first_output + tl.arange(0, TILE)[None, :]
    first, second = (y + tl.load(biases + output, output < OUTPUTS, 0.0)).reshape(ROWS, TILE // 2, 2).split()
    pair = first_output // 2 + tl.arange(0, TILE // 2)[None, :]
    head = pair // HALF
    channel = pair % HALF
    rotated = (token < tokens) & (head < HEADS + KV_HEADS)
    cos = tl.load(rotary + token * HEAD_DIM + channel, rotated, 1.0)
    sin = tl.load(rotary + token * HEAD_DIM + HALF + channel, rotated, 0.0)
    cache, head_stride, position = locate(origin, layout, tl.minimum(token, tokens - 1), HEAD_DIM)
    entry = cache + (2 * block * KV_HEADS + head - HEADS) * head_stride + position * HEAD_DIM
    target = tl.where(head < HEADS, queries + (token * HEADS + head) * HEAD_DIM, entry) + channel
    present = (token < tokens) & (pair < OUTPUTS // 2)
    tl.store(target, first * cos - second * sin, present)
    tl.store(target + HALF, second * cos + first * sin, present)


@triton.jit(do_not_specialize=["tokens"])
def project_gated(
    x, weights, scales, tokens, hidden,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Compute the MLP's gated product.

    Outputs come in pairs of gate and up; `hidden` (tokens, OUTPUTS / 2) gets silu(gate) * up.
    """
    token, first_output, y = _multiply(x, weights, scales, tokens, INPUTS, OUTPUTS, ROWS, TILE, DEPTH, SPLITS)
    gate, up = y.reshape(ROWS, TILE // 2, 2).split()
    pair = first_output // 2 + tl.arange(0, TILE // 2)[None, :]
    present = (token < tokens) & (pair < OUTPUTS // 2)
    tl.store(hidden + token * (OUTPUTS // 2) + pair, gate * tl.sigmoid(gate) * up, present)


@triton.jit(do_not_specialize=["tokens"])
def project(
    x, weights, scales, tokens, biases, sums,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Write a product's partial `sums`, (SPLITS, tokens, OUTPUTS) in float32.

    Only a product in one piece may have `biases`.
    """
    token, first_output, y = _multiply(x, weights, scales, tokens, INPUTS, OUTPUTS, ROWS, TILE, DEPTH, SPLITS)
    output = first_output + tl.arange(0, TILE)[None, :]
    if biases is not None:
        y += tl.load(biases + output, output < OUTPUTS, 0.0)
    line = tl.program_id(0) % SPLITS * tokens + token
    tl.store(sums + line * OUTPUTS + output, y, (token < tokens) & (output < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["chosen"])
def add_and_normalize(
    stream, sums, tokens, chosen, eps, gains, normalized,
    WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Add a product's partial sums to one token of the residual stream, and write its norm in fp16.

    Without `gains`, the next weights include the norm's. With `chosen`, those tokens are taken, and the stream stays.
    """
    channel = tl.arange(0, WIDTH_TILE)
    token = tl.program_id(0)
    if chosen is not None:
        token = tl.load(chosen + token).to(tl.int32)
    x = tl.load(stream + token * WIDTH + channel, channel < WIDTH, 0.0)
    for split in tl.static_range(SPLITS):
        x += tl.load(sums + (split * tokens + token) * WIDTH + channel, channel < WIDTH, 0.0)
    if chosen is None:
        tl.store(stream + token * WIDTH + channel, x, channel < WIDTH)
    factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if gains is not None:
        x *= tl.load(gains + channel, channel < WIDTH, 0.0)
    tl.store(normalized + tl.program_id(0) * WIDTH + channel, x * factor, channel < WIDTH)
