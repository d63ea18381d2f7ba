"""On the engines, the flow waits for fuller batches while most streams are with the talker.

The talker's engine all but stops while the flow's runs, so a flow that took each window as it came would starve it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cosyexport.runtime.playback import Playback

TALKING_SHARE = 0.7  # a batch is full once it has a job for this share of the requests that the talker speaks for
FEWEST_TALKING = 3
LONGEST_WAIT_S = 0.08
MARGIN_S = 0.5  # of audio, which every listener must have in hand


class Gathering:
    def __init__(self, talking: Callable[[], int]) -> None:
        """`talking` counts those requests, if any of them is about to bring a job."""
        self._talking = talking
        self._until: float | None = None
        self._have_waited: set[Playback] = set()

    def waits(self, playbacks: Sequence[Playback], now: float) -> bool:
        """Whether the flow should wait for more jobs than those of these listeners."""
        until = self._until or now + LONGEST_WAIT_S
        talking = self._talking()
        is_thin = talking >= FEWEST_TALKING and 0 < len(playbacks) < TALKING_SHARE * talking
        waits = is_thin and now < until and not any(self._is_urgent(playback, now) for playback in playbacks)
        if self._until and not waits:
            self._have_waited = set(playbacks)
        self._until = until if waits else None
        return waits

    def _is_urgent(self, playback: Playback, now: float) -> bool:
        if playback.has_begun:
            return playback.due < now + MARGIN_S
        return playback.live and playback in self._have_waited  # a first chunk waits only once
