"""Time many requests at once, whatever serves them."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from cosyexport.errors import BusyError

# Given a request's number, gets it ready, and returns a generator that sends it: that yields the seconds of audio in
# each chunk as it arrives. Only the generator is timed.
Requester = Callable[[int], Iterator[float]]

RAMP_S = 1.0  # the clients of a sustained load start evenly over this time
RETRY_S = 0.05  # before a refused request is sent again
PATIENCE_S = 60.0  # after which a refusal is an error


@dataclass(frozen=True)
class Load:
    mode: str  # "streaming" or "offline"
    concurrency: int
    audio_per_s: float  # seconds of audio made in a second, by all requests together
    rtf: float  # the median request's time over its audio's
    first_audio_p50_ms: float
    first_audio_p95_ms: float
    underruns: int  # chunks that came after a listener, starting at the first one, had run dry
    requests: int  # how many the times are taken from
    refusals: int


@dataclass(frozen=True)
class _Timing:
    start: float
    first: float
    end: float
    audio: float
    underruns: int
    refusals: int

    def audio_between(self, opens: float, closes: float) -> float:
        """The share of its audio that falls to this time, if the work is spread over the request's life."""
        overlap = min(self.end, closes) - max(self.start, opens)
        return self.audio * max(overlap, 0.0) / (self.end - self.start)


def measure_load(request: Requester, mode: str, concurrency: int, rounds: int) -> Load:
    """In each round all requests start together. One more round goes first, and is not counted."""
    barrier = threading.Barrier(concurrency)

    def client(number: int) -> _Timing:
        barrier.wait()
        return _time(request, number, retry=False)

    with ThreadPoolExecutor(concurrency) as pool:
        numbers = (range(n * concurrency, (n + 1) * concurrency) for n in range(rounds + 1))
        _, *timed = (list(pool.map(client, some)) for some in numbers)
    every = [timing for some in timed for timing in some]
    busy = sum(max(t.end for t in some) - min(t.start for t in some) for some in timed)
    return _summary(mode, concurrency, sum(t.audio for t in every) / busy, every, every)


def measure_sustained_load(request: Requester, mode: str, concurrency: int, seconds: float) -> Load:
    """Clients start apart, and each sends its next request when its last has ended.

    The window that counts lasts `seconds`. The load is full from before it opens until every request that began in it
    has ended, so that no counted request has the machine to itself. Underruns and refusals count whenever they come.
    """
    window = _Window(concurrency, seconds)
    numbers = itertools.count()
    every: list[_Timing] = []

    def client(index: int) -> None:
        try:
            window.over.wait(RAMP_S * index / concurrency)
            while not window.over.is_set():
                timing = _time(request, next(numbers), retry=True)
                every.append(timing)
                window.request_ended(index, timing.end)
        finally:
            window.over.set()

    with ThreadPoolExecutor(concurrency) as pool:
        try:
            list(pool.map(client, range(concurrency)))
        finally:
            window.over.set()
    audio = sum(timing.audio_between(window.opens, window.closes) for timing in every)
    begun = [timing for timing in every if window.opens <= timing.start < window.closes]
    # On a slow machine a request may outlast the window, so that none begins in it.
    timed = begun or [timing for timing in every if timing.end > window.opens]
    return _summary(mode, concurrency, audio / seconds, timed, every)


class _Window:
    """Opens once every client has had an answer, and is over once every client has had one after it closed."""

    def __init__(self, clients: int, seconds: float) -> None:
        self.opens = math.inf
        self.closes = math.inf
        self.over = threading.Event()
        self._seconds = seconds
        self._unanswered = set(range(clients))
        self._unfinished = set(range(clients))
        self._lock = threading.Lock()

    def request_ended(self, client: int, at: float) -> None:
        with self._lock:
            self._unanswered.discard(client)
            if not self._unanswered and self.opens == math.inf:
                self.opens = at
                self.closes = at + self._seconds
            if at >= self.closes:
                self._unfinished.discard(client)
            if not self._unfinished:
                self.over.set()


def _time(request: Requester, number: int, retry: bool) -> _Timing:
    """The time that a request spends being refused is part of its wait for audio."""
    answer = request(number)
    start = time.perf_counter()
    refusals = 0
    while True:
        try:
            chunks = [(time.perf_counter(), seconds) for seconds in answer]
            break
        except BusyError:
            refusals += 1
            if not retry or refusals * RETRY_S > PATIENCE_S:
                raise
        time.sleep(RETRY_S)
        answer = request(number)
    first = dry_at = chunks[0][0]
    underruns = 0
    for arrived, seconds in chunks:
        underruns += arrived > dry_at
        dry_at = max(dry_at, arrived) + seconds
    return _Timing(start, first, time.perf_counter(), sum(seconds for _, seconds in chunks), underruns, refusals)


def _summary(mode: str, clients: int, audio_per_s: float, timed: Sequence[_Timing], every: Sequence[_Timing]) -> Load:
    p50, p95 = np.percentile([1e3 * (timing.first - timing.start) for timing in timed], [50, 95]).tolist()
    return Load(
        mode,
        clients,
        audio_per_s,
        rtf=float(np.median([(timing.end - timing.start) / timing.audio for timing in timed])),
        first_audio_p50_ms=p50,
        first_audio_p95_ms=p95,
        underruns=sum(timing.underruns for timing in every),
        requests=len(timed),
        refusals=sum(timing.refusals for timing in every),
    )
