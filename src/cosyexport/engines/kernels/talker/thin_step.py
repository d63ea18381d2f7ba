"""A decode step for a few rows, in five kernels a block. Its time goes into reading the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.engines.kernels.launch import launch, overlap_options
from cosyexport.engines.kernels.talker.thin_attention import attend
from cosyexport.engines.kernels.talker.thin_products import project, project_gated, project_qkv
from cosyexport.engines.kernels.talker.weights import FRAGMENT_INPUTS, FRAGMENT_OUTPUTS, Matrix

BLOCK_PRODUCTS = "qkv", "o", "gate_up", "down"
WEIGHTS_PER_WARP = 160 * 2 * 32  # 160 of each thread's 255 registers; more would spill
MOST_WARPS = 16
USUAL_HEAD_DIM = 64


class Tiling(NamedTuple):
    """How a product is shared out."""

    outputs: int  # of one program: a multiple of 8
    warps: int
    rows: int = 8  # multiplied at once: 8 or 16
    row_programs: int = 1  # at most this many programs share the rows, and each loads the weights anew
    registers: int | None = None  # of one thread, at most
    prefetch: str | None = None  # a later product, whose weights this one calls into L2

    def fitted(self, inputs: int) -> Tiling:
        """This tiling with fewer outputs, and then more warps, until a wider talker's weights fit in registers."""
        if self.outputs * inputs <= self.warps * WEIGHTS_PER_WARP:
            return self
        if self.outputs > FRAGMENT_OUTPUTS:
            return self._replace(outputs=self.outputs - FRAGMENT_OUTPUTS).fitted(inputs)
        if self.warps < MOST_WARPS:
            return self._replace(warps=2 * self.warps).fitted(inputs)
        return self


class ThinConfig(NamedTuple):
    """The defaults suit the released sizes on an H200, and spill no registers. Any others only round differently."""

    qkv: Tiling = Tiling(16, 4, rows=16, prefetch="gate_up")
    o: Tiling = Tiling(8, 4, registers=255, prefetch="down")  # with no limit given, ptxas spills on Ada
    gate_up: Tiling = Tiling(40, 4)
    few_gate_up: Tiling | None = Tiling(64, 8)  # in its place, for as many rows as this multiplies at once
    down: Tiling = Tiling(16, 8)
    head: Tiling = Tiling(32, 4)
    attention_warps: int = 8
    attention_positions: int = 64  # of one warp; fewer where heads are wider than usual
    attention_queries: int = 16  # multiplied at once, at least

    def tiling(self, product: str, rows: int) -> Tiling:
        if product == "gate_up" and self.few_gate_up and rows <= self.few_gate_up.rows:
            return self.few_gate_up
        return getattr(self, product)


