"""Streams in new voices take turns, so that a crowd of them neither fills the card nor overflows the flow's cache.

Such a stream keeps its prompt's blocks until it ends. Without room for them it would solve the prompt again for each
chunk, which nearly doubles its work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cosyexport.runtime.acoustic.flow.block_manager import BlockManager
from cosyexport.runtime.acoustic.render import Render
from cosyexport.runtime.playback import Playback

FEWEST_STREAMS = 4  # that run at once, however small the cache
OWN_BLOCKS = 4  # that a usual stream adds to its prompt's
IDLE_S = 0.25  # a stream that leaves the flow alone for longer waits for its reader or its text, and holds nobody up
TURN_S = 30.0  # of speech, after which a stream goes on without a turn, so that nobody waits for a whole book


@dataclass
class _Turn:
    blocks: int
    began_at: float
    seen_at: float


class Turns:
    def __init__(self, cache: BlockManager) -> None:
        self._cache = cache
        self._running: dict[Playback, _Turn] = {}

    def waiting(self, jobs: Sequence[Render], now: float) -> set[Render]:
        """The jobs whose turn has not come. Turns go in the order of arrival, and one who listens never waits."""
        self.seen(jobs, now)
        for playback, turn in list(self._running.items()):
            if playback.ended or now > turn.seen_at + IDLE_S or playback.dry_at > turn.began_at + TURN_S:
                del self._running[playback]
        new = {job: blocks for job in jobs if (blocks := self._blocks_to_begin(job))}
        if not new:
            return set()
        taken = sum(turn.blocks for turn in self._running.values())
        free = self._cache.room_for_new_voices(taken + sum(new.values())) - taken
        for job in sorted(new, key=lambda each: each.playback.waiting_since):
            if job.playback in self._running:
                continue  # with its prompt's job
            free -= new[job]
            if free < 0 and len(self._running) >= FEWEST_STREAMS:
                break
            self._running[job.playback] = _Turn(new[job], began_at=now, seen_at=now)
        return {job for job in new if job.playback not in self._running}

    def seen(self, jobs: Iterable[Render], now: float) -> None:
        """Note that these jobs' streams are still at work, and how far they have grown."""
        for job in jobs:
            turn = self._running.get(job.playback)
            if turn is not None and job.task is not None:
                turn.blocks = max(turn.blocks, job.task.worth_storing)
                turn.seen_at = now

    def _blocks_to_begin(self, job: Render) -> int:
        """How many blocks a stream will take that has yet to begin, in a voice that is not cached. Otherwise 0."""
        if job.task is None or job.playback.has_begun or job.playback in self._running:
            return 0
        prompt = job.task.keys[: job.task.voice_blocks]
        if len(self._cache.match(prompt)) == len(prompt):
            return 0
        return len(prompt) + OWN_BLOCKS
