"""A window's job, which passes from the flow's thread to the vocoder's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from torch import Tensor

from cosyexport.engines.runner import Runner
from cosyexport.errors import SynthesisError
from cosyexport.runtime.acoustic.flow.task import FlowTask
from cosyexport.runtime.acoustic.vocoder import VocoderStream
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.worker import made_room_for, request_error


@dataclass(eq=False)
class Render:
    """A job that takes a window through the flow, or has a given mel, and may go on to the vocoder."""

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
    """A job that solves a voice's prompt into the cache. Nobody waits for it."""


Item = TypeVar("Item")


def isolated(
    work: Callable[[Sequence[Item]], None],
    batch: Sequence[Item],
    job_of: Callable[[Item], Render],
    free_memory: Callable[[], bool] = lambda: False,
) -> None:
    """Do `work` on a batch. If that fails, its jobs are tried alone, so that only the one at fault ends.

    A job that lacks memory is tried again for as long as `free_memory` finds some.
    """
    try:
        work(batch)
        return
    except Exception as error:
        if len(batch) == 1 and not made_room_for(error, free_memory):
            job_of(batch[0]).fail(request_error(error))
            return
    for item in batch:  # only now, because the error kept the failed work's tensors
        isolated(work, [item], job_of, free_memory)


def not_finite(runner: Runner) -> SynthesisError:
    return SynthesisError(
        f"The {runner.spec.name} ({runner.rung.name}) gave NaN or infinity. Check the request's voice and mel, "
        "or export the bundle with --fp32."
    )
