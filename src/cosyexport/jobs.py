"""Run independent jobs side by side, each in a process of its own, where there are cores for that."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cosyexport.errors import CosyExportError
from cosyexport.progress import log, show_progress

MIN_CORES = 4  # with fewer, starting the processes costs more than it gains
MEMORY_SHARE = 0.85  # of a machine's
PROCESS_GB = 0.7
WORKERS_VARIABLE = "COSYEXPORT_JOBS"
CRASHES = -signal.SIGABRT, -signal.SIGSEGV  # exit statuses; a lack of memory usually ends in SIGKILL


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    call: Callable[..., Any]  # it and its result must pickle
    gigabytes: float = 0.0  # of memory, roughly
    needs: Sequence[Job] = ()  # earlier jobs, whose results are its arguments

    def given(self, results: Mapping[Job, Any]) -> Callable[[], Any]:
        return partial(self.call, *(results[job] for job in self.needs))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _workers() -> int:
    given = os.environ.get(WORKERS_VARIABLE, "")
    if given and not (given.isdecimal() and int(given)):
        raise CosyExportError(f"{WORKERS_VARIABLE} is {given!r}. Give the number of processes to use, from 1 up.")
    return int(given) if given else usable_cores() * 3 // 4 if usable_cores() >= MIN_CORES else 1


def _memory_budget() -> float:
    """In GB."""
    return MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9


def run_jobs(jobs: Sequence[Job]) -> list[Any]:
    """The results, in order. Put long jobs first."""
    workers, results = min(_workers(), len(jobs)), dict[Job, Any]()
    if workers <= 1:
        for job in jobs:
            results[job] = job.given(results)()
    else:
        _side_by_side(jobs, workers, results)
    return [results[job] for job in jobs]


def _side_by_side(jobs: Sequence[Job], workers: int, results: dict[Job, Any]) -> None:
    """A job that crashes in native code gets a second try, since the whole export would be lost with it."""
    waiting, running, crashed, budget = list(jobs), list[_Child](), set[Job](), _memory_budget()
    with tempfile.TemporaryDirectory(prefix="cosyexport-") as folder:
        try:
            while waiting or running:
                for job in [job for job in waiting if all(needed in results for needed in job.needs)]:
                    memory = sum(PROCESS_GB + other.gigabytes for other in (job, *(child.job for child in running)))
                    if not running or (len(running) < workers and memory <= budget):
                        running.append(_Child(job, job.given(results), Path(folder, str(jobs.index(job)))))
                        waiting.remove(job)
                time.sleep(0.1)
                for child in [child for child in running if child.process.poll() is not None]:
                    if child.crashed and child.job not in crashed:
                        log.warning("%s crashed (%s). It gets one more try.", child.job.name, child.ending)
                        child.stop()
                        crashed.add(child.job)
                        waiting.insert(0, child.job)
                    else:
                        results[child.job] = child.result()
                    running.remove(child)
        finally:
            for child in running:
                child.stop()


class _Child:
    """Started as a module, not by `multiprocessing`, which would run the user's main script again."""

    def __init__(self, job: Job, call: Callable[[], Any], file: Path) -> None:
        self.job, self._answer = job, file.with_suffix(".result")
        file.write_bytes(pickle.dumps(call))
        command = [sys.executable, "-P", "-X", "faulthandler", "-m", __name__, str(file), str(log.getEffectiveLevel())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.__stderr__, env=environment)

    @property
    def crashed(self) -> bool:
        return self.process.returncode in CRASHES and not self._answer.exists()

    @property
    def ending(self) -> str:
        status = self.process.returncode
        return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"

    def result(self) -> Any:
        self.stop()
        if self.crashed:
            raise CosyExportError(
                f"{self.job.name} crashed again ({self.ending}), with the stack above. "
                "Try another version of the library that it was calling, or another back end."
            )
        if not self._answer.exists():
            raise CosyExportError(
                f"{self.job.name} died ({self.ending}). If memory ran out, "
                f"set {WORKERS_VARIABLE}=1 to run one job at a time."
            )
        value, error = pickle.loads(self._answer.read_bytes())
        if error is not None:
            raise error
        return value

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


def _die_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _work(file: Path, level: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if level <= logging.INFO:
        show_progress(bars=False)
    torch.set_num_threads(max(2, usable_cores() // 3))
    answer: tuple[Any, Exception | None]
    try:
        answer = pickle.loads(file.read_bytes())(), None
    except CosyExportError as error:
        answer = None, error
    except Exception:
        answer = None, RuntimeError(traceback.format_exc())
    except KeyboardInterrupt:
        return  # the parent got it too, and says so
    file.with_suffix(".partial").write_bytes(pickle.dumps(answer))
    file.with_suffix(".partial").replace(file.with_suffix(".result"))


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # tearing down CUDA and TensorRT takes seconds, and gains nothing
