"""The whole talker in fused kernels: thin ones for a few decoding rows, and tiled ones for prompts and wide batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.engines.kernels.launch import multiplies_from_shared_memory
from cosyexport.engines.kernels.talker.packing import COLUMNS, POSITION, Segment, lay_out
from cosyexport.engines.kernels.talker.thin_step import ThinConfig, ThinStep, Tiling
from cosyexport.engines.kernels.talker.tiled_step import Tile, TiledConfig, TiledStep, attention_queries
from cosyexport.engines.kernels.talker.weights import load_matrices
from cosyexport.engines.runner import bind
from cosyexport.profiles.graphs import cache_inputs
from cosyexport.profiles.rungs import FP16_GUARDED
from cosyexport.profiles.spec import GraphSpec


class KernelConfig(NamedTuple):
    """The kernels' tile sizes, tuned for the released model on Hopper.

    Any others give the same results, up to rounding.
    """

    thin: ThinConfig = ThinConfig()
    most_thin_rows: int = 16
    decode: TiledConfig = TiledConfig(
        qkv=Tile(32, 32, 128),
        o=Tile(32, 32, 64, splits=2, stages=8),
        gate_up=Tile(64, 64, stages=6),
        down=Tile(64, 32, 64, splits=4, stages=6),
        head=Tile(64, 64),
        attention_positions=128,
        attention_stages=2,
    )
    prefill: TiledConfig = TiledConfig(
        qkv=Tile(64, 64),
        o=Tile(64, 64, splits=2),
        gate_up=Tile(128, 128, warps=8, stages=3),
        down=Tile(64, 128, splits=4),
        head=Tile(64, 64),
    )
    overlap: bool = True  # the thin kernels' launches, where the card can


def _default_config(dims: TalkerDims, device: torch.device) -> KernelConfig:
    config = KernelConfig()
    thin = config.thin
    decode = config.decode
    if dims.quantization:  # 8-bit weights are faster in these
        thin = thin._replace(few_gate_up=None)
        decode = decode._replace(down=Tile(32, 32, 128, splits=4))
    if not multiplies_from_shared_memory(device):  # larger tiles would spill registers
        gate_up = Tiling(32, 4) if dims.quantization else thin.gate_up
        thin = thin._replace(gate_up=gate_up, few_gate_up=None)
        decode = decode._replace(attention_positions=64)
    return config._replace(thin=thin, decode=decode)


class FusedDecoder:
    """The talker on the fused kernels, as a `PackedTalker`.

    Each kernel is compiled when it is first used, and then serves every size.
    """

    rung = FP16_GUARDED

    def __init__(
        self,
        spec: GraphSpec,
        dims: TalkerDims,
        weights: Mapping[str, Tensor],
        device: torch.device,
        config: KernelConfig | None = None,
    ) -> None:
        """Load the packed weights onto the device.

        `weights` are those of `exporters.kernel_weights.talker.pack_talker`.
        """
        self.spec = spec
        self.dims = dims
        self.device = device
        self.capturable = device.type == "cuda"
        config = config or _default_config(dims, device)
        matrices = load_matrices(weights, device)
        self._origin = self._new_caches(1, 1)
        self._thin = ThinStep(dims, matrices, self._origin, config.thin, config.overlap)
        self._decode = TiledStep(dims, matrices, self._origin, config.decode)
        self._prefill = TiledStep(dims, matrices, self._origin, config.prefill)
        self._most_thin_rows = config.most_thin_rows
        self._tile_tokens = attention_queries(dims) // (dims.heads // dims.kv_heads)
        angles = torch.arange(spec.longest("context") + spec.longest("new"))[:, None] * weights["frequencies"].cpu()
        self._rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)

    def lay_out(self, segments: list[Segment], layout: np.ndarray) -> None:
        lay_out(segments, layout, self._tile_tokens, self._origin.data_ptr())

    def prefill(self, x: Tensor, layout: Tensor, last: Tensor, invariant: bool) -> Tensor:
        tiles = min(len(x), len(x) // self._tile_tokens + len(last))  # each segment may end in a partial one
        step = self._decode if invariant else self._prefill
        return step(x, layout, self._rotary[layout[:, POSITION]], tiles, last)

    def decode(self, x: Tensor, layout: Tensor, context: int, invariant: bool) -> Tensor:
        rotary = self._rotary[layout[:, POSITION]]
        if invariant or len(x) > self._most_thin_rows:
            return self._decode(x, layout, rotary, len(x), None)
        return self._thin(x, layout, rotary, context)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The talker's graph, so that the graph's trials can check these kernels. It copies the cache, and waits."""
        sizes, ready, outputs = bind(self, inputs)
        rows, new, width = ready["embeddings"].shape
        context = sizes["context"]
        caches = self._new_caches(rows, context + new + -(context + new) % 8)
        for name, slab in cache_inputs(caches.unbind(1)).items():
            slab[:, :, :context] = ready[name]
        pasts = ready["past"].tolist()
        segments = [Segment(caches[row].data_ptr(), caches.shape[3], past, new) for row, past in enumerate(pasts)]
        layout = torch.empty(rows * new, COLUMNS, dtype=torch.int64)
        self.lay_out(segments, layout.numpy())
        layout = layout.to(self.device)
        x = ready["embeddings"].reshape(rows * new, width).clone()
        with torch.cuda.device_of(x):
            if new == 1:
                outputs["logits"] = self.decode(x, layout, context + 1, invariant=False)
            else:
                last = ready["last"] + new * torch.arange(rows, device=self.device)
                outputs["logits"] = self.prefill(x, layout, last, invariant=False)
        for row, past in enumerate(pasts):
            outputs["entries"][:, row] = caches[row, :, :, past : past + new]
        return outputs

    def _new_caches(self, count: int, capacity: int) -> Tensor:
        sizes = count, 2 * self.dims.layers, self.dims.kv_heads, capacity, self.dims.head_dim
        return torch.empty(sizes, dtype=torch.float16, device=self.device)
