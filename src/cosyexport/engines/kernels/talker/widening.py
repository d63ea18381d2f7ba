"""The talker's weights in fp16, for a product, whatever their type in memory."""

# Triton gives annotations in a kernel a meaning of its own.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no assembly
# A GPU converts integers slowly. Instead, each of four bytes plus 128 becomes the mantissa of 1024, which is 0x6400.
_INTO_MANTISSAS = tl.constexpr(
    "{ .reg .b32 bytes; xor.b32 bytes, $2, 0x80808080;"
    " prmt.b32 $0, bytes, 0x64, 0x4140; prmt.b32 $1, bytes, 0x64, 0x4342; }"
)
_EXCESS = tl.constexpr(1024 + 128)


@triton.jit
def widened(weights):
    if _IS_COMPILED and weights.dtype == tl.int8:
        return tl.inline_asm_elementwise(_INTO_MANTISSAS, "=r,=r,r", [weights], tl.float16, True, 4) - _EXCESS
    else:
        return weights.to(tl.float16)
