"""What the talker is asked to do, and how its tokens get back to the thread that asked."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from cosyexport.errors import CosyExportError
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.talker.sampling import Stops

MOST_STEPS = 4  # of one launch. Those past a generation's end are thrown away


@dataclass
class Sequence:
    """One piece of text and its speech. It takes several generations where the text arrives bit by bit."""

    seed: tuple[int, ...]
    temperature: float
    capacity: int  # the most positions that it will ever take
    prefix: tuple[int, ...] = ()  # the joint ids that open it, and every other sequence in its voice
    playback: Playback = field(default_factory=lambda: Playback(live=True))  # its request's
    cache: Tensor | None = None  # (2 * layers, kv_heads, length, head_dim), between two generations
    uncached: list[int] = field(init=False)  # joint ids that follow those in the cache
    spoken: list[int] = field(default_factory=list)
    generations: int = 0

    def __post_init__(self) -> None:
        self.uncached = list(self.prefix)

    @property
    def length(self) -> int:
        return (0 if self.cache is None else self.cache.shape[2]) + len(self.uncached)

    def recent(self, count: int) -> list[int]:
        """The last `count` tokens, with -1 for those not yet spoken."""
        return ([-1] * count + self.spoken)[len(self.spoken) :]


class Generation:
    """Append `ids` to a sequence, then speak until a stop id or `max_tokens`.

    With `forced` tokens, those are fed back whatever was chosen, and `logits` collects each step's.
    """

    def __init__(
        self,
        sequence: Sequence,
        ids: Iterable[int],
        min_tokens: int,
        max_tokens: int,
        stops: Stops = Stops.ALL,
        forced: Iterable[int] | None = None,
    ) -> None:
        self.sequence = sequence
        self.ids = list(ids)
        self.max_tokens = max_tokens
        self.stops = stops
        self.forced = None if forced is None else list(forced)
        self.settings = _sampler_settings(sequence, min_tokens, max_tokens, stops)
        sequence.generations += 1
        self.start = sequence.length + len(self.ids) - 1  # the position whose logits give the first token
        self.launched = 0  # steps; the tokens lag a little behind
        self.tokens: list[int] = []
        self.logits: list[Tensor] = []
        self.stopped = False
        self.over = False
        self._error: Exception | None = None
        self._read = 0
        self._awaited = 0
        self._awaited_since = math.inf
        self._changed = threading.Condition()

    @property
    def has_been_read(self) -> bool:
        """Whether the reader has asked for any tokens."""
        return self._awaited > 0

    @property
    def is_awaited(self) -> bool:
        return len(self.tokens) < self._awaited

    @property
    def awaited_since(self) -> float:
        """When the reader began to wait; infinity if it is not waiting."""
        return self._awaited_since if self.is_awaited else math.inf

    def add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if 0 <= len(self.tokens) - self._awaited < len(tokens):  # waking the reader every time would slow the talker
            with self._changed:
                self._changed.notify()

    def finish(self) -> None:
        with self._changed:
            self.over = True
            self._changed.notify()

    def fail(self, error: Exception) -> None:
        if not self.over:
            self._error = error
            self.finish()

    def read(self, count: int) -> list[int]:
        """Wait for the next `count` tokens; fewer mean that the generation is over."""
        with self._changed:
            self._awaited_since = time.monotonic()
            self._awaited = self._read + count
            self._changed.wait_for(lambda: self.over or len(self.tokens) >= self._awaited)
            if self._error is not None:
                raise self._error
            tokens = self.tokens[self._read : self._awaited]
        self._read += len(tokens)
        return tokens


def check_room(room: int, min_tokens: int | None, remedy: str) -> None:
    """Refuse a prompt that leaves too few positions free. `remedy` says how to get a longer context."""
    if room < max(1, min_tokens or 0):
        raise CosyExportError(
            f"The prompt leaves the talker room for {max(room, 0)} tokens. Shorten the text or the voice's "
            f"recording, lower min_tokens, or {remedy}."
        )


def _sampler_settings(sequence: Sequence, min_tokens: int, max_tokens: int, stops: Stops) -> np.ndarray:
    """(max_tokens + MOST_STEPS, 4): what the sampler takes at each step, and at those that run past the end."""
    settings = np.empty((max_tokens + MOST_STEPS, 4), np.float32)
    settings[:, 0] = stops
    settings[: max(min_tokens, 0), 0] = Stops.NONE
    settings[:, 1] = sequence.temperature
    # Each generation has its own draws, so that steps run ahead and thrown away use up nothing.
    random = np.random.default_rng([*sequence.seed, sequence.generations])
    settings[:, 2:] = random.random((len(settings), 2), np.float32)
    return settings
