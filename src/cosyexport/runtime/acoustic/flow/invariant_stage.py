"""The flow's cache in batch-invariant mode, where a hit and a miss must give the same bits.

Calls of different shapes round differently. So a window is always solved by the same call, after the same blocks, and
a block that is missing is made again by the call that first made it. A key names that call as well as the content.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from torch import Tensor

from cosyexport.runtime.acoustic.flow.stage import FlowStage
from cosyexport.runtime.acoustic.flow.task import FlowStream, FlowTask, Span, prompt_window
from cosyexport.runtime.acoustic.windows import Window
from cosyexport.runtime.request import CancelledError


class InvariantFlowStage(FlowStage):
    """Solves one window at a time. That window may take the room of any other."""

    _evicts_any = True

    def select(self, tasks: Sequence[FlowTask], most_frames: float) -> list[Span]:
        return [self._span(tasks[0])]

    def __call__(self, spans: Sequence[Span]) -> list[Tensor | None]:
        (span,) = spans
        return [self._solve_alone(span.task)]

    def _new_task(self, stream: FlowStream, window: Window, cached: bool) -> FlowTask:
        """A task that follows the stream's last one, or else its voice's prompt."""
        prompt = prompt_window(self._dims, stream.voice)
        previous = stream.previous_task
        if previous is None and window != prompt:
            previous = self._new_task(FlowStream(stream.voice), prompt, cached)
        task = super()._new_task(stream, window, cached)
        past = previous.keys[: previous.worth_storing] if previous else []
        uncached_frames = task.frames - len(past) * self._dims.chunk_frames
        if not task.keys or uncached_frames > self._solver.longest_cached or len(task.keys) > self._cache.capacity:
            task.forgo_cache()
            return task
        call = b"".join([*past[-1:], task.frames.to_bytes(4), len(task.tokens).to_bytes(4)])
        task.keys = past + [hashlib.sha256(call + key).digest() for key in task.keys[len(past) :]]
        task.reusable = len(past)
        task.previous = previous
        return task

    def _span(self, task: FlowTask) -> Span:
        past = self._cache.match(task.keys[: task.reusable])
        return Span(task, task.reusable * self._dims.chunk_frames, task.frames, past)

    def _solve_alone(self, task: FlowTask) -> Tensor | None:
        """The task's mel, or None if that or the mel of its past is not finite."""
        span = self._span(task)
        if task.previous is not None and len(span.past) < task.reusable:
            if self._solve_alone(task.previous) is None:
                return None
            span = self._span(task)
        if task.stream.table.ended:  # so the cache no longer keeps its past
            raise CancelledError
        if len(span.past) < task.reusable:
            raise MemoryError("the flow's cache has no room for a batch-invariant stream")
        return super().__call__([span])[0]

    def _storable(self, task: FlowTask) -> int:
        return task.worth_storing
