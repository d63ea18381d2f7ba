"""Streams in new voices take turns, on a simulated clock."""

from types import SimpleNamespace

import pytest
import torch

from cosyexport.runtime.acoustic.flow import block_manager
from cosyexport.runtime.acoustic.flow.block_manager import Block, BlockManager
from cosyexport.runtime.acoustic.render import PromptRender, Render
from cosyexport.runtime.acoustic.turns import FEWEST_STREAMS, IDLE_S, OWN_BLOCKS, TURN_S, Turns
from cosyexport.runtime.playback import Playback

PROMPT = 6  # blocks
STREAM = PROMPT + OWN_BLOCKS


def cache_of(blocks):
    return BlockManager(Block(torch.empty(1, dtype=torch.uint8)), torch.device("cpu"), blocks)


def crowd(count):
    """The first job of so many streams, each in a voice of its own, in the order of their arrival."""
    jobs = []
    for voice in range(count):
        keys = [f"{voice} {n}".encode() for n in range(PROMPT)]
        jobs.append(Render(Playback(live=True), SimpleNamespace(keys=keys, voice_blocks=PROMPT, worth_storing=PROMPT)))
        jobs[-1].playback.waiting_since = voice
    return jobs


@pytest.mark.parametrize(("room", "limit", "running"), [(6, 99, 6), (99, 7, 7), (0, 99, FEWEST_STREAMS)])
def test_the_oldest_run_as_far_as_the_cache_and_the_limit_allow(monkeypatch, room, limit, running):
    monkeypatch.setattr(block_manager, "NEW_STREAMS_GB", (limit * STREAM + 0.5) / 1e9)
    turns, jobs = Turns(cache_of(room * STREAM)), crowd(12)
    assert turns.waiting(jobs[::-1], 0) == set(jobs[running:])
    jobs[0].playback.ended = True
    assert turns.waiting(jobs[1:], 0) == set(jobs[running + 1 :])


@pytest.mark.parametrize(("room", "running"), [(99, 20), (12, 12)])
def test_half_of_a_large_crowd_runs_if_the_cache_has_room(monkeypatch, room, running):
    monkeypatch.setattr(block_manager, "NEW_STREAMS_GB", 5 * STREAM / 1e9)
    turns, jobs = Turns(cache_of(room * STREAM)), crowd(40)
    for _ in range(2):  # asking again lets no more begin
        assert turns.waiting(jobs, 0) == set(jobs[running:])


def test_a_stream_that_has_grown_takes_the_room_of_several():
    turns, jobs = Turns(cache_of(8 * STREAM)), crowd(12)
    turns.waiting(jobs[:1], 0)
    jobs[0].task.worth_storing = 3 * STREAM
    assert turns.waiting(jobs, 0) == set(jobs[6:])


def test_streams_that_wait_for_their_readers_hold_nobody_up_but_a_long_batch_is_no_such_wait():
    turns, jobs = Turns(cache_of(0)), crowd(FEWEST_STREAMS + 1)
    *running, last = jobs
    assert turns.waiting(jobs, 0) == {last}
    turns.seen(running, 10)
    assert turns.waiting([last], 10 + IDLE_S / 2) == {last}
    assert turns.waiting([last], 10 + IDLE_S * 2) == set()


def test_a_long_text_gives_up_its_turn_however_slowly_it_is_made():
    turns, jobs = Turns(cache_of(0)), crowd(FEWEST_STREAMS + 1)
    assert turns.waiting(jobs, 0) == {jobs[-1]}
    jobs[0].playback.dry_at = TURN_S - 1
    assert turns.waiting(jobs, TURN_S - 2) == {jobs[-1]}
    jobs[0].playback.dry_at = TURN_S + 1
    assert turns.waiting(jobs, TURN_S) == set()


def test_known_voices_beyond_their_share_of_the_cache_take_no_turns_away():
    cache, jobs = cache_of(4 * 6 * STREAM), crowd(50)
    for job in 2 * jobs:
        with cache.table() as table:
            cache.want(table, job.task.keys, PROMPT)
    assert Turns(cache).waiting(jobs, 0) == set(jobs[6:])


def test_a_cached_voice_a_listener_and_a_stream_whose_prompt_has_its_turn_never_wait():
    cache, jobs = cache_of(2 * STREAM), crowd(FEWEST_STREAMS + 3)
    cached, listener, new = jobs[FEWEST_STREAMS:]
    with cache.table() as table:
        cache.want(table, cached.task.keys, PROMPT)
        for key, block in zip(table.keys, cache.allocate(PROMPT, ()), strict=True):
            cache.store(key, block)
    listener.playback.played(1)
    prompts = [PromptRender(job.playback, job.task) for job in jobs[:FEWEST_STREAMS]]
    assert Turns(cache).waiting(prompts + jobs, 0) == {new}
