"""What the talker is asked to do, and how its tokens get back to the thread that asked."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from cosyexport.runtime.talker.sampling import Stops


@dataclass
class Memory:
    """One sequence between its turns."""

    seed: Sequence[int]
    temperature: float
    capacity: int  # the most positions that it will ever take
    cache: Tensor | None = None  # (2 * layers, kv_heads, length, head_dim)
    unseen: list[int] = field(default_factory=list)  # joint ids that follow those in the cache
    spoken: list[int] = field(default_factory=list)
    turns: int = 0

    @property
    def length(self) -> int:
        return (0 if self.cache is None else self.cache.shape[2]) + len(self.unseen)


class Turn:
    """Append `ids` to a sequence, then speak until a stop id or `max_tokens`.

    With `forced` tokens, those are fed back whatever was chosen, and `logits` collects each step's.
    """

    def __init__(
        self,
        memory: Memory,
        ids: Sequence[int],
        min_tokens: int,
        max_tokens: int,
        stops: Stops = Stops.ALL,
        forced: Sequence[int] | None = None,
    ) -> None:
        self.memory, self.ids, self.forced = memory, list(ids), forced
        self.min_tokens, self.max_tokens, self.stops = min_tokens, max_tokens, stops
        # Drawn per turn, so that steps run ahead and thrown away use up nothing.
        self._random = np.random.default_rng([*memory.seed, memory.turns])
        memory.turns += 1
        self.tokens: list[int] = []
        self.logits: list[Tensor] = []
        self.launched = 0  # steps; the tokens lag a little behind
        self.start = 0  # positions in the cache before the first step
        self.stopped = self.over = False
        self._error: Exception | None = None
        self._read = self._awaited = 0
        self._changed = threading.Condition()

    def settings(self) -> tuple[float, ...]:
        """The next step's position, then what the sampler needs."""
        stops = self.stops if self.launched >= self.min_tokens else Stops.NONE
        draws = self._random.random(2, np.float32).tolist()
        return self.start + self.launched, stops, self.memory.temperature, *draws

    def add(self, token: int) -> None:
        with self._changed:
            self.tokens.append(token)
            if len(self.tokens) == self._awaited:  # waking the reader for each token would slow the talker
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
        """Wait for the next `count` tokens; fewer mean that the turn is over."""
        with self._changed:
            self._awaited = self._read + count
            self._changed.wait_for(lambda: self.over or len(self.tokens) >= self._awaited)
            if self._error is not None:
                raise self._error
            tokens = self.tokens[self._read : self._awaited]
        self._read += len(tokens)
        return tokens
