"""The Euler steps on the fused kernels: spans lie end to end, and cached blocks are read where they are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.packed import TILE_FIELDS, TILE_FRAMES, Layout, PackedEstimator
from cosyexport.models.flow import starting_noise, time_grid
from cosyexport.profiles.flow_cache import cache_block_shape
from cosyexport.runtime.acoustic.flow.solver import Encoded, gather_inputs
from cosyexport.runtime.acoustic.flow.task import Span
from cosyexport.runtime.cuda_graphs import CudaGraphs, upload

PACKED_FRAMES = 2048  # of a batch; with both guidance rows, that fills the GPU
MAX_SPANS = 64
# A batch is padded to one of these, so that few CUDA graphs serve all of them.
BUCKETS = (*range(64, 512, 64), *range(512, 2048, 128), *range(2048, 16384, 256))


class PackedSolver:
    def __init__(self, dims: ModelDims, estimator: PackedEstimator, max_frames: int, graphs: CudaGraphs) -> None:
        self._dims = dims.flow
        self._bins = dims.mel.bins
        self._estimator = estimator
        self._graphs = graphs
        self._device = estimator.device
        self._noise = starting_noise(self._bins).to(self._device)
        self._step_sizes = time_grid(dims.flow).diff().to(self._device)
        self.longest_cached = max_frames
        self._block_strides = _block_strides(dims)

        # Recorded steps read and write these in place.
        most = next(size for size in BUCKETS if size >= max(max_frames, 2 * PACKED_FRAMES))
        blocks = 2 * MAX_SPANS * (max_frames // dims.flow.chunk_frames + 1)
        self._x = self._noise.new_zeros(most, self._bins)
        self._inputs = self._noise.new_zeros(2 * most, 4 * self._bins, dtype=torch.float16)
        self._tables = self._noise.new_zeros(8 * most + blocks, dtype=torch.int64)
        self._step = self._noise.new_zeros(1, dtype=torch.int32)

    def fits(self, spans: Sequence[Span]) -> bool:
        return len(spans) <= MAX_SPANS and _padded_frames(spans) <= PACKED_FRAMES

    def usual_batches(self) -> Iterator[tuple[list[int], int | None]]:
        longest = min(256, self.longest_cached)
        for size in reversed(BUCKETS[: BUCKETS.index(PACKED_FRAMES) + 1]):
            yield [min(longest, size - start) for start in range(0, size, longest)], None

    def __call__(self, spans: Sequence[Span], encoded: Encoded, steps: int) -> list[Tensor]:
        frames = _padded_frames(spans)
        *starts, _ = itertools.accumulate((span.frames for span in spans), initial=0)
        layout = self._lay_out(spans, starts, frames)
        x, mu, cond = gather_inputs(spans, starts, frames, self._noise, encoded)
        owners = np.searchsorted(starts, np.arange(frames), side="right") - 1
        spks = encoded.spks.index_select(0, upload(owners, torch.int64, self._device))
        self._x[:frames] = x
        self._inputs[:frames, self._bins :] = torch.cat([cond, mu, spks], dim=1)
        self._inputs[frames : 2 * frames] = 0  # the unconditional rows follow the conditional ones
        self._step.zero_()
        for _ in range(steps):
            self._graphs(("packed euler", frames), partial(self._euler_step, layout))
        return [self._x[start : start + span.frames] for span, start in zip(spans, starts, strict=True)]

    def _euler_step(self, layout: Layout) -> tuple[()]:
        frames = len(layout.positions) // 2
        x, inputs = self._x[:frames], self._inputs[: 2 * frames]
        inputs.view(2, frames, -1)[..., : self._bins] = x
        guided, free = self._estimator(inputs, self._step, layout).float().chunk(2)
        x.addcmul_(self._step_sizes.index_select(0, self._step), free.lerp(guided, 1 + self._dims.guidance))
        self._step += 1
        return ()

    def _lay_out(self, spans: Sequence[Span], starts: Sequence[int], frames: int) -> Layout:
        chunk, item = self._dims.chunk_frames, self._inputs.element_size()
        step_stride, row_stride, slab_stride, frame_stride = self._block_strides
        per_frame = np.zeros((3, 2, frames), np.int64)
        positions, visible, targets = per_frame
        tiles = np.zeros((4 * frames // TILE_FRAMES, TILE_FIELDS), np.int64)
        rows = np.arange(2)[:, None] * row_stride * item
        in_block = rows + np.arange(chunk) * frame_stride * item
        used: list[tuple[int, ...]] = []
        blocks: list[int] = []
        for span, start in zip(spans, starts, strict=True):
            positions[:, start : start + span.frames] = np.arange(span.start, span.end)
            visible[:, start : start + span.frames] = span.visible
            for first, block in zip(itertools.count(start, chunk), span.fill):
                targets[:, first : first + chunk] = block.data_ptr() + in_block
            for row in range(2):
                first, end = row * frames + start, row * frames + start + span.frames
                past = len(blocks), len(blocks) + len(span.past)
                used += [(tile, first, end, *past) for tile in range(first, end, TILE_FRAMES)]
                blocks += [block.data_ptr() + row * row_stride * item for block in span.past]
        tiles[: len(used)] = used
        host = np.concatenate([per_frame.ravel(), tiles.ravel(), np.array(blocks, np.int64)])
        self._tables[: len(host)] = upload(host, torch.int64, self._device)
        sizes = [2 * frames] * 3 + [tiles.size]
        *by_frame, tile_table, block_table = self._tables.split([*sizes, len(self._tables) - sum(sizes)])
        return Layout._make([*by_frame, tile_table.view(tiles.shape), block_table, step_stride, slab_stride])


def _padded_frames(spans: Sequence[Span]) -> int:
    """Each span's last tile is partly empty, so a batch has room for twice the tiles that its frames would fill."""
    tiles = sum(math.ceil(span.frames / TILE_FRAMES) for span in spans)
    needed = max(sum(span.frames for span in spans), tiles * TILE_FRAMES // 2)
    return next(size for size in BUCKETS if size >= needed)


def _block_strides(dims: ModelDims) -> tuple[int, ...]:
    """Of a block's steps, guidance rows, slabs and frames."""
    return torch.empty(cache_block_shape(dims), device="meta").stride()[:4]
