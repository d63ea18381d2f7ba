"""The vocoder's thread. It has a stream of its own, so that the GPU has work while the flow's thread prepares more."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import Runner
from cosyexport.runtime.acoustic.batching import BATCH_FRAMES, FREE_FRAMES, WARM_FRAMES
from cosyexport.runtime.acoustic.render import Render, not_finite
from cosyexport.runtime.acoustic.vocoder import Vocoder
from cosyexport.runtime.cuda_graphs import CudaGraphs, joined, release_cached_memory
from cosyexport.runtime.worker import Worker, request_error

SKIPPED_PADDING_COST = 0.1  # in frames. The pitch and the source compute even the padding that the decoder skips


class VocoderScheduler(Worker[Render]):
    def __init__(
        self, dims: ModelDims, runners: Mapping[str, Runner], batch_invariant: bool, free_memory: Callable[[], None]
    ) -> None:
        self._decoder = runners["vocoder"]
        super().__init__("vocoder", self._decoder.device, free_memory)
        self._batch_invariant = batch_invariant
        self._free_frames: float = FREE_FRAMES
        if getattr(self._decoder, "skips_padding", False):
            self._free_frames /= SKIPPED_PADDING_COST
        stages = runners["pitch"], runners["source"], self._decoder
        self.vocoder = Vocoder(dims, *stages, CudaGraphs(all(runner.capturable for runner in stages)))
        self.busy_s = 0.0  # all the time that it has worked
        self.idle = threading.Event()  # set when it has finished the jobs at hand, even if more have just arrived
        self.idle.set()

    def submit(self, *jobs: Render) -> None:
        if jobs:
            self.idle.clear()
        super().submit(*jobs)

    def warm_up(self) -> None:
        self.vocoder.warm_up(WARM_FRAMES, BATCH_FRAMES)
        release_cached_memory()

    def advance(self) -> None:
        start = time.monotonic()
        for job in self.jobs:
            if job.mel is not None or job.given is not None:
                try:
                    self._take_mel(job)
                except Exception as error:  # without its mel it cannot be tried again
                    job.fail(request_error(error))
        frames = self._next_windows()
        if frames:
            self.isolated(self._vocode, self._batch(frames))
            self._next_windows()
        self.busy_s += time.monotonic() - start
        if not self.jobs:
            self.idle.set()

    def _take_mel(self, job: Render) -> None:
        mel = job.mel
        if mel is None:
            mel = torch.as_tensor(job.given).to(self.device, torch.float32)
        job.mel = job.given = None
        if mel.is_cuda:  # or the flow's stream could reuse its memory while this one still reads it
            mel.record_stream(torch.cuda.current_stream(self.device))
        assert job.vocoder is not None
        job.vocoder.push(mel, job.last)

    def _next_windows(self) -> dict[Render, int]:
        """The length of each job's next window, the most urgent first. A job that has none is handed back."""
        frames: dict[Render, int] = {}
        for job in sorted(self.jobs, key=lambda job: job.playback.due):
            if job.result.done() or job.vocoder is None:
                continue
            length = self.vocoder.frames(job.vocoder)
            if length:
                frames[job] = length
            else:
                job.succeed(joined(job.audio))
        self.jobs = list(frames)
        return frames

    def _batch(self, frames: Mapping[Render, int]) -> list[Render]:
        """Choose a batch: the first job, and as many of those nearest to it in size as are worth their padding."""
        first, *others = frames
        if self._batch_invariant or not others:
            return [first]
        alone = {job: self._size(1, length) for job, length in frames.items()}
        # A shorter window may fill an empty row, whereas a longer one lengthens them all.
        others.sort(key=lambda job: (alone[job] > alone[first], abs(alone[job] - alone[first])))
        batch = [first, *others][: self.vocoder.max_rows]
        while len(batch) > 1:
            together = self._size(len(batch), max(frames[job] for job in batch))
            apart = sum(alone[job] for job in batch)
            if together <= min(BATCH_FRAMES, apart + self._free_frames):
                break
            batch.pop()
        return batch

    def _size(self, rows: int, frames: int) -> float:
        """How many frames a call for such windows has, with its padding. It is infinite if no call takes them."""
        shape = self.vocoder.shape(rows, frames)
        return math.inf if shape is None else math.prod(shape)

    def _vocode(self, batch: Sequence[Render]) -> None:
        for job, audio in zip(batch, self.vocoder([job.vocoder for job in batch if job.vocoder]), strict=True):
            if audio is not None:
                job.audio.append(audio)
            else:
                job.fail(not_finite(self._decoder))
