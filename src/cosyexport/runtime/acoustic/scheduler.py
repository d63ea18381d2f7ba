"""The thread that runs the flow and the vocoder. It batches windows of like length, the most urgent first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import Runner
from cosyexport.errors import SynthesisError
from cosyexport.runtime.acoustic.flow import FlowSolver, FlowStream
from cosyexport.runtime.acoustic.vocoder import Vocoder, VocoderStream
from cosyexport.runtime.acoustic.windows import Window
from cosyexport.runtime.cuda_graphs import CudaGraphs, joined, release_cached_memory
from cosyexport.runtime.worker import Worker, request_error

BATCH_FRAMES = 4096  # a larger batch is no faster for each frame, and would hold up first chunks
WARM_FRAMES = 1024  # longer windows are rare, and are recorded when they first come
PADDING = 1.35  # the most that a batch may hold for each frame of its own

Fit = Callable[[int, int], tuple[int, int] | None]


@dataclass(eq=False)
class Render:
    """A window through the flow, or a given mel; then through the vocoder if there is a stream for it."""

    due: float  # on the monotonic clock
    flow: tuple[FlowStream, Window] | None = None
    given: np.ndarray | None = None
    vocoder: VocoderStream | None = None
    last: bool = True
    mel: Tensor | None = None
    audio: list[np.ndarray] = field(default_factory=list)
    result: Future[np.ndarray] = field(default_factory=Future)

    def fail(self, error: Exception) -> None:
        if not self.result.done():  # every request ends so, and raising takes time
            with suppress(InvalidStateError):
                self.result.set_exception(error)

    def succeed(self, values: np.ndarray) -> None:
        with suppress(InvalidStateError):
            self.result.set_result(values)


class Renderer(Worker[Render]):
    def __init__(self, dims: ModelDims, runners: Mapping[str, Runner], batch_invariant: bool) -> None:
        super().__init__("renderer", runners["flow"].device)
        encoder, flow, *hift = (runners[name] for name in ("encoder", "flow", "pitch", "source", "vocoder"))
        replay = CudaGraphs(all(runner.capturable for runner in (encoder, flow, *hift)))
        self._rungs = {"flow": flow.rung.name, "vocoder": hift[-1].rung.name}
        self._flow, self.vocoder = (
            FlowSolver(dims, encoder, flow, replay),
            Vocoder(dims, hift[0], hift[1], hift[2], replay),
        )
        self._batch_invariant = batch_invariant

    def warm_up(self) -> None:
        for stage in (self._flow, self.vocoder):
            stage.warm_up(WARM_FRAMES, BATCH_FRAMES * 3 // 2)  # a batch within the limit may be padded beyond it
            release_cached_memory()

    def advance(self) -> None:
        self.jobs = sorted((job for job in self.jobs if not job.result.done()), key=lambda job: job.due)
        if not self.jobs:
            return
        if self.jobs[0].flow:
            frames = {job: self._flow.frames(*job.flow) for job in self.jobs if job.flow}
            batch = self._batch(frames, self._flow.fit)
            self._isolated(self._solve, batch)
        else:
            batch = [job for job in self.jobs if not job.flow][: 1 if self._batch_invariant else None]
            for job in batch:
                job.mel = torch.as_tensor(job.given).to(self.device, torch.float32, non_blocking=True)
        self._finish([job for job in batch if not job.result.done()])
        self.jobs = [job for job in self.jobs if job not in batch]

    def _batch(self, frames: Mapping[Render, int], fit: Fit) -> list[Render]:
        """The first job, and those after it that go well with it."""
        first, *others = frames
        batch = [first]
        for job in [] if self._batch_invariant else others:
            lengths = [frames[member] for member in (*batch, job)]
            padded = len(lengths) * max(lengths)
            if fit(len(lengths), max(lengths)) and padded <= min(BATCH_FRAMES, PADDING * sum(lengths) + 128):
                batch.append(job)
        return batch

    def _isolated(self, work: Callable[[Sequence[Render]], None], batch: Sequence[Render]) -> None:
        """If a batch fails, its jobs are tried alone, so that only the one at fault ends."""
        try:
            work(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].fail(request_error(error))
                return
            for job in batch:
                self._isolated(work, [job])

    def _solve(self, batch: Sequence[Render]) -> None:
        mels = self._flow([job.flow for job in batch if job.flow])
        finite = torch.stack([mel.isfinite().all() for mel in mels]).tolist()
        for job, mel, is_finite in zip(batch, mels, finite, strict=True):
            if not is_finite:
                job.fail(self._not_finite("flow"))
            job.mel = mel

    def _finish(self, batch: list[Render]) -> None:
        for job in batch:
            assert job.mel is not None
            if job.vocoder is None:
                job.succeed(job.mel.cpu().contiguous().numpy())
            else:
                job.vocoder.push(job.mel, job.last)
        while frames := self._still_to_vocode(batch):
            self._isolated(self._vocode, self._batch(frames, self.vocoder.fit))

    def _still_to_vocode(self, batch: list[Render]) -> dict[Render, int]:
        """The length of each job's next window. A job that has none is handed back."""
        frames = {job: self.vocoder.frames(job.vocoder) for job in batch if job.vocoder and not job.result.done()}
        for job in frames:
            if not frames[job]:
                job.succeed(joined(job.audio))
        return {job: length for job, length in frames.items() if length}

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
