"""The flow's thread. It batches windows, the most urgent first, and hands their mel to the vocoder's."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import torch

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.packed import PackedRunner
from cosyexport.engines.runner import Runner, tensor_dtype
from cosyexport.profiles.flow_cache import cache_block_shape
from cosyexport.runtime.acoustic.deadlines import Deadlines
from cosyexport.runtime.acoustic.flow.packed_solver import PackedSolver
from cosyexport.runtime.acoustic.flow.padded_solver import PaddedSolver
from cosyexport.runtime.acoustic.flow.prefix_cache import PrefixCache, budget_bytes
from cosyexport.runtime.acoustic.flow.solver import Solver
from cosyexport.runtime.acoustic.flow.stage import FlowStage
from cosyexport.runtime.acoustic.flow.task import Span
from cosyexport.runtime.acoustic.render import PromptRender, Render, isolated, not_finite
from cosyexport.runtime.acoustic.vocoder_scheduler import VocoderScheduler
from cosyexport.runtime.cuda_graphs import CudaGraphs, joined, release_cached_memory
from cosyexport.runtime.worker import Worker

RETRY_S = 0.005  # while every job must wait for the listeners' sake
FULL_BATCH_JOBS = 12
GATHER_S = 0.02  # the longest wait for a fuller batch


class FlowScheduler(Worker[Render]):
    def __init__(
        self,
        dims: ModelDims,
        runners: Mapping[str, Runner],
        vocoding: VocoderScheduler,
        batch_invariant: bool,
        cache_gb: float | None,
    ) -> None:
        super().__init__("flow", runners["flow"].device)
        self._batch_invariant = batch_invariant
        self._vocoding = vocoding
        self._vocoder_s = 0.0  # how much of its time has been counted
        self._deadlines = Deadlines()
        self._has_gathered = False
        self._estimator = plain = runners["flow"]
        graphs = CudaGraphs(all(runner.capturable for runner in runners.values() if runner.spec.stage == "flow"))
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

    def warm_up(self) -> None:
        self._flow.warm_up()
        release_cached_memory()

    def close(self) -> None:
        super().close()
        self.cache.clear()

    def advance(self) -> None:
        self.jobs = [job for job in self.jobs if not job.result.done()]
        if self._gather():
            return  # to take in the jobs that came meanwhile
        start = time.monotonic()
        ordered, most_frames = self._deadlines.order(self.jobs, self._frames, start)
        if self._batch_invariant:
            del ordered[1:]
        if not ordered:
            self.pause(RETRY_S if self.jobs else 0)
            return
        jobs = {job.task: job for job in ordered if job.task is not None}
        spans = [(jobs[span.task], span) for span in self._flow.select(list(jobs), most_frames)]
        for job, span in spans:
            self._deadlines.started(job, span.frames, start)
        isolated(self._solve, spans, lambda item: item[0])
        solved = [job for job, _ in spans if job.mel is not None]
        self._vocoding.submit(*solved)
        self.jobs = [job for job in self.jobs if job not in solved and not job.result.done()]
        self._measure(sum(span.frames for _, span in spans), time.monotonic() - start)

    def _gather(self) -> bool:
        """Wait once before a thin batch, if the vocoder keeps the machine busy meanwhile.

        Every batch reads all the weights at every step, so twice the jobs take far less than twice the time.
        """
        is_thin = len(self.jobs) < FULL_BATCH_JOBS and not self._batch_invariant
        self._has_gathered = is_thin and not self._has_gathered and not self._vocoding.idle.is_set()
        if self._has_gathered:
            self._vocoding.idle.wait(GATHER_S)
        return self._has_gathered

    def _frames(self, job: Render) -> int:
        return 0 if job.task is None else self._flow.uncached_frames(job.task)

    def _measure(self, frames: int, seconds: float) -> None:
        """The vocoder shares the machine, so its time since the last batch counts too."""
        busy_s = self._vocoding.busy_s
        self._deadlines.measured(frames, seconds + busy_s - self._vocoder_s)
        self._vocoder_s = busy_s

    def _solve(self, batch: Sequence[tuple[Render, Span]]) -> None:
        """A job whose span ends early stays, and finds those frames in the cache next time."""
        for (job, span), mel in zip(batch, self._flow([span for _, span in batch]), strict=True):
            if mel is None:
                job.fail(not_finite(self._estimator))
            elif isinstance(job, PromptRender) and (span.end == span.task.frames or not span.task.keys):
                job.succeed(joined([]))
            elif span.end == span.task.frames and job.makes_audio:
                job.mel = self._flow.kept(span, mel)  # it is complete: the flow has waited to see that it is finite
            elif span.end == span.task.frames:
                job.succeed(self._flow.kept(span, mel).cpu().contiguous().numpy())
