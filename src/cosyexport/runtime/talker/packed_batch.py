"""A decode batch for the fused kernels: each sequence owns its KV cache, and prompts share a step with decoding rows.

A sequence joins or leaves without moving anybody's cache, and a step costs the host one upload and one CUDA graph.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosyexport.engines.kernels.talker.packing import COLUMNS, PackedTalker, Segment
from cosyexport.runtime.cuda_graphs import upload
from cosyexport.runtime.talker.batch import STEP_POSITIONS, Step
from cosyexport.runtime.talker.model import TalkerModel
from cosyexport.runtime.talker.sequence import Generation

USUAL_ROWS = 64
CARD_SHARE = 1 / 8  # of the GPU's memory, for the caches of the rows beyond the bundle's --max-batch
CACHE_CAPACITIES = tuple(2**n for n in range(9, 17))  # positions; few sizes, so that freed caches are reused
# A step is padded to one of these sizes, each of which is one CUDA graph.
DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320)
PREFILL_TOKENS = (64, 128, 192, 256, 320, 384, 512, 640, 768, STEP_POSITIONS)
ROW_COLUMNS = 4  # a sampled row's last token, its index, and the sampler's four float32 settings


@dataclass
class _Row:
    index: int  # of its recent tokens and of its next input, for as long as it is in the batch
    cache: Tensor  # (2 * layers, kv_heads, capacity, head_dim)
    address: int
    capacity: int
    length: int  # positions that have been launched
    prompt: list[int]  # joint ids that are still to be prefilled


class _Shape(NamedTuple):
    tokens: int
    rows: int  # that are sampled
    context: int | None  # no row is longer; None in a step with prompts


class PackedBatch:
    """With `invariant`, every step takes the same kernels, whose result for a token depends on no other sequence."""

    def __init__(self, model: TalkerModel, runner: PackedTalker, invariant: bool) -> None:
        self._model = model
        self._runner = runner
        self._invariant = invariant
        rows = _rows_with_room(model)
        self.spare_rows = rows // 4
        self.max_rows = rows + self.spare_rows
        self._rows: dict[Generation, _Row] = {}
        self._free = list(range(self.max_rows))
        # One more row than can be in use takes what the padding writes.
        self._recent = torch.full((self.max_rows + 1, model.dims.sampling.repeat_window), -1, device=model.device)
        # A step gathers its inputs from one table: the speech embedding, each row's next input, and this step's text.
        speech = model.embed.speech
        self._inputs = torch.cat([speech, speech.new_zeros(len(self._recent) + STEP_POSITIONS, model.dims.width)])
        self._first_next = len(speech)
        self._first_text = len(speech) + len(self._recent)

    @property
    def generations(self) -> Collection[Generation]:
        return self._rows.keys()

    def admit(self, generation: Generation) -> None:
        sequence = generation.sequence
        cache = self._new_cache(generation.start + 1, sequence.cache)
        prompt = sequence.uncached + generation.ids
        length = generation.start + 1 - len(prompt)
        self._recent[self._free[-1]] = upload(sequence.recent(self._recent.shape[1]), torch.int64, cache.device)
        self._rows[generation] = _Row(self._free.pop(), cache, cache.data_ptr(), cache.shape[2], length, prompt)

    def launch(self) -> Step:
        """One token of each decoding row, and as much of the prompts as fits. A prompt's end gives its first token."""
        work = {
            generation: [self._next_input(generation, row)]
            for generation, row in self._rows.items()
            if not row.prompt and generation.launched < generation.max_tokens
        }
        prompts = self._take_prompts(STEP_POSITIONS - len(work))
        work |= prompts
        segments, inputs, sampled, ends = [], [], [], []
        for generation, own_inputs in work.items():
            row = self._rows[generation]
            segments.append(self._extend(row, len(own_inputs)))
            inputs += own_inputs
            if not row.prompt:
                sampled.append(generation)
                ends.append((len(inputs) - 1, row.index))
        if prompts:
            shape = _Shape(_bucket(len(inputs), PREFILL_TOKENS), self.max_rows, None)
        else:
            rows = _bucket(len(inputs), DECODE_ROWS)
            shape = _Shape(rows, rows, max(segment.capacity for segment in segments))
        tokens, logits = self._run(shape, segments, inputs, ends, [each.settings[each.launched] for each in sampled])
        return Step([*sampled], tokens, logits)

    def cache(self, generation: Generation, length: int) -> Tensor:
        return self._rows[generation].cache[:, :, :length].clone()

    def retire(self, generation: Generation) -> None:
        """Steps in flight may still write to its cache, but whatever reuses that memory comes later on the stream."""
        self._free.append(self._rows.pop(generation).index)

    def warm_up(self) -> None:
        """Capture each usual shape, with nothing but padding in it."""
        shapes = [_Shape(tokens, self.max_rows, None) for tokens in reversed(PREFILL_TOKENS)]
        for rows in DECODE_ROWS[: DECODE_ROWS.index(_bucket(self.max_rows, DECODE_ROWS)) + 1]:
            shapes += [_Shape(rows, rows, context) for context in CACHE_CAPACITIES[:3]]
        for shape in shapes:
            self._run(shape, [], [], [], [])

    def _next_input(self, generation: Generation, row: _Row) -> int:
        return self._first_next + row.index if generation.forced is None else generation.forced[generation.launched - 1]

    def _take_prompts(self, room: int) -> dict[Generation, list[int]]:
        """Up to `room` ids, in the order of admission, as rows of the input table. Their text is uploaded there."""
        vocab = self._model.dims.text_vocab
        taken: dict[Generation, list[int]] = {}
        text: list[int] = []
        for generation, row in self._rows.items():
            if row.prompt and room:
                ids = np.array(row.prompt[:room])
                del row.prompt[:room]
                room -= len(ids)
                is_text = ids < vocab
                text_rows = self._first_text + len(text) + is_text.cumsum() - 1
                taken[generation] = np.where(is_text, text_rows, ids - vocab).tolist()
                text += ids[is_text].tolist()
        if text:
            self._inputs[self._first_text : self._first_text + len(text)] = self._model.embed.text(text)
        return taken

    def _extend(self, row: _Row, count: int) -> Segment:
        if row.length + count > row.capacity:
            row.cache = self._new_cache(row.length + count, row.cache)
            row.address = row.cache.data_ptr()
            row.capacity = row.cache.shape[2]
        row.length += count
        return Segment(row.address, row.capacity, row.length - count, count)

    def _new_cache(self, length: int, start: Tensor | None) -> Tensor:
        """With room for `length` positions, and opening with those of `start`."""
        slabs, _, *sizes = self._model.cache_shape(1, _bucket(length, CACHE_CAPACITIES))
        cache = torch.empty(slabs, *sizes, dtype=self._model.cache_dtype, device=self._model.device)
        if start is not None:
            cache[:, :, : start.shape[2]] = start
        return cache

    def _run(
        self,
        shape: _Shape,
        segments: list[Segment],
        inputs: list[int],
        ends: list[tuple[int, int]],
        settings: list[np.ndarray],
    ) -> tuple[Tensor, ...]:
        """Everything that the step reads goes to the device in one array."""
        input_rows = np.zeros(shape.tokens, np.int64)
        input_rows[: len(inputs)] = inputs
        rows = np.zeros((shape.rows, ROW_COLUMNS), np.int64)
        rows[:, 1] = self.max_rows
        if ends:
            rows[: len(ends), :2] = ends
            rows.view(np.float32)[: len(ends), 4:] = settings
        message = np.concatenate([self._runner.layout(segments, shape.tokens).ravel(), rows.ravel(), input_rows])
        name = "packed", self._inputs.data_ptr(), shape
        return self._model.graphs(name, partial(self._step, shape), upload(message, torch.int64, self._model.device))

    def _step(self, shape: _Shape, message: Tensor) -> tuple[Tensor, Tensor]:
        layout, rows, input_rows = message.split([shape.tokens * COLUMNS, shape.rows * ROW_COLUMNS, shape.tokens])
        rows = rows.view(shape.rows, ROW_COLUMNS)
        layout = layout.view(shape.tokens, COLUMNS)
        x = self._inputs.index_select(0, input_rows)
        if shape.context is None:
            logits = self._runner.prefill(x, layout, rows[:, 0], self._invariant)
        else:
            logits = self._runner.decode(x, layout, shape.context, self._invariant)
        indices = rows[:, 1]
        recent = self._recent[indices]
        tokens = self._model.sampler(logits, rows[:, 2:].view(torch.float32), recent, self._model.dims)
        self._recent[indices] = torch.cat([recent, tokens[:, None]], dim=1)[:, 1:]
        self._inputs[self._first_next :][indices] = self._model.embed.speech[tokens]
        return tokens, logits


def _bucket(size: int, buckets: tuple[int, ...]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def _rows_with_room(model: TalkerModel) -> int:
    """The kernels take any number of rows, so the graph's limit is only a floor."""
    rows = USUAL_ROWS
    if model.device.type == "cuda":
        row_bytes = math.prod(model.cache_shape(1, CACHE_CAPACITIES[1])) * model.cache_dtype.itemsize
        rows = min(rows, int(CARD_SHARE * torch.cuda.get_device_properties(model.device).total_memory / row_bytes))
    return max(rows, model.spec.longest("rows"))