class _Buffers(NamedTuple):
    """What the kernels of one step hand to one another."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mixed: Tensor
    hidden: Tensor
    partials: Tensor
    log_sums: Tensor
    arrivals: Tensor


class ThinStep:
    def __init__(
        self, dims: TalkerDims, matrices: Mapping[str, Matrix], origin: Tensor, config: ThinConfig, overlap: bool
    ) -> None:
        self._dims = dims
        self._matrices = matrices
        self._origin = origin
        self._config = config
        self._overlap = overlap_options(origin.device, overlap)

    def __call__(self, stream: Tensor, layout: Tensor, rotary: Tensor, context: int) -> Tensor:
        """Embeddings (rows, width), overwritten -> logits (rows, head_size)."""
        dims = self._dims
        buffers = self._buffers(stream, context)
        logits = stream.new_empty(len(stream), dims.head_size)
        # The head's bias goes in as a residual. It is copied before the chain of overlapping kernels starts.
        head_biases = self._matrices["head"].biases
        if head_biases is not None:
            head_biases = head_biases.repeat(len(stream), 1)
        heads = dims.heads, dims.kv_heads, dims.head_dim
        for n in range(dims.layers):
            biases = self._matrices[f"blocks.{n}.qkv"].biases
            results = buffers.queries, buffers.keys, buffers.values
            self._project(project_qkv, "qkv", n, stream, biases, rotary, *results, int(n == 0), *heads)
            self._attend(layout, n, buffers)
            self._project(project, "o", n, buffers.mixed, stream, stream)
            self._project(project_gated, "gate_up", n, stream, buffers.hidden)
            self._project(project, "down", n, buffers.hidden, stream, stream)
        self._project(project, "head", None, stream, head_biases, logits)
        return logits

    def _buffers(self, stream: Tensor, context: int) -> _Buffers:
        dims = self._dims
        spans = cdiv(context, self._config.attention_warps * self._positions())
        group_tile = max(self._config.attention_queries, next_power_of_2(dims.heads // dims.kv_heads))
        lines = len(stream) * dims.kv_heads, spans, group_tile

        def fp16(size: int) -> Tensor:
            return stream.new_empty(len(stream), size, dtype=torch.float16)

        return _Buffers(
            queries=fp16(dims.heads * dims.head_dim),
            keys=fp16(dims.kv_heads * dims.head_dim),
            values=fp16(dims.kv_heads * dims.head_dim),
            mixed=fp16(dims.heads * dims.head_dim),
            hidden=fp16(dims.mlp_width),
            partials=stream.new_empty(*lines, max(FRAGMENT_INPUTS, next_power_of_2(dims.head_dim))),
            log_sums=stream.new_empty(lines),
            arrivals=stream.new_zeros(lines[0], dtype=torch.int32),
        )

    def _attend(self, layout: Tensor, block: int, buffers: _Buffers) -> None:
        dims = self._dims
        heads, spans, *tiles = buffers.partials.shape
        inputs = buffers.queries, buffers.keys, buffers.values, layout, self._origin, block
        scratch = buffers.partials, buffers.log_sums, buffers.arrivals
        sizes = dims.kv_heads, dims.heads // dims.kv_heads, dims.head_dim, *tiles, self._positions()
        options = self._options(self._config.attention_warps)
        launch(attend, (heads, spans), *inputs, *scratch, buffers.mixed, *sizes, **options)

    def _positions(self) -> int:
        """How many positions one attention warp takes. Their values wait in shared memory, which may be only 99 KB."""
        widening = next_power_of_2(cdiv(self._dims.head_dim, USUAL_HEAD_DIM))
        return max(16, self._config.attention_positions // widening)

    def _project(self, kernel: Any, product: str, block: int | None, x: Tensor, *rest: Tensor | int | None) -> None:
        matrix = self._matrices[product if block is None else f"blocks.{block}.{product}"]
        tiling = self._config.tiling(product, len(x)).fitted(matrix.inputs)
        later = self._matrices.get(_next_use(tiling.prefetch, product, block))
        ahead = (later or matrix).fragments.view(torch.float16)  # a prefetch counts in fp16, whatever the bytes hold
        grid = cdiv(matrix.outputs, tiling.outputs), min(cdiv(len(x), tiling.rows), tiling.row_programs)
        sizes = matrix.inputs, matrix.outputs, tiling.outputs, next_power_of_2(tiling.outputs), tiling.rows
        options = self._options(tiling.warps) | {"maxnreg": tiling.registers}
        weights = matrix.fragments, matrix.gains, matrix.scales, ahead, ahead.numel() if later else 0
        launch(kernel, grid, x, *weights, len(x), self._dims.norm_eps, *rest, *sizes, **options)

    def _options(self, warps: int) -> dict[str, Any]:
        return {"WARPS": warps, "num_warps": warps, "num_stages": 1, **self._overlap}


def _next_use(wanted: str | None, product: str, block: int | None) -> str:
    """The name of the first product `wanted` that runs after `product` of `block`; empty if none is wanted."""
    if wanted is None or block is None:
        return ""
    if BLOCK_PRODUCTS.index(wanted) <= BLOCK_PRODUCTS.index(product):
        block += 1
    return f"blocks.{block}.{wanted}"
