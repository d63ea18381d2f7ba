"""Time many requests at once, whatever serves them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

# Given a request's number, makes it, and yields the seconds of audio in each chunk as it arrives.
Requester = Callable[[int], Iterable[float]]


@dataclass(frozen=True)
class Load:
    mode: str  # "streaming" or "offline"
    concurrency: int
    audio_per_s: float  # seconds of audio made in a second, by all requests together
    rtf: float  # the median request's time over its audio's
    first_audio_p50_ms: float
    first_audio_p95_ms: float
    underruns: int  # chunks that came after a listener, starting at the first one, had run dry


@dataclass(frozen=True)
class _Timing:
    start: float
    first: float
    end: float
    audio: float
    underruns: int


def measure_load(request: Requester, mode: str, concurrency: int, rounds: int) -> Load:
    """In each round all requests start together. One more round goes first, and is not counted."""
    barrier = threading.Barrier(concurrency)
    with ThreadPoolExecutor(concurrency) as pool:
        numbers = (range(n * concurrency, (n + 1) * concurrency) for n in range(rounds + 1))
        _, *timed = (list(pool.map(lambda number: _time(request, number, barrier), some)) for some in numbers)
    every = [timing for some in timed for timing in some]
    busy = sum(max(t.end for t in some) - min(t.start for t in some) for some in timed)
    p50, p95 = np.percentile([1e3 * (timing.first - timing.start) for timing in every], [50, 95]).tolist()
    rtf = float(np.median([(timing.end - timing.start) / timing.audio for timing in every]))
    return Load(mode, concurrency, sum(t.audio for t in every) / busy, rtf, p50, p95, sum(t.underruns for t in every))


def _time(request: Requester, number: int, barrier: threading.Barrier) -> _Timing:
    barrier.wait()
    start = time.perf_counter()
    chunks = [(time.perf_counter(), seconds) for seconds in request(number)]
    dry_at, underruns = chunks[0][0], 0
    for arrived, seconds in chunks:
        underruns += arrived > dry_at
        dry_at = max(dry_at, arrived) + seconds
    return _Timing(start, chunks[0][0], time.perf_counter(), sum(seconds for _, seconds in chunks), underruns)
