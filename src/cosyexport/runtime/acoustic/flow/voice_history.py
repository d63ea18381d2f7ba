"""Which voices come again and again, and which came once. The flow's cache keeps the first kind ahead of the second."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

RECENT_S = 300.0
HALF_LIFE_S = 60.0  # of a request's weight. By recency alone, one socket's two sentences would outrank a busy voice
MOST_KNOWN = 256
MOST_NEW = 4096

PromptKeys = tuple[bytes, ...]  # a voice, by the keys of its prompt's blocks


class _Use(NamedTuple):
    latest_at: float
    weight: float  # log2 of the sum of its requests' weights. Later ones count for more, so no earlier one is updated


class VoiceHistory:
    """A voice is new at its first request, and known from its second. New ones never displace known ones."""

    def __init__(self) -> None:
        # The voice with the latest request comes last.
        self._new: OrderedDict[PromptKeys, _Use] = OrderedDict()
        self._known: OrderedDict[PromptKeys, _Use] = OrderedDict()

    def add_request(self, voice: PromptKeys, now: float) -> None:
        if not voice:
            return
        weight = now / HALF_LIFE_S
        earlier = self._new.pop(voice, None) or self._known.get(voice)
        if earlier is None:
            _remember(self._new, voice, _Use(now, weight), MOST_NEW)
        else:
            total = float(np.logaddexp2(earlier.weight, weight))
            _remember(self._known, voice, _Use(now, total), MOST_KNOWN)

    def known(self, now: float) -> tuple[list[bytes], list[bytes]]:
        """The keys of the known voices that were used lately, and those of the others. Each has the busiest first."""
        recent: list[bytes] = []
        earlier: list[bytes] = []
        latest_first = reversed(self._known.items())
        for voice, use in sorted(latest_first, key=lambda item: -item[1].weight):
            group = earlier if now - use.latest_at > RECENT_S else recent
            group.extend(voice)
        return recent, earlier

    def new(self, count: int) -> list[bytes]:
        """The first `count` keys of the new voices, the latest first."""
        keys = itertools.chain.from_iterable(reversed(self._new))
        return list(itertools.islice(keys, count))


def _remember(voices: OrderedDict[PromptKeys, _Use], voice: PromptKeys, use: _Use, most: int) -> None:
    voices[voice] = use
    voices.move_to_end(voice)
    if len(voices) > most:
        voices.popitem(last=False)
