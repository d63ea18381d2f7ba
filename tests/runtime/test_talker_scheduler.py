"""The order and the pace in which the talker works, and its prefix cache. The reference stands in for its graph."""

import math
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_talker import PREFIX, forced, run, scheduling, small_talker

from cosyexport.engines.pytorch import TorchRunner
from cosyexport.models import as_graphs
from cosyexport.profiles.graphs import runtime_graphs
from cosyexport.profiles.spec import Limits
from cosyexport.runtime.talker import scheduler as talker_scheduler
from cosyexport.runtime.talker.prefix_cache import PrefixCache


@pytest.fixture
def calls():
    """The new positions of each call of the graph: 1 for a decode step."""
    return []


@pytest.fixture
def running(tiny_folder, calls):
    dims, talker = small_talker(tiny_folder)

    def graph(embeddings, past, last, *cache):
        calls.append(int(last[0]) + 1)
        return as_graphs.talker(SimpleNamespace(talker=talker, dims=dims), embeddings, past, last, *cache)

    runner = TorchRunner(runtime_graphs(dims, Limits(max_batch=2))["talker"], graph, torch.device("cpu"))
    return partial(scheduling, talker, runner, False)


def test_a_known_prefix_is_not_prefilled_again_and_gives_the_same_bits(running, calls):
    miss, hit, other_voice = (forced(9, 2) for _ in range(3))
    other_voice.sequence.prefix = (*PREFIX[:-1], 7)
    other_voice.sequence.uncached[-1] = 7
    with running() as scheduler:
        for generation in miss, hit, other_voice:
            run(scheduler, generation)
    assert calls == [5, 8, 1, 1, 8, 1, 1, 5, 8, 1, 1]
    assert torch.equal(torch.stack(miss.logits), torch.stack(hit.logits))
    assert not torch.equal(torch.stack(miss.logits), torch.stack(other_voice.logits))


@given(st.lists(st.lists(st.integers(0, 1), max_size=7).map(tuple)))
def test_the_prefix_cache_keeps_to_its_bound_and_never_mixes_prefixes_up(prefixes):
    cache = PrefixCache(max_positions=6)
    for ids in prefixes:
        if cache.wants(ids):
            cache.put(ids, torch.tensor(ids))
        assert (cache.get(ids) is not None) == (0 < len(ids) <= 6)
    held = {ids: found for ids in prefixes if (found := cache.get(ids)) is not None}
    assert all(tuple(found.tolist()) == ids for ids, found in held.items())
    assert sum(map(len, held)) == cache.positions <= 6


def test_a_listener_is_admitted_before_requests_that_nobody_hears(running, calls):
    with running() as scheduler:
        run(scheduler, forced(1, 1))
        calls.clear()
        run(scheduler, *(forced(n, 2, due=time.monotonic() + 100 * n) for n in (5, 4, 3)), forced(9, 2))
    assert [new + 1 for new in calls if new > 1] == [9, 3, 4, 5]


def test_a_burst_of_prompts_is_spread_between_steps(running, calls, monkeypatch):
    monkeypatch.setattr(talker_scheduler, "STEP_POSITIONS", 10)
    with running() as scheduler:
        run(scheduler, forced(12, 3), forced(13, 1))
    assert calls == [5, 11, 1, 12, 1, 1]


@pytest.mark.parametrize(("due", "works"), [(-math.inf, True), (math.inf, False)], ids=["listener", "far ahead"])
def test_a_thin_batch_yields_to_a_busy_flow_unless_a_listener_waits(running, calls, due, works):
    backlog = [5]
    generation = forced(3, 4, due)
    with running(lambda: backlog[0]) as scheduler, ThreadPoolExecutor(1) as reader:
        scheduler.submit(generation)
        time.sleep(0.1)
        assert not calls
        reading = reader.submit(generation.read, 2)
        finished, _ = wait([reading], timeout=60 if works else 0.2)
        launched = generation.launched
        backlog[0] = 1
        assert len(reading.result() + generation.read(3)) == 4
    assert (bool(finished), launched) == (works, 2 if works else 0)


@pytest.mark.parametrize(("due", "pauses"), [(-math.inf, True), (0.0, False)], ids=["first chunk", "playing"])
def test_the_talker_yields_to_a_first_chunk_until_tokens_are_awaited(running, due, pauses):
    generation = forced(3, 30, due)
    with running() as scheduler:
        scheduler.call(lambda: (scheduler.submit(generation), time.sleep(0.05)))  # so that the reader comes first
        generation.read(2)
        deadline = time.monotonic() + (0.3 if pauses else 60)
        while not generation.over and time.monotonic() < deadline:
            time.sleep(0.01)
        launched = generation.launched
        assert len(generation.read(31)) == 28
    assert launched == (2 if pauses else 30)


def test_a_first_chunk_does_not_hold_up_another_reader(running):
    first, other = forced(3, 30), forced(4, 20, due=math.inf)
    with running() as scheduler:
        scheduler.submit(first)
        first.read(2)
        assert len(*run(scheduler, other)) == 20
