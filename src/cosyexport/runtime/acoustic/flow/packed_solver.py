"""The Euler steps on the fused kernels: spans lie end to end, and cached blocks are read where they are.

At the first step the unconditional row sees only the fixed noise. Under the chunk mask its whole chunks are therefore
the same in every request: they are *shared*. Each is solved once, and cache blocks leave that part of theirs unwritten.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.packed import PackedEstimator
from cosyexport.models.flow import starting_noise
from cosyexport.profiles.flow_cache import packed_block_shape
from cosyexport.runtime.acoustic.flow.euler import GuidedEuler
from cosyexport.runtime.acoustic.flow.packed_tables import (
    ROWS_PER_TILE,
    PackedSequence,
    PackedTables,
    needed_rows,
    padded_rows,
)
from cosyexport.runtime.acoustic.flow.solver import Encoded, gather_inputs
from cosyexport.runtime.acoustic.flow.task import Span
from cosyexport.runtime.cuda_graphs import CudaGraphs, upload

PACKED_FRAMES = 2048  # of a batch; with both guidance rows, that fills the GPU
MAX_SPANS = 64


class PackedSolver:
    def __init__(self, dims: ModelDims, estimator: PackedEstimator, max_frames: int, graphs: CudaGraphs) -> None:
        self._chunk_frames = chunk = dims.flow.chunk_frames
        self._bins = dims.mel.bins
        self._estimator = estimator
        self._graphs = graphs
        self._device = estimator.device
        self._noise = starting_noise(self._bins).to(self._device)
        self._euler = GuidedEuler(dims.flow, self._device)
        self.longest_cached = max_frames
        self._block = torch.empty(packed_block_shape(dims), dtype=torch.float16, device="meta")
        self._row_bytes = self._block.stride(1) * self._block.element_size()

        most_frames = max(max_frames, PACKED_FRAMES)
        self._shared_blocks: list[Tensor] = []  # each (slabs, chunk frames, channels)
        self._positions = np.arange(most_frames)
        self._chunk_ends = (self._positions // chunk + 1) * chunk

        # Recorded steps read and write these in place.
        most_rows = padded_rows([most_frames] * self._euler.rows)
        most_blocks = self._euler.rows * MAX_SPANS * (max_frames // chunk + 1)
        self._tables = PackedTables(self._block, most_rows, most_blocks, self._device)
        self._x = self._noise.new_zeros(most_rows, self._bins)
        self._inputs = self._noise.new_zeros(most_rows, 4 * self._bins, dtype=torch.float16)
        self._velocities = self._noise.new_zeros(most_rows + most_frames, self._bins)
        self._shared_velocities = self._velocities[most_rows:]
        self._step = self._noise.new_zeros(1, dtype=torch.int32)

    def fits(self, spans: Sequence[Span]) -> bool:
        return len(spans) <= MAX_SPANS and needed_rows(span.frames for span in spans) <= PACKED_FRAMES

    def usual_batches(self) -> Iterator[tuple[list[int], int | None]]:
        """One batch of each padded size. Spans this short share nothing, so their first step has all its rows."""
        smallest = {}
        for count in range(PACKED_FRAMES // ROWS_PER_TILE, 0, -1):
            lengths = [ROWS_PER_TILE] * count
            smallest[padded_rows(lengths * self._euler.rows)] = lengths
        for lengths in smallest.values():
            yield lengths, None

    def __call__(self, spans: Sequence[Span], encoded: Encoded, steps: int) -> list[Tensor]:
        lengths = [span.frames for span in spans]
        *starts, frames = itertools.accumulate(lengths, initial=0)
        x, mu, cond = gather_inputs(spans, starts, frames, self._noise, encoded)
        owners = np.repeat(np.arange(len(spans)), lengths)
        spks = encoded.spks.index_select(0, upload(owners, torch.int64, self._device))
        conditions = self._euler.conditioned(torch.cat([cond, mu, spks], dim=1))

        # Only now may a step run: its temporaries can lie in the memory of `encoded`.
        shared = [self._shared_chunks(span) for span in spans]
        while len(self._shared_blocks) < max(shared):
            self._solve_shared_chunk()
        self._start(x, conditions)
        conditional = self._sequences(spans, starts, 0, [0] * len(spans))
        self._take_steps(1, conditional, self._sequences(spans, starts, 1, shared))
        if steps > 1:
            self._take_steps(steps - 1, conditional, self._sequences(spans, starts, 1, [0] * len(spans)))
        return list(self._x[:frames].split(lengths))

    def _shared_chunks(self, span: Span) -> int:
        """How many leading chunks of the span's window are whole, and have their place's usual noise and mask.

        That follows from what a block's key covers, so whoever reads a block agrees with whoever filled it.
        """
        if self._euler.rows == 1:
            return 0
        frames = slice(span.end)
        is_usual = span.task.noise_rows[frames] == self._positions[frames]
        is_usual &= span.task.visible[frames] == self._chunk_ends[frames]
        usual_frames = span.end if is_usual.all() else int(is_usual.argmin())
        return usual_frames // self._chunk_frames

    def _solve_shared_chunk(self) -> None:
        """Solve the next shared chunk. It is always alone, so its rounding does not depend on who needs it first."""
        chunk = self._chunk_frames
        position = len(self._shared_blocks) * chunk
        # Not `empty_like`: for a meta tensor it imports SymPy, which holds every stream up for seconds.
        block = torch.empty(self._block.shape[2:], dtype=self._block.dtype, device=self._device)
        past = [earlier.data_ptr() for earlier in self._shared_blocks]
        self._start(self._noise[position : position + chunk], self._noise.new_zeros(chunk, 3 * self._bins))
        self._take_steps(1, [PackedSequence(0, position, np.full(chunk, chunk), past, [block.data_ptr()])], [])
        self._shared_velocities[position : position + chunk] = self._velocities[:chunk]
        self._shared_blocks.append(block)

    def _sequences(
        self, spans: Sequence[Span], starts: Sequence[int], guidance_row: int, shared: Sequence[int]
    ) -> list[PackedSequence]:
        """One guidance row of each span, without the `shared` leading chunks of its window."""
        if guidance_row >= self._euler.rows:
            return []
        sequences = []
        for span, start, chunks in zip(spans, starts, shared, strict=True):
            position = max(span.start, chunks * self._chunk_frames)
            if position == span.end:
                continue
            blocks = [block.data_ptr() for block in self._shared_blocks[:chunks]]
            for block in [*span.past, *span.fill][chunks:]:
                blocks.append(block.estimator.data_ptr() + guidance_row * self._row_bytes)
            past = max(chunks, len(span.past))
            visible = span.task.visible[position : span.end] - position
            sequences.append(
                PackedSequence(start + position - span.start, position, visible, blocks[:past], blocks[past:])
            )
        return sequences

    def _start(self, x: Tensor, conditions: Tensor) -> None:
        """Begin at `x` (frames, bins). `conditions` (rows, 3 * bins) are those of the estimator's rows."""
        self._x[: len(x)] = x
        self._inputs[: len(conditions), self._bins :] = conditions
        self._step.zero_()

    def _take_steps(
        self, steps: int, conditional: Sequence[PackedSequence], unconditional: Sequence[PackedSequence]
    ) -> None:
        rows = self._tables.write(conditional, unconditional)
        for _ in range(steps):
            self._graphs(("packed euler", rows), partial(self._euler_step, rows))

    def _euler_step(self, rows: int) -> tuple[()]:
        """Take one step. A batch has no more frames than rows, and what lies beyond its frames is never read."""
        layout, frame_of_row, velocity_of_frame = self._tables.views(rows)
        x = self._x[:rows]
        inputs = self._inputs[:rows]
        inputs[:, : self._bins] = x.index_select(0, frame_of_row)
        self._velocities[:rows] = self._estimator(inputs, self._step, layout)
        self._euler.step(x, self._velocities.index_select(0, velocity_of_frame), self._step, out=x)
        self._step += 1
        return ()
