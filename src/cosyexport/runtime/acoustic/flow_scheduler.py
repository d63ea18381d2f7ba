"""The flow's thread. It batches windows, the most urgent first, and hands their mel to the vocoder's."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.packed import PackedRunner
from cosyexport.engines.runner import Runner, tensor_dtype
from cosyexport.profiles.flow_cache import cache_block_shape, packed_block_shape
from cosyexport.runtime.acoustic.deadlines import Deadlines
from cosyexport.runtime.acoustic.flow.block_manager import Block, BlockManager, budget_bytes
from cosyexport.runtime.acoustic.flow.encoder import Encoder
from cosyexport.runtime.acoustic.flow.invariant_stage import InvariantFlowStage
from cosyexport.runtime.acoustic.flow.packed_solver import PackedSolver
from cosyexport.runtime.acoustic.flow.padded_solver import PaddedSolver
from cosyexport.runtime.acoustic.flow.solver import Solver
from cosyexport.runtime.acoustic.flow.stage import FlowStage
from cosyexport.runtime.acoustic.flow.task import Span
from cosyexport.runtime.acoustic.gathering import Gathering
from cosyexport.runtime.acoustic.render import PromptRender, Render, not_finite
from cosyexport.runtime.acoustic.turns import Turns
from cosyexport.runtime.acoustic.vocoder_scheduler import VocoderScheduler
from cosyexport.runtime.cuda_graphs import CudaGraphs, joined, release_cached_memory
from cosyexport.runtime.worker import Worker

RETRY_S = 0.005  # while every job must wait for the listeners' sake
FULL_BATCH_JOBS = 12
GATHER_S = 0.02  # the longest wait for a fuller batch
ROOM_MARGIN_S = 1.0  # of audio, which a stream still has in hand when it stops waiting for room in the cache
ROOM_PATIENCE_S = 0.25  # streams that have room and leave the flow idle for longer are not waited for


class FlowScheduler(Worker[Render]):
    def __init__(
        self,
        dims: ModelDims,
        runners: Mapping[str, Runner],
        vocoding: VocoderScheduler,
        batch_invariant: bool,
        cache_gb: float | None,
        talking: Callable[[], int],
    ) -> None:
        super().__init__("flow", runners["flow"].device, self.free_memory)
        self._batch_invariant = batch_invariant
        self._vocoding = vocoding
        self._vocoder_s = 0.0  # how much of its time has been counted
        self._deadlines = Deadlines()
        self._has_gathered = False
        self._served_with_room_at = -math.inf
        self._put_off: set[Render] = set()  # jobs that wait for a turn, or for room in the cache
        self._estimator = plain = runners["flow"]
        cached = runners.get("flow_cached")
        graphs = CudaGraphs(all(runner.capturable for runner in runners.values() if runner.spec.stage == "flow"))
        self.solver: Solver
        if isinstance(plain, PackedRunner) and isinstance(cached or plain, PackedRunner):
            self.solver = PackedSolver(dims, plain.packed, plain.spec.longest("frames"), graphs)
            shape = packed_block_shape(dims)
        else:
            self.solver = PaddedSolver(dims, plain, cached, graphs)
            shape = cache_block_shape(dims)
        on_engines = isinstance(self.solver, PaddedSolver) and plain.capturable
        self._gathering = Gathering(talking) if on_engines else None
        dtype = torch.float32
        budget = 0
        if cached is not None:
            dtype = tensor_dtype(cached.spec.inputs[-1], cached.rung)
            budget = budget_bytes(cache_gb, self.device)
        encoder = Encoder(dims, runners["encoder"], runners.get("encoder_cached") if budget else None, graphs)
        block = Block(torch.empty(shape, dtype=dtype, device="meta"), encoder.blank)
        self.cache = BlockManager(block, self.device, budget)
        self._turns = Turns(self.cache)
        stage_type = InvariantFlowStage if batch_invariant else FlowStage
        self.stage = stage_type(dims, encoder, self.solver, self.cache)

    @property
    def backlog(self) -> int:
        """How many jobs are at hand and not put off."""
        return len(set(self.jobs) - self._put_off)

    def warm_up(self) -> None:
        self.stage.warm_up()
        release_cached_memory()

    def free_memory(self) -> None:
        """Shrink the cache. Any thread may ask."""
        self.cache.shrink()
        release_cached_memory()  # TensorRT and ONNX Runtime cannot use what PyTorch keeps

    def close(self) -> None:
        super().close()
        self.cache.clear()

    def advance(self) -> None:
        self.jobs = [job for job in self.jobs if not job.result.done()]
        if self._gather():
            return  # to take in the jobs that came meanwhile
        start = time.monotonic()
        without_turn = self._turns.waiting(self.jobs, start)
        self.cache.set_waiting({job.task.stream.table for job in without_turn if job.task})
        without_room = {job for job in self.jobs if job.task and not self.stage.has_room(job.task)}
        self._put_off = without_turn | self._able_to_wait(without_room, start)
        ready = [job for job in self.jobs if job not in self._put_off]
        ordered, most_frames = self._deadlines.order(ready, self._frames, start)
        if not ordered:
            self.pause(RETRY_S if self.jobs else 0)
            return
        jobs = {job.task: job for job in ordered if job.task is not None}
        batch = {jobs[span.task]: span for span in self.stage.select(list(jobs), most_frames)}
        for job, span in batch.items():
            self._deadlines.started(job, span.frames, start)
        self.isolated(lambda some: self._solve([(job, batch[job]) for job in some]), list(batch))
        solved = [job for job in batch if job.mel is not None]
        self._vocoding.submit(*solved)
        self.jobs = [job for job in self.jobs if job not in solved and not job.result.done()]
        end = time.monotonic()
        self._turns.seen(batch, end)
        if not without_room.issuperset(batch):
            self._served_with_room_at = end
        self._measure(sum(span.frames for span in batch.values()), end - start)

    def _able_to_wait(self, without_room: set[Render], now: float) -> set[Render]:
        """The jobs that can wait for older streams to end and free their blocks, without a listener noticing.

        Waiting pays, because a window that is not stored has to be solved again with each later one.
        """
        if not without_room or now > self._served_with_room_at + ROOM_PATIENCE_S:
            return set()
        backlog_s = self._deadlines.seconds_for(sum(map(self._frames, self.jobs)))
        return {job for job in without_room if job.playback.dry_at > now + backlog_s + ROOM_MARGIN_S}

    def _gather(self) -> bool:
        """Wait before a thin batch, if another stage keeps the machine busy meanwhile. Returns whether it did.

        Every batch reads all the weights at every step, so twice the jobs take far less than twice the time.
        """
        if self._batch_invariant:
            return False
        if self._gathering is None:
            return self._wait_for_vocoder()
        ready = [job.playback for job in self.jobs if job not in self._put_off]
        if not self._gathering.waits(ready, time.monotonic()):
            return False
        self.pause(RETRY_S)
        return True

    def _wait_for_vocoder(self) -> bool:
        """Wait once for each thin batch. That gives 16 streams 6% more audio, and 25% more if they are long."""
        is_thin = self.backlog < FULL_BATCH_JOBS
        self._has_gathered = is_thin and not self._has_gathered and not self._vocoding.idle.is_set()
        if self._has_gathered:
            self._vocoding.idle.wait(GATHER_S)
        return self._has_gathered

    def _frames(self, job: Render) -> int:
        return 0 if job.task is None else self.stage.uncached_frames(job.task)

    def _measure(self, frames: int, seconds: float) -> None:
        """Note a batch's speed. The vocoder shares the machine, so its time since the last batch counts too."""
        busy_s = self._vocoding.busy_s
        self._deadlines.measured(frames, seconds + busy_s - self._vocoder_s)
        self._vocoder_s = busy_s

    def _solve(self, batch: Sequence[tuple[Render, Span]]) -> None:
        """Run a batch. A job whose span ends early stays, and finds those frames in the cache next time."""
        for (job, span), mel in zip(batch, self.stage([span for _, span in batch]), strict=True):
            is_complete = span.end == span.task.frames
            if mel is None:
                job.fail(not_finite(self._estimator))
            elif isinstance(job, PromptRender):
                if is_complete or not span.task.keys:
                    job.succeed(joined([]))
            elif is_complete and job.makes_audio:
                job.mel = self.stage.kept(span, mel)  # it is written: the flow has waited to see that it is finite
            elif is_complete:
                job.succeed(self.stage.kept(span, mel).cpu().contiguous().numpy())
