"""Programmatic dependent launch: on Hopper and later, a kernel starts while those before it still run.

Until `wait_for_inputs`, a kernel may write nothing, and may read only what no kernel of the same step writes.
Without OVERLAP these functions do nothing, and the stream orders the kernels as usual.
"""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LONGEST_PREFETCH = tl.constexpr(2**18)  # weights; the instruction's size field ends at 1 MiB
_PREFETCH = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def start_next_kernel(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(weights, count, OVERLAP: tl.constexpr):
    """Start this program's share of a later kernel's `count` fp16 weights on their way into L2."""
    if OVERLAP:
        share = tl.cdiv(count // 64, tl.num_programs(0)) * 64
        start = tl.program_id(0) * share
        size = tl.minimum(tl.minimum(share, count - start), _LONGEST_PREFETCH)
        if (size > 0) & (tl.program_id(1) == 0):
            tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [weights + start, 2 * size], tl.int32, False, 1)
