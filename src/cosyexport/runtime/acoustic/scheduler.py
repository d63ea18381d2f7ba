"""The thread that runs the flow and the vocoder. It batches windows, the most urgent first."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.packed import PackedRunner
from cosyexport.engines.runner import Runner, tensor_dtype
from cosyexport.errors import SynthesisError
from cosyexport.profiles.flow_cache import cache_block_shape
from cosyexport.runtime.acoustic.batching import BATCH_FRAMES, WARM_FRAMES, worth_padding
from cosyexport.runtime.acoustic.deadlines import Deadlines
from cosyexport.runtime.acoustic.flow.packed_solver import PackedSolver
from cosyexport.runtime.acoustic.flow.padded_solver import PaddedSolver
from cosyexport.runtime.acoustic.flow.prefix_cache import PrefixCache, budget_bytes
from cosyexport.runtime.acoustic.flow.solver import Solver
from cosyexport.runtime.acoustic.flow.stage import FlowStage
from cosyexport.runtime.acoustic.flow.task import FlowTask, Span
from cosyexport.runtime.acoustic.vocoder import Vocoder, VocoderStream
from cosyexport.runtime.cuda_graphs import CudaGraphs, joined, release_cached_memory
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.worker import Worker, request_error

RETRY_S = 0.005  # while every job must wait for the listeners' sake


@dataclass(eq=False)
class Render:
    """A window through the flow, or a given mel; then through the vocoder if there is a stream for it."""

    playback: Playback
    task: FlowTask | None = None
    given: np.ndarray | None = None
    vocoder: VocoderStream | None = None
    last: bool = True
    mel: Tensor | None = None
    audio: list[np.ndarray] = field(default_factory=list)
    result: Future[np.ndarray] = field(default_factory=Future)

    @property
    def makes_audio(self) -> bool:
        return self.vocoder is not None

    def fail(self, error: Exception) -> None:
        if not self.result.done():  # every request ends so, and raising takes time
            with suppress(InvalidStateError):
                self.result.set_exception(error)

    def succeed(self, values: np.ndarray) -> None:
        with suppress(InvalidStateError):
            self.result.set_result(values)


class PromptRender(Render):
    """Solves a voice's prompt into the cache. Nobody waits for it."""


Item = TypeVar("Item")


