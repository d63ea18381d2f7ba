"""The flow's cache: what has been solved and need not be solved again, in blocks of one chunk, keyed by content.

One ranking of the keys decides everything. The cache holds as many of its first keys as there is room for, and evicts
from its end. A block ranks before those that depend on it.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cosyexport.progress import log
from cosyexport.runtime.acoustic.flow.voice_history import VoiceHistory

CARD_SHARE = 0.25
CPU_BUDGET_GB = 4.0  # a voice and 15 s of speech, at the released size in float32
KNOWN_VOICES_SHARE = 0.75  # of the cache, which streams cannot take from known voices
NEW_VOICE_BLOCKS = 16  # kept of the latest voices that came only once, in case they come again
NEW_STREAMS_GB = 7.5  # for the streams in new voices that run at once: about nine, at the released size
CROWD_SHARE = 0.5  # of a larger crowd of them, which runs at once: nine leave a large card's batches thin
STALLED_S = 10.0  # a stream that asks for nothing this long is waiting for its reader or its text
SHORTAGE_SHARE = 0.75  # of its blocks, which the cache keeps when the card's memory runs out
FIRST_SHORTAGE_S = 1.0  # how long it stays that small. The time doubles with each shortage that soon follows
LONGEST_SHORTAGE_S = 60.0


class Block(NamedTuple):
    """What the flow's two networks keep of one chunk."""

    estimator: Tensor  # (steps, guidance rows, slabs, chunk frames, channels)
    encoder: Tensor = torch.empty(0)  # empty unless the token encoder has a cached past


@dataclass(frozen=True)
class CacheStats:
    hits: int = 0  # blocks that were reused
    misses: int = 0  # blocks that would have been, and had to be solved
    evictions: int = 0
    blocks: int = 0
    held: int = 0  # of those, the ones that last only as long as their stream
    size: int = 0  # bytes
    budget: int = 0


