"""Convolutions over (rows, steps, channels), with the sums and the activation that follow them in the same kernel.

A row has `length * per_frame + extra` steps. Those beyond read as zeros, whatever they hold, and may stay unwritten.
"""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _sine(half_turns):
    """Of π times its argument, but for the sign, within 4e-6. The library's sine would take longer than the product."""
    t = half_turns - tl.floor(half_turns + 0.5)
    s = t * t
    return t * (3.14159265 + s * (-5.16771278 + s * (2.55016404 + s * (-0.59926453 + s * 0.08214589))))


@triton.jit
def _activated(x, table, channel, channels):
    above, below = tl.load(table + channel)[None, :], tl.load(table + channels + channel)[None, :]
    depth, rate = tl.load(table + 2 * channels + channel)[None, :], tl.load(table + 3 * channels + channel)[None, :]
    sine = _sine(x * rate)
    return (tl.where(x > 0, above, below) * x + sine * depth * sine).to(tl.float16)


@triton.jit(do_not_specialize=["steps"])
def activate(x, table, activated, steps, channels, STEPS: tl.constexpr, CHANNELS: tl.constexpr):
    """`steps` counts those of all rows."""
    step = tl.program_id(0).to(tl.int64) * STEPS + tl.arange(0, STEPS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    at = step * channels + channel[None, :]
    tl.store(activated + at, _activated(tl.load(x + at, step < steps), table, channel, channels), step < steps)


_VARYING = "per_frame extra in_steps out_steps taps behind dilation stride has_residual has_sum adds_up activates"


@triton.jit(do_not_specialize=_VARYING.split(), do_not_specialize_on_alignment=["lengths"])
def convolve(
    x,
    weight,
    bias,
    residual,
    total,
    table,
    activated,
    lengths,
    per_frame,
    extra,
    in_steps,
    out_steps,
    row_size,
    inputs,
    outputs,
    taps,
    behind,
    dilation,
    stride,
    has_residual,
    has_sum,
    adds_up,
    activates,
    STEPS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """The result plus `residual` goes to `total`, or is added to it, and then through `table` to `activated`.

    Those three have rows of `row_size` values. Sizes and switches are arguments, so that one kernel serves all layers.
    """
    row, first = tl.program_id(2).to(tl.int64), tl.program_id(0) * STEPS
    end = tl.load(lengths + row) * per_frame + extra
    if first * stride - behind < end:
        step, tile = first + tl.arange(0, STEPS)[:, None], tl.arange(0, CHANNELS)
        channel = tl.program_id(1) * CHANNELS + tile
        signal, matrix = x + row * in_steps * inputs, weight + (tile[:, None] * outputs + channel[None, :])
        y, tiles = tl.zeros((STEPS, CHANNELS), tl.float32), inputs // CHANNELS
        for n in range(taps * tiles):
            read = step * stride + (n // tiles * dilation - behind)
            place = read * inputs + n % tiles * CHANNELS + tile[None, :]
            values = tl.load(signal + place, (read >= 0) & (read < end), 0.0)
            y = tl.dot(values, tl.load(matrix + n * CHANNELS * outputs), y)
        y += tl.load(bias + channel)[None, :]
        at, inside = row * row_size + (step * outputs + channel[None, :]), step < out_steps
        if has_residual:
            y += tl.load(residual + at, inside, 0.0)
        if adds_up:
            y += tl.load(total + at, inside, 0.0)
        if has_sum:
            tl.store(total + at, y, inside)
        if activates:
            tl.store(activated + at, _activated(y, table, channel, outputs), inside)
