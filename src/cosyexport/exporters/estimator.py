"""The flow estimator with the original's signature, as one ONNX file that other runtimes load in place of theirs."""

from __future__ import annotations

import math
import mmap
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.errors import CosyExportError
from cosyexport.exporters.onnx.dit import Block
from cosyexport.exporters.onnx.flow import estimator_body
from cosyexport.exporters.onnx.history import History
from cosyexport.exporters.onnx.layers import Convolution, Dense, additive_mask, frozen
from cosyexport.exporters.onnx.unet import CausalTaps, UNetBody
from cosyexport.exporters.onnx.write import write_onnx
from cosyexport.models.flow import Estimator
from cosyexport.models.peaks import Peaks
from cosyexport.profiles.estimator import TABLE_FRAMES, EstimatorFile, estimator_spec
from cosyexport.profiles.rungs import Rung

ONE_FILE_BYTES = 2**31 - 2**22  # protobuf's limit, less room for the nodes
COARSE_SCORE = 64.0  # from here on, fp16 rounds a score by enough to change its weight by 3 %
TAU_HIGH = 6.28125  # 2π in so few bits that its multiples are exact
TAU_LOW = math.tau - TAU_HIGH


class TooLargeError(CosyExportError):
    """The graph does not fit in one ONNX file."""


class _Summed(nn.Module):
    """A linear layer on (rows, inputs) as a sum, since an engine may round a float32 matrix product to TF32."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight = frozen(layer.get_parameter("weight"))
        self.bias = frozen(layer.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        return (x[:, None] * self.weight).sum(dim=-1) + self.bias


class _Modulation(nn.Module):
    """t (rows,) -> (rows, vectors, width). The time's embedding is exact float32 on every rung."""

    def __init__(self, estimator: Estimator, rung: Rung, peaks: Peaks) -> None:
        super().__init__()
        self.width = estimator.dims.width
        half = estimator.time_size // 2
        self.frequencies = frozen(torch.exp(torch.arange(half) * (-math.log(10000) / (half - 1))))
        self.time = nn.Sequential(
            *(_Summed(layer) if isinstance(layer, nn.Linear) else layer for layer in estimator.time)
        )
        self.vectors = nn.ModuleList(
            Dense(estimator, (name,), rung, peaks) if rung.is_narrow else _Summed(estimator.get_submodule(name))
            for name in estimator.modulations
        )

    def forward(self, t: Tensor) -> Tensor:
        angles = 1000 * t[:, None] * self.frequencies
        cycles = torch.floor(angles / math.tau)  # an engine's sine is not exact for large angles
        angles = angles - cycles * TAU_HIGH - cycles * TAU_LOW
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=-1))
        return torch.cat([layer(time) for layer in self.vectors], dim=1).float().view(len(t), -1, self.width)


def _is_centred(peaks: Peaks, block: str) -> bool:
    scores, centred = (peaks[f"{block}.attend:{kind}"] for kind in ("scores", "centred"))
    return scores > max(COARSE_SCORE, centred)


class EstimatorGraph(nn.Module):
    """The streaming graph. With zeros in `chunks`, all frames share a chunk, and it is the plain one."""

    def __init__(self, estimator: Estimator, chunk_frames: int, rung: Rung, peaks: Peaks) -> None:
        super().__init__()
        self.chunks = frozen((torch.arange(TABLE_FRAMES) // chunk_frames)[:, None])  # each frame's chunk
        self.modulation = _Modulation(estimator, rung, peaks)
        self.body = estimator_body(estimator, rung, peaks, TABLE_FRAMES)
        dims = estimator.dims
        last = estimator.project_out
        for name, block in zip(dims.block_names, self.body.blocks, strict=True):
            if _is_centred(peaks, name):
                block.attention = "centred"  # type: ignore[assignment]
        for module in self.body.modules():
            if isinstance(module, Block | CausalTaps):
                module.zeroes_unseen = True
        # A convolution, because TensorRT-RTX 1.4 miscompiles a DiT that ends in a Transpose.
        self.project_out = Convolution(last.weight.flatten(1)[..., None], last.bias, rung, (0, 0))

    def forward(self, x: Tensor, mask: Tensor, mu: Tensor, t: Tensor, spks: Tensor, cond: Tensor) -> tuple[Tensor, ...]:
        inputs = torch.cat(self.body.ordered(x, mu, cond, spks[..., None].expand_as(x)), dim=1).transpose(1, 2)
        scores_mask = additive_mask(self._allowed(mask), self.body.rung)
        hidden, streams = self.body(inputs, self.modulation(t.float()), scores_mask, History())
        velocity = self.project_out(hidden.transpose(1, 2)).to(x.dtype)
        return velocity * mask if isinstance(self.body, UNetBody) else velocity, *streams

    def _allowed(self, mask: Tensor) -> Tensor:
        """(rows, 1, frames) -> (rows, frames, frames). As in the original, a frame that would see none sees all."""
        chunks = F.embedding(torch.arange(mask.shape[2], dtype=torch.int32), self.chunks)
        visible = ((chunks.view(1, -1) <= chunks) & (mask != 0)).float()
        return visible >= visible.amax(dim=-1, keepdim=True)


def largest_value(dims: ModelDims, peaks: Peaks) -> float:
    """Of what plain fp16 must hold. That includes the scores, since a consumer's back end may not fuse attention."""
    scores = (
        peaks[f"{name}.attend:{'centred' if _is_centred(peaks, name) else 'scores'}"]
        for name in dims.flow.estimator.block_names
    )
    return max(peaks.largest("in", "out"), *scores)


def first_rung(file: EstimatorFile, dims: ModelDims, peaks: Peaks) -> Rung:
    peak = largest_value(dims, peaks)
    return next(rung for rung in file.ladder if rung.holds(peak))


def write_estimators(
    estimator: Estimator, dims: ModelDims, rung: Rung, peaks: Peaks, paths: Mapping[EstimatorFile, Path]
) -> None:
    """Write the plain file of one precision, its streaming file, or both, from one trace."""
    graph = EstimatorGraph(estimator, dims.flow.chunk_frames, rung, peaks)
    (file, traced), *others = paths.items()
    if (size := sum(weight.nbytes for weight in graph.parameters())) > ONE_FILE_BYTES:
        raise TooLargeError(
            f"{file.name} would take {size / 2**30:.1f} GiB in {rung.name}, and an ONNX file holds at most 2. "
            "Leave estimator out of --only."
        )
    write_onnx(graph, estimator_spec(dims, file), rung, traced, one_file=True)
    for _, path in others:
        shutil.copyfile(traced, path)
    for path in (path for file, path in paths.items() if not file.streaming):
        _zero_in_place(path, graph.chunks.numpy().tobytes())


def _zero_in_place(path: Path, table: bytes) -> None:
    """ONNX stores a weight as its bytes, so this spares parsing and writing a gigabyte again."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        start = content.find(table)
        if start < 0 or content.find(table, start + 1) >= 0:
            raise RuntimeError(f"{path.name} does not hold the chunk table exactly once")
        content[start : start + len(table)] = bytes(len(table))
