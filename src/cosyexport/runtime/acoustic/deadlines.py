"""Admission by deadline: new work starts only while everybody who is listening will still be served in time."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from cosyexport.runtime.playback import Playback

SAFETY = 1.3  # on every estimate of time
MARGIN_S = 0.03  # from a finished batch to its listeners
URGENT_S = 0.25  # a listener with less audio left than this goes before new streams
FIRST_CHUNK_S = 0.9  # the audio that a new stream has in hand when its next chunk is due
# A stream's next window is about this much longer than its last.
GROWTH_FRAMES = 100
GROWTH_S = 2.0
SMALLEST_BATCH_FRAMES = 512  # below this, a batch gets hardly any faster
REMEMBERED_BATCHES = 9
URGENT, DUE, LATER = range(3)


class Work(Protocol):
    playback: Playback

    @property
    def makes_audio(self) -> bool: ...


Job = TypeVar("Job", bound=Work)


@dataclass
class _Listener:
    admitted_at: float
    next_frames: int


class Deadlines:
    """Knows the streams that have been admitted, and how fast this machine has lately been."""

    def __init__(self) -> None:
        self._listeners: dict[Playback, _Listener] = {}
        self._paces: deque[float] = deque(maxlen=REMEMBERED_BATCHES)

    def seconds_for(self, frames: float) -> float:
        """A cautious estimate of the time that so many frames take. It is 0 until a batch has been measured."""
        return frames * SAFETY * statistics.median(self._paces or [0.0])

    def order(self, jobs: Sequence[Job], frames: Callable[[Job], int], now: float) -> tuple[list[Job], float]:
        """The jobs that may run now, the most urgent first, and the most frames that their batch may have."""
        self._listeners = {playback: each for playback, each in self._listeners.items() if not playback.ended}
        frame_s = self.seconds_for(1)
        waiting = {job.playback for job in jobs}
        # One that is dry and asks for nothing waits for its own text or reader, and no restraint of ours would help.
        served = [each for each in self._listeners if each in waiting or self._deadline(each) > now]
        served.sort(key=self._deadline)
        playing = [job for job in jobs if job.playback in self._listeners]
        new = [job for job in jobs if job.playback not in self._listeners]
        ordered = playing + self._admissible(new, served, frames, frame_s, now)
        ordered.sort(key=lambda job: self._priority(job.playback, now))
        if not served or not frame_s:
            return ordered, math.inf
        spare_s = self._deadline(served[0]) - now - MARGIN_S
        return ordered, max(SMALLEST_BATCH_FRAMES, spare_s / frame_s)

    def started(self, job: Work, frames: int, now: float) -> None:
        if job.playback.live and job.makes_audio:
            listener = self._listeners.setdefault(job.playback, _Listener(now, 0))
            listener.next_frames = frames + GROWTH_FRAMES

    def measured(self, frames: int, seconds: float) -> None:
        if frames:
            self._paces.append(seconds / frames)

    def _admissible(
        self, jobs: Sequence[Job], served: Sequence[Playback], frames: Callable[[Job], int], frame_s: float, now: float
    ) -> list[Job]:
        """The new jobs that may start, in the order of arrival. None passes one that must wait, so none starves."""
        spare_s = math.inf  # by which every listener's next window could be put off
        spare_for_stream_s = FIRST_CHUNK_S - MARGIN_S
        owed_s = load = 0.0
        for playback in served:
            cost_s = self._listeners[playback].next_frames * frame_s
            owed_s += cost_s
            load += cost_s / (playback.last_seconds + GROWTH_S)
            spare_s = min(spare_s, self._deadline(playback) - now - MARGIN_S - owed_s)
            if self._deadline(playback) <= now + FIRST_CHUNK_S:
                spare_for_stream_s -= cost_s

        admitted: list[Job] = []
        is_idle = not served
        for job in sorted(jobs, key=lambda job: job.playback.place_in_line):
            cost_s = frames(job) * frame_s
            is_stream = job.playback.live and job.makes_audio
            if is_stream:
                next_s = cost_s + GROWTH_FRAMES * frame_s
                load += next_s / GROWTH_S
                spare_for_stream_s -= next_s
                spare_s -= next_s
            spare_s -= cost_s
            spare_for_stream_s -= cost_s
            if not is_idle and (spare_s < 0 or (is_stream and (spare_for_stream_s < 0 or load > 1))):
                break
            admitted.append(job)
            is_idle = is_idle and not is_stream
        return admitted

    def _priority(self, playback: Playback, now: float) -> tuple[int, float]:
        """A key to sort by: first the listeners who are about to run dry, then new work that is due, then the rest."""
        if playback in self._listeners:
            group = URGENT if playback.due < now + URGENT_S else LATER
            return group, self._deadline(playback)
        group = DUE if playback.due <= now else LATER
        return group, playback.place_in_line

    def _deadline(self, playback: Playback) -> float:
        return playback.dry_at if playback.has_begun else self._listeners[playback].admitted_at + FIRST_CHUNK_S