def budget_bytes(cache_gb: float | None, device: torch.device) -> int:
    """The most memory that the cache may take. `cache_gb` is the user's choice, if there is one."""
    if cache_gb is not None:
        return int(1e9 * cache_gb)
    if device.type == "cuda":
        return int(CARD_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return int(1e9 * CPU_BUDGET_GB)


@dataclass(eq=False)
class BlockTable:
    """The keys of the blocks that one request wants kept, from the start of its voice's prompt."""

    keys: Sequence[bytes] = ()
    voice_blocks: int = 0  # how many of them are the prompt's
    asked_at: float = -math.inf
    ended: bool = False


class BlockManager:
    """Holds the flow's cached blocks.

    Only the flow's thread may allocate and store them. Any thread may do the rest.
    """

    def __init__(self, like: Block, device: torch.device, budget: int) -> None:
        """`like` has the shapes and types of every block. It may be on the meta device."""
        self._like = like
        self._device = device
        self._budget = budget
        self._block_bytes = sum(part.nbytes for part in like)
        self.capacity = budget // self._block_bytes
        self._blocks: dict[bytes, Block] = {}
        self._tables: dict[BlockTable, None] = {}  # the oldest stream's first
        self._waiting: set[BlockTable] = set()
        self._voices = VoiceHistory()
        self._ranks: dict[bytes, int] | None = None  # None after a change
        self._shortage_blocks = 0
        self._shortage_s = FIRST_SHORTAGE_S
        self._shortage_ends = -math.inf
        self._hits = 0
        self._misses = 0
        self._evictions = 0
        self._lock = threading.RLock()  # the garbage collector may end a stream while this is held

    @property
    def room(self) -> int:
        """How many blocks it may hold now: fewer than `capacity` for a while after the card's memory ran out."""
        if time.monotonic() < self._shortage_ends:
            return self._shortage_blocks
        return self.capacity

    def room_for_new_voices(self, wanted: int) -> int:
        """How many blocks the streams in voices that are not cached may take between them, of those `wanted`."""
        with self._lock:
            recent, _ = self._voices.known(time.monotonic())
        granted = max(int(1e9 * NEW_STREAMS_GB) // self._block_bytes, int(CROWD_SHARE * wanted))
        return min(granted, self.room - len(self._protected(recent)))

    @contextmanager
    def table(self) -> Iterator[BlockTable]:
        """A request's table. When the request ends, the blocks that served it alone are freed."""
        table = BlockTable()
        try:
            yield table
        finally:
            self.end(table)

    def end(self, table: BlockTable) -> None:
        """Free the blocks that served this table alone, and keep no more for it."""
        if table.ended:
            return
        with self._lock:
            table.ended = True
            self._tables.pop(table, None)
            self._free_unwanted()

    def want(self, table: BlockTable, keys: Sequence[bytes], voice_blocks: int) -> None:
        """Ask for these blocks to be kept, in place of the table's earlier ones."""
        with self._lock:
            if table.ended or not keys:
                return
            table.keys = keys
            table.voice_blocks = voice_blocks
            table.asked_at = time.monotonic()
            if table not in self._tables:
                self._tables[table] = None
                self._voices.add_request(tuple(keys[:voice_blocks]), table.asked_at)
            self._ranks = None

    def set_waiting(self, tables: set[BlockTable]) -> None:
        """Name the streams that wait for their turn. No room is kept for them that a running one could use."""
        with self._lock:
            if tables != self._waiting:
                self._waiting = tables
                self._ranks = None

    def restart(self, table: BlockTable) -> None:
        """Free all but the voice's blocks at the end of a piece of text. The next piece is the youngest stream."""
        with self._lock:
            if table in self._tables:
                table.keys = table.keys[: table.voice_blocks]
                self._tables[table] = self._tables.pop(table)
                self._free_unwanted()

    def match(self, keys: Sequence[bytes]) -> list[Block]:
        """The blocks of as many leading keys as are here."""
        found = []
        for key in keys:
            block = self._blocks.get(key)
            if block is None:
                break
            found.append(block)
        return found

    def can_keep(self, keys: Sequence[bytes]) -> int:
        """How many leading keys rank high enough to have room."""
        with self._lock:
            ranks = self._ranking()
        room = self.room
        for count, key in enumerate(keys):
            if ranks.get(key, room) >= room:
                return count
        return len(keys)

    def allocate(self, count: int, in_use: Collection[bytes], spare: int = 0, evict_any: bool = False) -> list[Block]:
        """Up to `count` blocks to fill, which must be stored or dropped before the next call.

        Blocks that rank too low to have room give up their memory. With `evict_any` the caller cannot do without
        its blocks: all that are not in use give way, and a shortage does not limit it.
        Up to `spare` more come from room that is free.
        """
        blocks: list[Block] = []
        with self._lock:
            self._evict(count, in_use, evict_any)
            most = self.capacity if evict_any else self.room
            try:
                for _ in range(min(count + spare, most - len(self._blocks))):
                    blocks.append(self._new_block())
            except torch.OutOfMemoryError:
                blocks.clear()
                self._begin_shortage()
                self._evict(0, in_use, evict_any)
        return blocks

    def shrink(self) -> None:
        """Give memory to other work that has run out of it."""
        if self.capacity:
            with self._lock:
                self._begin_shortage()
                self._evict(0, (), evict_any=True)

    def store(self, key: bytes, block: Block) -> None:
        """Keep a filled block, unless its request has ended meanwhile."""
        with self._lock:
            if key in self._ranking():
                self._blocks[key] = block

    def count(self, hits: int, misses: int) -> None:
        self._hits += hits
        self._misses += misses

    def clear(self) -> None:
        """Forget all blocks, voices and shortages."""
        with self._lock:
            self._shortage_ends = -math.inf
            self._blocks.clear()
            self._voices = VoiceHistory()
            self._ranks = None

    def stats(self) -> CacheStats:
        with self._lock:
            own: set[bytes] = set()
            for table in list(self._tables):
                own.update(table.keys[table.voice_blocks :])
            blocks = len(self._blocks)
            held = len(own.intersection(self._blocks))
        size = blocks * self._block_bytes
        return CacheStats(self._hits, self._misses, self._evictions, blocks, held, size, self._budget)

    def _new_block(self) -> Block:
        return Block(*(torch.empty(part.shape, dtype=part.dtype, device=self._device) for part in self._like))

    def _ranking(self) -> dict[bytes, int]:
        """The place of each key that is worth keeping, in the order of the places. The caller holds the lock.

        Older streams go before younger ones. If all had a share, each would evict what the next one needs.
        """
        if self._ranks is None:
            now = time.monotonic()
            running: list[bytes] = []
            stalled: list[bytes] = []
            for table in list(self._tables):
                is_stalled = table in self._waiting or now - table.asked_at > STALLED_S
                group = stalled if is_stalled else running
                group.extend(table.keys)
            recent, earlier = self._voices.known(now)
            new = self._voices.new(NEW_VOICE_BLOCKS)
            keys = dict.fromkeys(itertools.chain(self._protected(recent), running, stalled, recent, earlier, new))
            self._ranks = dict(zip(keys, itertools.count()))
        return self._ranks

    def _protected(self, recent: list[bytes]) -> list[bytes]:
        """Those keys of the recent known voices that rank before every stream."""
        return recent[: int(KNOWN_VOICES_SHARE * self.room)]

    def _free_unwanted(self) -> None:
        self._ranks = None
        for key in self._blocks.keys() - self._ranking().keys():
            self._blocks.pop(key, None)

    def _evict(self, count: int, in_use: Collection[bytes], evict_any: bool) -> None:
        """Make room for `count` more blocks, the lowest in rank going first.

        PyTorch reuses their memory, and only once no span holds them.
        """
        room = self.room
        excess = len(self._blocks) + count - room
        if excess <= 0:
            return
        ranks = self._ranking()
        candidates = {key: ranks.get(key, math.inf) for key in self._blocks.keys() - in_use}
        for key in sorted(candidates, key=candidates.__getitem__, reverse=True)[:excess]:
            if evict_any or candidates[key] >= room:
                self._blocks.pop(key, None)
                self._evictions += 1

    def _begin_shortage(self) -> None:
        """Something else has taken the card's memory, so make do with less for a while."""
        now = time.monotonic()
        if now > self._shortage_ends + LONGEST_SHORTAGE_S:
            self._shortage_s = FIRST_SHORTAGE_S
        elif now >= self._shortage_ends:
            self._shortage_s = min(2 * self._shortage_s, LONGEST_SHORTAGE_S)
        self._shortage_blocks = int(SHORTAGE_SHARE * len(self._blocks))
        self._shortage_ends = now + self._shortage_s
        self._ranks = None
        log.warning(
            "The GPU's memory ran out, so the flow's cache shrinks to %.1f GB for %g s. Consider a lower cache_gb.",
            self._shortage_blocks * self._block_bytes / 1e9,
            self._shortage_s,
        )
