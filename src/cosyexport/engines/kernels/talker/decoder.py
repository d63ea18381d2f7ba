"""One decode step of the talker in five kernels a block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.engines.kernels.talker.attention import attend
from cosyexport.engines.kernels.talker.products import (
    FRAGMENT_INPUTS,
    FRAGMENT_OUTPUTS,
    project,
    project_gated,
    project_qkv,
)
from cosyexport.engines.runner import bind
from cosyexport.profiles.rungs import FP16_GUARDED
from cosyexport.profiles.spec import GraphSpec

BLOCK_PRODUCTS = "qkv", "o", "gate_up", "down"
OVERLAP_CAPABILITY = (9, 0)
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
        """With fewer outputs, and then more warps, where a wider talker's weights would not fit in registers."""
        if self.outputs * inputs <= self.warps * WEIGHTS_PER_WARP:
            return self
        if self.outputs > FRAGMENT_OUTPUTS:
            return self._replace(outputs=self.outputs - FRAGMENT_OUTPUTS).fitted(inputs)
        return self._replace(warps=2 * self.warps).fitted(inputs) if self.warps < MOST_WARPS else self


class Plan(NamedTuple):
    """The defaults were tuned for the released sizes on an H200. Any plan gives the same results, up to rounding."""

    qkv: Tiling = Tiling(16, 4, rows=16, prefetch="gate_up")
    o: Tiling = Tiling(8, 4, prefetch="down")
    gate_up: Tiling = Tiling(80, 8)
    down: Tiling = Tiling(16, 8)
    head: Tiling = Tiling(32, 4)
    attention_warps: int = 8
    attention_positions: int = 64  # of one warp; fewer where heads are wider than usual
    attention_queries: int = 16  # multiplied at once, at least
    overlap: bool = True  # where the card can


class _Matrix(NamedTuple):
    inputs: int
    outputs: int
    fragments: Tensor
    scales: Tensor
    biases: Tensor | None


class _Step(NamedTuple):
    """What the kernels of one call hand to one another."""

    past: Tensor
    turns: Tensor
    stream: Tensor
    queries: Tensor
    mixed: Tensor
    hidden: Tensor
    partials: Tensor
    log_sums: Tensor
    arrivals: Tensor


