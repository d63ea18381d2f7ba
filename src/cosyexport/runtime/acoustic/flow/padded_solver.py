"""The Euler steps on the flow's graphs: a batch is padded to its longest span, and cached blocks are copied in."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.backend import BackendRunner
from cosyexport.engines.runner import Runner, empty_tensor
from cosyexport.engines.scratch import Scratch
from cosyexport.models.flow import starting_noise
from cosyexport.profiles.spec import Sizes
from cosyexport.runtime.acoustic.batching import BATCH_FRAMES, FREE_FRAMES, WARM_FRAMES, worth_padding
from cosyexport.runtime.acoustic.flow.euler import GuidedEuler
from cosyexport.runtime.acoustic.flow.solver import Encoded, gather_inputs
from cosyexport.runtime.acoustic.flow.task import Span
from cosyexport.runtime.cuda_graphs import CudaGraphs, upload

WARM_BLOCKS = 40  # seconds of a stream's past: its prompt, and a long piece of text
ENGINE_FREE_FRAMES = 512  # of padding: an engine's call takes as long as these do, before it solves any

Buffers = dict[str, Tensor]  # a graph's inputs by name, and its `entries` if it has a cache


class _Places:
    """Parts of a buffer, each of which stands for one step of a block at a time."""

    def __init__(self) -> None:
        self.in_buffer: list[Tensor] = []
        self._by_step: list[tuple[Tensor, ...]] = []

    def add(self, part: Tensor, steps: Tensor) -> None:
        """`steps` has the shape (steps, *part.shape)."""
        self.in_buffer.append(part)
        self._by_step.append(steps.unbind())

    def in_blocks(self, step: int) -> list[Tensor]:
        return [steps[step] for steps in self._by_step]


class PaddedSolver:
    """Every step reads and writes its buffers in place, so that a recording of it holds no memory of its own."""

    def __init__(self, dims: ModelDims, plain: Runner, cached: Runner | None, graphs: CudaGraphs) -> None:
        self._chunk_frames = dims.flow.chunk_frames
        self._plain = plain
        self._cached = cast(BackendRunner | None, cached)  # only an engine or a session has a cache among its inputs
        self._graphs = graphs
        self._device = plain.device
        self._noise = starting_noise(dims.mel.bins).to(self._device)
        self._euler = GuidedEuler(dims.flow, self._device)
        self._free_frames = ENGINE_FREE_FRAMES if plain.capturable else FREE_FRAMES
        self._memory = Scratch()
        self._buffers: dict[Hashable, Buffers] = {}  # by shape. They all lie in `_memory`, over each other
        self.longest_cached = 0 if cached is None else cached.spec.longest("frames")

    def fits(self, spans: Sequence[Span]) -> bool:
        is_uniform = len({span.uses_cache for span in spans}) == 1
        lengths = [span.frames for span in spans]
        return is_uniform and self._sizes(spans) is not None and worth_padding(lengths, self._free_frames)

    def usual_batches(self) -> Iterator[tuple[list[int], int | None]]:
        for runner in filter(None, (self._cached, self._plain)):  # the cached graph takes more memory
            for sizes in runner.spec.largest_first():
                lengths = [sizes["frames"]] * (sizes["rows"] // self._euler.rows)
                # A batch within the limit may be padded beyond it.
                is_usual = sizes["frames"] <= WARM_FRAMES and sum(lengths) <= BATCH_FRAMES * 3 // 2
                if is_usual and sizes.get("blocks", 0) <= WARM_BLOCKS:
                    yield lengths, sizes.get("blocks")

    def __call__(self, spans: Sequence[Span], encoded: Encoded, steps: int) -> list[Tensor]:
        sizes = self._sizes(spans)
        assert sizes is not None
        shape = tuple(sizes.items())
        if shape not in self._buffers:
            self._buffers[shape] = self._lay_out(sizes)
        buffers = self._buffers[shape]
        self._write_inputs(spans, encoded, buffers)
        past = self._past_places(spans, buffers)
        new = self._new_places(spans, buffers)
        for step in range(steps):
            _copy_each(past.in_buffer, past.in_blocks(step))
            self._graphs(("euler", shape), partial(self._euler_step, buffers))
            _copy_each(new.in_blocks(step), new.in_buffer)
        return [buffers["x"][row, : span.frames] for row, span in enumerate(spans)]

    def _sizes(self, spans: Sequence[Span]) -> dict[str, int] | None:
        sizes = {"rows": self._euler.rows * len(spans), "frames": max(span.frames for span in spans)}
        if self._cached is None or not spans[0].uses_cache:
            return self._plain.spec.fit(**sizes)
        return self._cached.spec.fit(**sizes, blocks=max(len(span.past) for span in spans))

    def _lay_out(self, sizes: Sizes) -> Buffers:
        runner = self._plain
        if self._cached is not None and "blocks" in sizes:
            runner = self._cached
        _velocity, *entries = runner.spec.outputs
        shaped = {}
        for tensor in (*runner.spec.inputs, *entries):
            shaped[tensor.name] = empty_tensor(tensor, sizes, runner.rung, "meta")
        return dict(zip(shaped, self._memory.like(list(shaped.values()), self._device), strict=True))

    def _write_inputs(self, spans: Sequence[Span], encoded: Encoded, buffers: Buffers) -> None:
        """Write what the first step reads, but for the cached blocks."""
        rows, frames = buffers["visible"].shape
        requests = rows // self._euler.rows
        starts = range(0, len(spans) * frames, frames)
        x, mu, cond = gather_inputs(spans, starts, requests * frames, self._noise, encoded)
        spks = torch.nn.functional.pad(encoded.spks[: len(spans)], (0, 0, 0, requests - len(spans)))
        visible = np.ones((self._euler.rows, requests, frames), np.int32)
        past = np.zeros((self._euler.rows, requests), np.int32)
        for row, span in enumerate(spans):
            visible[:, row] = span.frames
            visible[:, row, : span.frames] = span.visible
            past[:, row] = len(span.past)
        values = {
            "x": self._euler.repeated(x),
            "mu": self._euler.conditioned(mu),
            "cond": self._euler.conditioned(cond),
            "spks": self._euler.conditioned(spks),
            "visible": upload(visible, torch.int32, self._device),
        }
        if "past" in buffers:
            values["past"] = upload(past, torch.int32, self._device)
        for name, value in values.items():
            buffers[name].copy_(value.view_as(buffers[name]))
        buffers["step"].zero_()

    def _past_places(self, spans: Sequence[Span], buffers: Buffers) -> _Places:
        """Pair each guidance row of each cached block with its place in `cache`, of which the rest is cleared."""
        places = _Places()
        if "cache" not in buffers:
            return places
        cache = buffers["cache"].zero_()  # a masked block still spoils the sum if it holds NaN
        by_request = cache.unflatten(0, (self._euler.rows, -1)).unbind(1)
        for span, own in zip(spans, by_request, strict=False):
            for place, block in enumerate(span.past, -len(span.past)):
                for slot, row in zip(own[:, place], block.estimator.unbind(1), strict=True):
                    places.add(slot, row)
        return places

    def _new_places(self, spans: Sequence[Span], buffers: Buffers) -> _Places:
        """Pair each block to fill with its frames in `entries`."""
        places = _Places()
        if "entries" not in buffers:
            return places
        by_request = buffers["entries"].unflatten(0, (self._euler.rows, -1)).unbind(1)
        for span, own in zip(spans, by_request, strict=False):
            for chunk, block in zip(own.split(self._chunk_frames, dim=2), span.fill, strict=False):
                places.add(chunk, block.estimator)
        return places

    def _euler_step(self, buffers: Buffers) -> tuple[()]:
        inputs = dict(buffers)
        if self._cached is not None and "entries" in inputs:
            into = {"entries": inputs.pop("entries")}
            outputs = self._cached(inputs, into)
        else:
            outputs = self._plain(inputs)
        x = buffers["x"].unflatten(0, (self._euler.rows, -1))
        x.copy_(self._euler.step(x[0], outputs["velocity"], buffers["step"]))
        buffers["step"].add_(1)
        return ()


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy many tensors in one call. On a GPU, contiguous ones share their launches."""
    if targets:
        torch._foreach_copy_(targets, sources)