class AcousticScheduler(Worker[Render]):
    def __init__(
        self, dims: ModelDims, runners: Mapping[str, Runner], batch_invariant: bool, cache_gb: float | None
    ) -> None:
        super().__init__("acoustic", runners["flow"].device)
        self._batch_invariant = batch_invariant
        self._rungs = {name: runners[name].rung.name for name in ("flow", "vocoder")}
        self._deadlines = Deadlines()
        graphs = CudaGraphs(all(runner.capturable for name, runner in runners.items() if name != "talker"))
        plain = runners["flow"]
        # A hit and a miss run at different shapes, and so may round differently.
        cached = None if batch_invariant else runners.get("flow_cached")
        self.solver: Solver
        if isinstance(plain, PackedRunner) and isinstance(cached or plain, PackedRunner):
            self.solver = PackedSolver(dims, plain.packed, plain.spec.longest("frames"), graphs)
        else:
            self.solver = PaddedSolver(dims, plain, cached, graphs)
        dtype = torch.float32 if cached is None else tensor_dtype(cached.spec.inputs[-1], cached.rung)
        budget = 0 if cached is None else budget_bytes(cache_gb, self.device)
        self.cache = PrefixCache(cache_block_shape(dims), dtype, self.device, budget)
        self._flow = FlowStage(dims, runners["encoder"], self.solver, self.cache, graphs)
        self.vocoder = Vocoder(dims, runners["pitch"], runners["source"], runners["vocoder"], graphs)

    def warm_up(self) -> None:
        self._flow.warm_up()
        release_cached_memory()
        self.vocoder.warm_up(WARM_FRAMES, BATCH_FRAMES * 3 // 2)  # a batch within the limit may be padded beyond it
        release_cached_memory()

    def close(self) -> None:
        super().close()
        self.cache.clear()

    def advance(self) -> None:
        self.jobs = [job for job in self.jobs if not job.result.done()]
        start = time.monotonic()
        ordered, most_frames = self._deadlines.order(self.jobs, self._frames, start)
        if self._batch_invariant:
            del ordered[1:]
        if not ordered:
            self.pause(RETRY_S if self.jobs else 0)
        elif ordered[0].task is None:
            batch = [job for job in ordered if job.task is None]
            for job in batch:
                job.mel = torch.as_tensor(job.given).to(self.device, torch.float32, non_blocking=True)
            self._finish(batch)
        else:
            jobs = {job.task: job for job in ordered if job.task is not None}
            spans = [(jobs[span.task], span) for span in self._flow.select(list(jobs), most_frames)]
            for job, span in spans:
                self._deadlines.started(job, span.frames, start)
            self._isolated(self._solve, spans, lambda item: item[0])
            self._finish([job for job, _ in spans if job.mel is not None])
            self._deadlines.measured(sum(span.frames for _, span in spans), time.monotonic() - start)
        self.jobs = [job for job in self.jobs if not job.result.done()]

    def _frames(self, job: Render) -> int:
        return 0 if job.task is None else self._flow.uncached_frames(job.task)

    def _isolated(
        self, work: Callable[[Sequence[Item]], None], batch: Sequence[Item], job_of: Callable[[Item], Render]
    ) -> None:
        """If a batch fails, its jobs are tried alone, so that only the one at fault ends."""
        try:
            work(batch)
        except Exception as error:
            if len(batch) == 1:
                job_of(batch[0]).fail(request_error(error))
                return
            for item in batch:
                self._isolated(work, [item], job_of)

    def _solve(self, batch: Sequence[tuple[Render, Span]]) -> None:
        """A job whose span ends early stays, and finds those frames in the cache next time."""
        for (job, span), mel in zip(batch, self._flow([span for _, span in batch]), strict=True):
            if mel is None:
                job.fail(self._not_finite("flow"))
            elif isinstance(job, PromptRender) and (span.end == span.task.frames or not span.task.keys):
                job.succeed(joined([]))
            elif span.end == span.task.frames:
                job.mel = self._flow.kept(span, mel)

    def _finish(self, batch: list[Render]) -> None:
        for job in batch:
            assert job.mel is not None
            if job.vocoder is None:
                job.succeed(job.mel.cpu().contiguous().numpy())
            else:
                job.vocoder.push(job.mel, job.last)
        while frames := self._still_to_vocode(batch):
            self._isolated(self._vocode, self._vocoder_batch(frames), lambda job: job)

    def _still_to_vocode(self, batch: list[Render]) -> dict[Render, int]:
        """The length of each job's next window. A job that has none is handed back."""
        frames = {job: self.vocoder.frames(job.vocoder) for job in batch if job.vocoder and not job.result.done()}
        for job in frames:
            if not frames[job]:
                job.succeed(joined(job.audio))
        return {job: length for job, length in frames.items() if length}

    def _vocoder_batch(self, frames: Mapping[Render, int]) -> list[Render]:
        """The first job, and those after it that go well with it."""
        first, *others = frames
        batch = [first]
        for job in others:
            lengths = [frames[member] for member in (*batch, job)]
            if self.vocoder.fit(len(lengths), max(lengths)) and worth_padding(lengths):
                batch.append(job)
        return batch

    def _vocode(self, batch: Sequence[Render]) -> None:
        for job, audio in zip(batch, self.vocoder([job.vocoder for job in batch if job.vocoder]), strict=True):
            if audio is not None:
                job.audio.append(audio)
            else:
                job.fail(self._not_finite("vocoder"))

    def _not_finite(self, graph: str) -> SynthesisError:
        return SynthesisError(
            f"The {graph} ({self._rungs[graph]}) gave NaN or infinity. Check the request's voice and mel, "
            "or export the bundle with --fp32."
        )
