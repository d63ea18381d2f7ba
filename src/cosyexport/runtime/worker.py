"""A thread that owns some runners, and batches the jobs that other threads hand it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch

from cosyexport.engines.runner import MEMORY_REMEDY
from cosyexport.errors import CosyExportError, MachineError, SynthesisError

MEMORY_RETRIES = 4  # of one job


class Failable(Protocol):
    def fail(self, error: Exception) -> None: ...


Job = TypeVar("Job", bound=Failable)


def closed_error() -> CosyExportError:
    return CosyExportError("This Synthesizer is closed. Load the bundle again.")


def request_error(error: Exception) -> CosyExportError:
    """What the caller gets to see when its work failed on a worker."""
    if isinstance(error, CosyExportError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        failure: SynthesisError = MachineError(f"Memory ran out ({error}). {MEMORY_REMEDY}")
    else:
        failure = SynthesisError(f"The request failed: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


class Worker(Generic[Job]):
    """A thread with its own CUDA stream. Subclasses do a little of the work of `self.jobs` in each `advance`.

    `free_memory` is called before the round that follows a lack of memory.
    """

    def __init__(
        self, name: str, device: torch.device, free_memory: Callable[[], None] = lambda: None, urgent: bool = False
    ) -> None:
        self.device = device
        self.jobs: list[Job] = []
        self._arrivals: list[Job] = []
        self._calls: list[tuple[Callable[[], None], Future[None]]] = []
        self._free_memory = free_memory
        self._lacks_memory = False
        self._retries: WeakKeyDictionary[Job, int] = WeakKeyDictionary()
        self._closed = False
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._stream = torch.cuda.Stream(device, priority=-int(urgent)) if device.type == "cuda" else None
        self._thread = threading.Thread(target=self._serve, name=f"cosyexport-{name}", daemon=True)

    def start(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self.device).synchronize()  # tables were uploaded there
        self._thread.start()

    def submit(self, *jobs: Job) -> None:
        if os.getpid() != self._process:
            raise CosyExportError("A Synthesizer's threads do not survive a fork. Load the bundle in this process.")
        with self._changed:
            if self._closed:
                raise closed_error()
            self._arrivals += jobs
            self._changed.notify()

    def call(self, work: Callable[[], None]) -> Future[None]:
        """Do `work` on this thread and its stream, between two rounds of jobs."""
        done: Future[None] = Future()
        with self._changed:
            self.submit()
            self._calls.append((work, done))
        return done

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def pause(self, seconds: float) -> None:
        """On this thread: wait that long, or until there is something new to do."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._arrivals or self._calls, seconds)

    def advance(self) -> None:
        raise NotImplementedError

    def retry_or_fail(self, job: Job, error: Exception) -> None:
        """Fail a job whose work raised. One that lacked memory stays at hand for the next round, a few times."""
        failure = self._noted(error)
        retries = self._retries.get(job, 0)
        if isinstance(failure, MachineError) and retries < MEMORY_RETRIES:
            self._retries[job] = retries + 1
        else:
            job.fail(failure)

    def isolated(self, work: Callable[[Sequence[Job]], None], batch: Sequence[Job]) -> None:
        """Do `work` on a batch. If that fails, its jobs are tried alone, so that only the one at fault ends."""
        try:
            work(batch)
        except Exception as error:
            if len(batch) == 1:
                self.retry_or_fail(batch[0], error)
                return
            for job in batch:
                self.isolated(work, [job])

    def abandon(self, error: Exception) -> None:
        """Fail every job at hand, and start afresh."""
        jobs = self.jobs
        self.jobs = []
        for job in jobs:
            job.fail(error)

    def _serve(self) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            while self._wait_for_jobs():
                self._run_calls()
                self._run_round()
            self.abandon(closed_error())
        finally:  # nobody may be left waiting, even for a thread that has died
            self.close()
            for job in (*self.jobs, *self._arrivals):
                job.fail(closed_error())
            for _, done in self._calls:
                done.set_exception(closed_error())
        if self._stream is not None:
            self._stream.synchronize()

    def _run_round(self) -> None:
        try:
            if self._lacks_memory:  # only now has the failed work let go of its tensors
                self._lacks_memory = False
                self._free_memory()
            self.advance()
        except Exception as error:
            self.abandon(self._noted(error))

    def _noted(self, error: Exception) -> CosyExportError:
        failure = request_error(error)
        self._lacks_memory |= isinstance(failure, MachineError)
        return failure

    def _run_calls(self) -> None:
        while self._calls:
            work, done = self._calls.pop(0)
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(request_error(error))

    def _wait_for_jobs(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.jobs or self._arrivals or self._calls)
            self.jobs += self._arrivals
            self._arrivals = []
            return not self._closed
