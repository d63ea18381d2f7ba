"""When a request's next audio is needed."""

from __future__ import annotations

import math
import time

OFFLINE_PATIENCE_S = 2.0  # how long work that nobody is listening to yields to streams
SAFETY = 1.5  # on an estimate of the wait for a chunk


class Playback:
    """A listener who began at the first chunk, and plays in real time. Times are on the monotonic clock."""

    def __init__(self, live: bool = False) -> None:
        self.live = live  # whether anybody listens
        self._asked_at = time.monotonic()
        self.waiting_since = self._asked_at
        self.dry_at = -math.inf
        self.last_seconds = 0.0  # of the latest chunk
        self.ended = False

    @property
    def has_begun(self) -> bool:
        return self.dry_at > -math.inf

    @property
    def due(self) -> float:
        """First chunks are due at once, and later ones when the listener would run dry."""
        return self.dry_at if self.live else self.waiting_since + OFFLINE_PATIENCE_S

    @property
    def place_in_line(self) -> float:
        """The order of work that has not begun. What nobody listens to gives way to streams, but only for a while."""
        return self.waiting_since if self.live else self.due

    def has_time(self, times: float) -> bool:
        """Whether the audio in hand lasts while `times` as much speech is made again, at the pace so far."""
        now = time.monotonic()
        return now + SAFETY * times * (now - self._asked_at) < self.dry_at

    def played(self, seconds: float) -> None:
        self.waiting_since = time.monotonic()
        self.dry_at = max(self.dry_at, self.waiting_since) + seconds
        self.last_seconds = seconds