class FusedDecoder:
    """A Runner for the talker's decode profile. Its first call compiles six kernels, which serve every size."""

    rung = FP16_GUARDED
    capturable = True

    def __init__(
        self,
        spec: GraphSpec,
        dims: TalkerDims,
        weights: Mapping[str, Tensor],
        device: torch.device,
        plan: Plan | None = None,
    ) -> None:
        """`weights` are those of `exporters.fused_weights.pack_talker`."""
        self.spec, self.dims, self.device, self.plan = spec, dims, device, plan or Plan()
        self._can_overlap = device.type == "cuda" and torch.cuda.get_device_capability(device) >= OVERLAP_CAPABILITY
        names = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        self._matrices = {name: _matrix(weights, name, device) for name in names}
        angles = torch.arange(spec.longest("context") + 1)[:, None] * weights["frequencies"].cpu()
        self._turns = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes, ready, outputs = bind(self, inputs)
        if sizes["new"] != 1:
            raise ValueError(f"The fused decoder takes one new position, not {sizes['new']}")
        with torch.cuda.device_of(self._turns):
            step, x = self._step(ready["past"], sizes["context"]), ready["embeddings"]
            biases = self._matrices["head"].biases
            # The head's bias goes in as a residual. It is copied before the chain of overlapping kernels starts.
            biases = None if biases is None else biases.repeat(sizes["rows"], 1)
            for n, entries in enumerate(outputs["entries"].split(2)):
                self._block(n, x, (ready[f"keys_{n}"], ready[f"values_{n}"]), entries, step)
                x = step.stream
            self._project(project, "head", None, x, biases, outputs["logits"])
        return outputs

    def _step(self, past: Tensor, context: int) -> _Step:
        dims, rows = self.dims, len(past)
        spans = cdiv(context, self.plan.attention_warps * self._positions())
        lines = (
            rows * dims.kv_heads,
            spans,
            max(self.plan.attention_queries, next_power_of_2(dims.heads // dims.kv_heads)),
        )
        turns = self._turns.index_select(0, past)
        return _Step(
            past,
            turns,
            stream=turns.new_empty(rows, dims.width),
            queries=turns.new_empty(rows, dims.heads * dims.head_dim, dtype=torch.float16),
            mixed=turns.new_empty(rows, dims.heads * dims.head_dim, dtype=torch.float16),
            hidden=turns.new_empty(rows, dims.mlp_width, dtype=torch.float16),
            partials=turns.new_empty(*lines, max(FRAGMENT_INPUTS, next_power_of_2(dims.head_dim))),
            log_sums=turns.new_empty(lines),
            arrivals=past.new_zeros(lines[0]),
        )

    def _block(self, n: int, x: Tensor, cache: tuple[Tensor, Tensor], entries: Tensor, step: _Step) -> None:
        dims, biases = self.dims, self._matrices[f"blocks.{n}.qkv"].biases
        heads = dims.heads, dims.kv_heads, dims.head_dim
        self._project(project_qkv, "qkv", n, x, biases, step.turns, step.queries, *entries, int(n == 0), *heads)
        self._attend(cache, entries, step)
        self._project(project, "o", n, step.mixed, x, step.stream)
        self._project(project_gated, "gate_up", n, step.stream, step.hidden)
        self._project(project, "down", n, step.hidden, step.stream, step.stream)

    def _attend(self, cache: tuple[Tensor, Tensor], entries: Tensor, step: _Step) -> None:
        dims, (heads, spans, *tiles) = self.dims, step.partials.shape
        tensors = step.queries, *entries, *cache, step.past
        scratch = step.partials, step.log_sums, step.arrivals
        sizes = dims.kv_heads, dims.heads // dims.kv_heads, dims.head_dim, *tiles, self._positions()
        options = self._options(self.plan.attention_warps)
        attend[heads, spans](*tensors, cache[0].shape[2], *scratch, step.mixed, *sizes, **options)

    def _positions(self) -> int:
        """Of one attention warp. Their values wait in shared memory, of which some cards have only 99 KB."""
        return max(16, self.plan.attention_positions // next_power_of_2(cdiv(self.dims.head_dim, USUAL_HEAD_DIM)))

    def _project(self, kernel: Any, product: str, block: int | None, x: Tensor, *rest: Tensor | int | None) -> None:
        matrix = self._matrices[product if block is None else f"blocks.{block}.{product}"]
        tiling: Tiling = getattr(self.plan, product).fitted(matrix.inputs)
        later = self._matrices.get(_next_use(tiling.prefetch, product, block))
        ahead = (later.fragments, later.fragments.numel()) if later else (matrix.fragments, 0)
        grid = cdiv(matrix.outputs, tiling.outputs), min(cdiv(len(x), tiling.rows), tiling.row_programs)
        sizes = matrix.inputs, matrix.outputs, tiling.outputs, next_power_of_2(tiling.outputs), tiling.rows
        options = self._options(tiling.warps) | {"maxnreg": tiling.registers}
        kernel[grid](x, matrix.fragments, matrix.scales, *ahead, len(x), self.dims.norm_eps, *rest, *sizes, **options)

    def _options(self, warps: int) -> dict[str, Any]:
        overlap = self.plan.overlap and self._can_overlap
        return {"WARPS": warps, "OVERLAP": overlap, "num_warps": warps, "num_stages": 1, "launch_pdl": overlap}


def _next_use(wanted: str | None, product: str, block: int | None) -> str:
    """The name of the first product `wanted` that runs after `product` of `block`; empty if none is wanted."""
    if wanted is None or block is None:
        return ""
    return f"blocks.{block + (BLOCK_PRODUCTS.index(wanted) <= BLOCK_PRODUCTS.index(product))}.{wanted}"


def _matrix(weights: Mapping[str, Tensor], name: str, device: torch.device) -> _Matrix:
    weight, biases = weights[f"{name}.weight"].to(device), weights.get(f"{name}.biases")
    outputs, inputs = weight.shape
    padded = F.pad(weight, (0, -inputs % FRAGMENT_INPUTS, 0, -outputs % FRAGMENT_OUTPUTS))
    fragments = padded.unflatten(1, (-1, FRAGMENT_INPUTS)).unflatten(0, (-1, FRAGMENT_OUTPUTS)).transpose(1, 2)
    scales = weights[f"{name}.scales"].to(device)
    return _Matrix(inputs, outputs, fragments.contiguous(), scales, None if biases is None else biases.to(device))
