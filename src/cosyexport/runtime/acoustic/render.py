"""A window's job, which passes from the flow's thread to the vocoder's."""

from __future__ import annotations

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from cosyexport.engines.runner import Runner
from cosyexport.errors import SynthesisError
from cosyexport.runtime.acoustic.flow.task import FlowTask
from cosyexport.runtime.acoustic.vocoder import VocoderStream
from cosyexport.runtime.playback import Playback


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


def not_finite(runner: Runner) -> SynthesisError:
    return SynthesisError(
        f"The {runner.spec.name} ({runner.rung.name}) gave NaN or infinity. Check the request's voice and mel, "
        "or export the bundle with --fp32."
    )
