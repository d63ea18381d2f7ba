"""One request: its options, its place in the queue, and the means to cancel it."""

from __future__ import annotations

import numbers
import secrets
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from cosyexport.errors import BusyError, CosyExportError, CutOffWarning
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.worker import Failable, closed_error

MAX_TEMPERATURE = 10.0
SPEEDS = 0.25, 4.0

warnings.filterwarnings("always", category=CutOffWarning, append=True)  # each one is about another request

Job = TypeVar("Job", bound=Failable)


class CancelledError(CosyExportError):
    def __init__(self, message: str = "The request was cancelled.") -> None:
        super().__init__(message)


def whole_number(name: str, value: Any, low: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < low:
        raise CosyExportError(f"{name} is {value!r:.50}. Give a whole number from {low} up.")
    return int(value)


def number_within(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not low <= value <= high:
        raise CosyExportError(f"{name} is {value!r:.50}. Give a number from {low:g} to {high:g}.")
    return float(value)


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float
    min_tokens: int | None  # these two hold for each piece of a long text
    max_tokens: int | None

    @classmethod
    def checked(cls, seed: Any, temperature: Any, min_tokens: Any, max_tokens: Any) -> Sampling:
        """Check a caller's values, and draw a seed if there is none."""
        if min_tokens is not None:
            min_tokens = whole_number("min_tokens", min_tokens, 0)
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens, 1)
            if (min_tokens or 0) > max_tokens:
                raise CosyExportError(f"min_tokens ({min_tokens}) is above max_tokens ({max_tokens}). Lower it.")
        if seed is None:
            seed = secrets.randbits(63)
        seed = whole_number("seed", seed, -(2**63)) % 2**64
        return cls(seed, number_within("temperature", temperature, 0, MAX_TEMPERATURE), min_tokens, max_tokens)


@dataclass(frozen=True)
class Cleanup:
    """A job that only has something to be done when its request ends."""

    work: Callable[[], None]

    def fail(self, error: Exception) -> None:
        self.work()


class Admission:
    """Counts the requests that are running or waiting, and refuses those beyond the limit at once."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._requests: set[Request] = set()
        self._lock = threading.RLock()  # the garbage collector may end a request while this is held

    def __len__(self) -> int:
        return len(self._requests)

    def enter(self) -> Request:
        request = Request(self)
        with self._lock:
            if len(self._requests) >= self.limit:
                raise BusyError(f"{self.limit} requests are already running or waiting. Try again, or raise max_queue.")
            self._requests.add(request)
        return request

    def close(self) -> None:
        """End every request, also one that waits for its caller's text."""
        with self._lock:
            requests = list(self._requests)
        for request in requests:
            request.close(closed_error())

    def leave(self, request: Request) -> None:
        with self._lock:
            self._requests.discard(request)


class Request:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._jobs: dict[type, Failable] = {}
        self.closed = False
        self.playback = Playback()
        self.cut_off: list[int] = []  # the length in tokens of each piece that reached its limit
        self.piece_seconds: list[float] = []  # how long the audio of each finished piece of the text lasts

    def track(self, job: Job) -> Job:
        """Tie a job to the request, in place of the last of its kind, so that closing the request ends it."""
        self._jobs[type(job)] = job
        if self.closed:
            raise CancelledError
        return job

    def close(self, error: CosyExportError | None = None) -> None:
        self.closed = True
        self.playback.ended = True
        for job in list(self._jobs.values()):
            job.fail(error or CancelledError())
        self._admission.leave(self)

    def warn_if_cut_off(self, stacklevel: int) -> None:
        if self.cut_off:
            pieces = f" in {len(self.cut_off)} pieces of the text" if len(self.cut_off) > 1 else ""
            message = (
                f"The talker was cut off at its limit of {self.cut_off[0]} tokens{pieces}: the speech may end early."
            )
            warnings.warn(f"{message} Raise max_tokens, or try another seed.", CutOffWarning, stacklevel + 1)

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
