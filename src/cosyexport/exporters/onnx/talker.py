"""The talker as a graph: fused projections, with the residual stream and the norms in float32."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosyexport.exporters.onnx.layers import Dense, attend, dtype_of, frozen, keys_beyond, prefix_mask
from cosyexport.exporters.onnx.repeated import Repeated
from cosyexport.models.peaks import Peaks
from cosyexport.models.talker import Talker, TalkerBlock, rotary_angles
from cosyexport.profiles.rungs import Rung
from cosyexport.profiles.spec import GraphSpec


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps) * weight


class _Block(nn.Module):
    def __init__(self, block: TalkerBlock, rung: Rung, peaks: Peaks) -> None:
        super().__init__()
        self.dims = block.dims
        self.dtype = dtype_of(rung)
        self.attention_norm = frozen(block.attention_norm.weight)
        self.mlp_norm = frozen(block.mlp_norm.weight)
        dense = partial(Dense, block, rung=rung, peaks=peaks, quantization=block.dims.quantization)
        self.qkv = dense(("q", "k", "v"))
        self.o = dense(("o",))
        self.gate_up = dense(("gate", "up"))
        self.down = dense(("down",))

    def forward(
        self, x: Tensor, rotary: tuple[Tensor, Tensor], keys: Tensor, values: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dims = self.dims
        rows = keys.shape[0]
        new = rotary[0].shape[2]
        heads = self.qkv(_normalize(x, self.attention_norm, dims.norm_eps))
        heads = heads.view(rows, new, dims.heads + 2 * dims.kv_heads, dims.head_dim).transpose(1, 2)
        q, k, v = heads.split([dims.heads, dims.kv_heads, dims.kv_heads], dim=1)
        q = _rotate(q, *rotary) * dims.head_dim**-0.5
        k = _rotate(k, *rotary).to(self.dtype)
        v = v.to(self.dtype)
        # The heads that share a key head become its extra queries, so that the cache is never repeated.
        q = q.reshape(rows, dims.kv_heads, -1, dims.head_dim)
        # TensorRT-RTX's fused kernel is slower for a step's few queries, and its error grows with the cache's padding.
        mixed = attend(q, torch.cat([k, keys], dim=2), torch.cat([v, values], dim=2), mask, "unfused")
        mixed = mixed.view(rows, dims.heads, new, dims.head_dim).transpose(1, 2).reshape(rows * new, -1)
        x = x + self.o(mixed).float()
        gate, up = self.gate_up(_normalize(x, self.mlp_norm, dims.norm_eps)).split(dims.mlp_width, dim=-1)
        return x + self.down(F.silu(gate) * up).float(), k, v


def _block_outputs_like(x: Tensor, rotary: tuple[Tensor, Tensor], keys: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    entry = keys.new_zeros(*keys.shape[:2], rotary[0].shape[2], keys.shape[3])
    return x, entry, entry


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    x, half = x.float(), x.shape[-1] // 2
    return x * cos + torch.cat([x[..., half:], x[..., :half]], dim=-1) * signed_sin


class TalkerGraph(nn.Module):
    def __init__(self, talker: Talker, spec: GraphSpec, rung: Rung, peaks: Peaks) -> None:
        super().__init__()
        self.dims = talker.dims
        self.rung = rung
        # Tables, because an engine's sine is not exact for large angles.
        angles = rotary_angles(talker.dims, torch.arange(spec.longest("context") + spec.longest("new")))
        self.cos = frozen(torch.cat([angles.cos(), angles.cos()], dim=-1))
        self.signed_sin = frozen(torch.cat([-angles.sin(), angles.sin()], dim=-1))
        blocks = (_Block(block, rung, peaks.within(f"blocks.{n}")) for n, block in enumerate(talker.blocks))  # type: ignore[arg-type]
        self.blocks = Repeated(blocks, _block_outputs_like)
        self.norm = frozen(talker.norm.weight)
        # Tensor cores take only products whose sizes are multiples of 8.
        self.head = Dense(talker, ("head",), rung, peaks, lambda logits: F.pad(logits, (0, -logits.shape[-1] % 8)))

    def forward(self, x: Tensor, past: Tensor, last: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        new = torch.arange(x.shape[1], dtype=torch.int32)
        positions = past[:, None] + new
        rotary = F.embedding(positions, self.cos)[:, None], F.embedding(positions, self.signed_sin)[:, None]
        mask = self._mask(past, new, cache[0].shape[2])
        entries = []
        streams = []
        shape = x.shape
        x = x.flatten(0, 1)  # one large product is faster than a batch of small ones
        for n, block in enumerate(self.blocks):
            x, k, v = block(x, rotary, cache[2 * n], cache[2 * n + 1], mask)
            entries += [k, v]
            streams.append(x)
        chosen = x.view(shape).gather(1, last.long()[:, None, None].expand(-1, 1, self.dims.width))[:, 0]
        logits = self.head(_normalize(chosen, self.norm, self.dims.norm_eps))[:, : self.dims.head_size].float()
        return logits, torch.stack(entries), *streams

    def _mask(self, past: Tensor, new: Tensor, context: int) -> Tensor:
        """Each query sees the new positions up to its own, and the filled part of the cache, which follows them."""
        visible = (new + 1).expand(past.shape[0], -1)
        cached = keys_beyond(past, torch.arange(context, dtype=torch.int32))
        mask = prefix_mask(visible, self.rung, cached)
        return torch.cat([mask] * (self.dims.heads // self.dims.kv_heads), dim=2)
