"""Who gets the talker's next free row, when more generations wait than it has rows."""

from __future__ import annotations

from collections.abc import Iterable

from cosyexport.runtime.playback import Playback
from cosyexport.runtime.talker.batch import Batch
from cosyexport.runtime.talker.sequence import Generation

TOKEN_LEAD_S = 0.5  # tokens are needed this long before their audio
LISTENER_LEAD_S = 2.0  # a listener with less audio in hand goes before all new requests
RETURN_S = 1.0  # the least time for which a row is kept for a stream that waits for more text
KEPT_SHARE = 0.25  # of the rows, which such streams can keep from new requests


class WaitingLine:
    def __init__(self) -> None:
        self._left_at: dict[Playback, float] = {}  # the streams that have given up their rows until more text comes

    def ordered(self, waiting: Iterable[Generation], now: float) -> list[Generation]:
        """First the streams that would stutter, and then the rest in turn, so that none starves."""
        self._forget_silent(now)
        return sorted(waiting, key=lambda generation: _priority(generation, now))

    def has_row_for(self, generation: Generation, batch: Batch, now: float) -> bool:
        kept_free = 0 if is_pressing(generation, now) else batch.spare_rows
        if not generation.sequence.spoken:
            for_returning = min(len(self._left_at), int(KEPT_SHARE * batch.max_rows))
            kept_free = max(kept_free, for_returning)
        return len(batch.generations) < batch.max_rows - kept_free

    def admitted(self, generation: Generation) -> None:
        self._left_at.pop(generation.sequence.playback, None)

    def will_return(self, generation: Generation, now: float) -> None:
        """Keep a row for its stream, which would otherwise wait until a whole text of somebody else's has ended."""
        if generation.sequence.playback.live:
            self._left_at[generation.sequence.playback] = now

    def _forget_silent(self, now: float) -> None:
        for playback, left_at in list(self._left_at.items()):
            if playback.ended or now > max(playback.dry_at, left_at + RETURN_S):
                del self._left_at[playback]


def is_pressing(generation: Generation, now: float) -> bool:
    return generation.sequence.playback.due - TOKEN_LEAD_S <= now


def _priority(generation: Generation, now: float) -> tuple[bool, float]:
    playback = generation.sequence.playback
    if playback.live and (playback.has_begun or generation.sequence.spoken):
        return playback.due > now + LISTENER_LEAD_S, playback.due
    return True, playback.place_in_line
