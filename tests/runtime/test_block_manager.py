"""Which blocks the flow's cache keeps, on a simulated clock."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cosyexport.runtime.acoustic.flow import block_manager
from cosyexport.runtime.acoustic.flow.block_manager import (
    LONGEST_SHORTAGE_S,
    NEW_VOICE_BLOCKS,
    STALLED_S,
    Block,
    BlockManager,
)
from cosyexport.runtime.acoustic.flow.voice_history import HALF_LIFE_S, RECENT_S

PROMPT = 3  # blocks


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(block_manager, "time", clock)
    return clock


def manager(capacity):
    return BlockManager(Block(torch.empty(1, dtype=torch.int64), torch.empty(1)), torch.device("cpu"), 12 * capacity)


def keys_of(voice, stream=0, own=0):
    return [f"{voice} {n}".encode() for n in range(PROMPT)] + [f"{voice} {stream} {n}".encode() for n in range(own)]


def solve(cache, table, keys):
    """As the flow does. Returns how many blocks were found."""
    cache.want(table, keys, PROMPT)
    found = len(cache.match(keys))
    blocks = cache.allocate(max(0, cache.can_keep(keys) - found), keys[:found])
    for key, block in zip(keys[found:], blocks, strict=False):
        block.estimator.fill_(hash(key))
        cache.store(key, block)
    return found


def values_of(blocks):
    return [int(block.estimator) for block in blocks]


def request(cache, voice, own=0):
    with cache.table() as table:
        return solve(cache, table, keys_of(voice, own=own))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.booleans()), max_size=30), st.integers(0, 12))
def test_the_budget_holds_and_no_block_outlives_the_one_before_it(requests, capacity):
    cache = manager(capacity)
    chains = [keys_of(voice, own=5) for voice in range(4)]
    with ExitStack() as running:
        for voice, own, ends in requests:
            if ends:
                request(cache, voice, own)
            else:
                solve(cache, running.enter_context(cache.table()), keys_of(voice, own=own))
            assert cache.stats().blocks == sum(len(cache.match(chain)) for chain in chains) <= capacity
            for chain in chains:
                found = cache.match(chain)
                assert values_of(found) == list(map(hash, chain[: len(found)]))
    assert cache.stats().held == 0 and cache.stats().blocks <= 4 * PROMPT


@pytest.mark.parametrize("capacity", [8, 1000])
def test_recordings_that_come_once_neither_push_out_known_voices_nor_fill_the_cache(capacity):
    cache = manager(capacity)
    for voice in "abab":
        request(cache, voice)
    for number in range(5000):
        request(cache, number, own=4)
    assert cache.stats().blocks <= 2 * PROMPT + NEW_VOICE_BLOCKS
    assert request(cache, "a") == request(cache, "b") == PROMPT


@pytest.mark.parametrize(("idle_s", "stays"), [(0, True), (4 * HALF_LIFE_S, False)])
def test_a_busy_voice_outlasts_recordings_that_each_say_a_few_sentences(clock, idle_s, stays):
    cache = manager(8)
    for _ in range(10):
        request(cache, "busy")
    clock.now += idle_s
    for socket in range(20):
        for _ in range(3):
            clock.now += 0.5
            request(cache, socket, own=4)
    assert (request(cache, "busy") == PROMPT) == stays


def test_a_table_that_has_ended_keeps_nothing_that_its_stream_still_asks_for():
    cache = manager(100)
    with cache.table() as table:
        solve(cache, table, keys_of("a", own=4))
        cache.end(table)
        assert cache.stats().blocks == PROMPT
        solve(cache, table, keys_of("a", own=6))
        assert cache.stats().blocks == PROMPT


def test_known_voices_leave_room_for_streams_and_give_way_when_long_unused(clock):
    cache = manager(12)
    for voice in "aabbccdd":
        request(cache, voice)
    with cache.table() as table:
        solve(cache, table, keys_of("new", own=9))
        assert len(cache.match(table.keys)) == 3 and not cache.match(keys_of("a"))
        clock.now += RECENT_S + 1
        solve(cache, table, keys_of("new", own=9))
        assert len(cache.match(table.keys)) == 12


def test_streams_that_overflow_the_cache_do_not_evict_each_other_in_turn():
    cache = manager(PROMPT + 20)
    with ExitStack() as running:
        tables = [running.enter_context(cache.table()) for _ in range(4)]
        for own in range(2, 12, 2):
            found = [solve(cache, table, keys_of("a", n, own)) for n, table in enumerate(tables)]
        assert found == [PROMPT + 8, PROMPT + 8, PROMPT, PROMPT]
        cache.restart(tables[0])
        assert cache.can_keep(tables[2].keys) == PROMPT + 10


def test_room_that_is_kept_for_an_older_stream_is_lent_until_that_needs_it():
    cache = manager(PROMPT + 4)
    with cache.table() as older, cache.table() as younger:
        cache.want(older, keys_of("a", 0, 4), PROMPT)
        cache.want(younger, keys_of("b"), PROMPT)
        for key, block in zip(younger.keys, cache.allocate(0, (), spare=PROMPT), strict=True):
            cache.store(key, block)
        solve(cache, older, older.keys)
        assert len(cache.match(older.keys)) == PROMPT + 4 and not cache.match(younger.keys)


def test_a_block_that_is_evicted_while_a_span_holds_it_keeps_its_values():
    cache = manager(PROMPT)
    request(cache, "a")
    held = cache.match(keys_of("a"))
    request(cache, "b")
    assert not cache.match(keys_of("a")) and values_of(held) == list(map(hash, keys_of("a")))


def test_a_stalled_stream_gives_its_room_to_a_younger_one(clock):
    cache = manager(PROMPT + 4)
    with cache.table() as older, cache.table() as younger:
        solve(cache, older, keys_of("a", 0, 4))
        solve(cache, younger, keys_of("a", 1, 4))
        assert len(cache.match(younger.keys)) == PROMPT
        clock.now += STALLED_S + 1
        solve(cache, younger, keys_of("a", 1, 4))
        assert len(cache.match(younger.keys)) == PROMPT + 4


def test_a_card_that_others_have_filled_shrinks_the_cache_only_for_a_while(monkeypatch, clock):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    cache, warnings = manager(100), []
    monkeypatch.setattr(block_manager.log, "warning", lambda *message: warnings.append(message))
    with cache.table() as table:
        solve(cache, table, keys_of("a", own=5))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", full)
            solve(cache, table, keys_of("a", own=7))
        assert cache.room == 6 and len(warnings) == 1
    request(cache, "c", own=20)
    assert cache.stats().blocks <= 6
    clock.now += 1.1
    with cache.table() as table:
        solve(cache, table, keys_of("a", own=50))
        assert len(cache.match(table.keys)) == PROMPT + 50


def test_shortages_last_longer_only_while_they_follow_each_other(clock):
    cache = manager(100)

    def shortage_s():
        request(cache, "a")
        for _ in range(3):  # the tries of one job
            cache.shrink()
        began = clock.now
        while cache.room < cache.capacity:
            clock.now += 1
        return clock.now - began

    assert [shortage_s() for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    clock.now += LONGEST_SHORTAGE_S + 1
    assert shortage_s() == 1
