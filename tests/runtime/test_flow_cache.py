"""The flow's cache changes speed, never the result."""

import gc
import itertools
import math
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from voices import TEXT, TOKENS, error, exactly, flow_voice, streamed_mel

from cosyexport import CosyExportError, Synthesizer, Voice
from cosyexport.runtime.acoustic import turns
from cosyexport.runtime.acoustic.flow import block_manager
from cosyexport.runtime.acoustic.flow.task import FlowStream, FlowTask
from cosyexport.runtime.acoustic.render import Render
from cosyexport.runtime.acoustic.windows import WHOLE, Chunking, Window
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.talker.speech_tokens import reader_of
from cosyexport.runtime.worker import MEMORY_RETRIES

SAME = 1e-4  # float32's tolerance for a mel


@pytest.fixture(scope="module")
def load(fp32_bundle):
    return partial(Synthesizer.load, fp32_bundle, "onnxruntime", "cpu")


@pytest.fixture(scope="module")
def uncached(load):
    with load(cache_gb=0) as tts:
        yield tts


@pytest.fixture
def cached(tts):
    tts._pipeline.flow_worker.cache.clear()
    return tts


def counted(tts, work):
    """What `work` gives, with the hits and misses that it took."""
    before = tts.cache_stats()
    result = work()
    after = tts.cache_stats()
    return result, after.hits - before.hits, after.misses - before.misses


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@settings(max_examples=6)
@given(st.integers(0, 110), st.integers(1, 110), st.sampled_from([0, 10, 25]), st.none() | st.integers(1, 40))
def test_a_miss_a_hit_and_no_cache_give_the_same_mel(tts, uncached, golden, prompt, count, left_context, first):
    tts._pipeline.flow_worker.cache.clear()
    request = flow_voice(golden, prompt), Chunking(left_context, first), TOKENS[:count]
    expected = streamed_mel(uncached, *request)
    assert error(streamed_mel(tts, *request), expected) < SAME
    assert error(streamed_mel(tts, *request), expected) < SAME
    assert tts.cache_stats().blocks == max(0, prompt - 3) // 25
    assert uncached.cache_stats().blocks == uncached.cache_stats().hits == 0


def test_a_prompt_is_solved_once_for_every_chunk_and_request(cached, golden):
    voice = flow_voice(golden, 85)

    def stream(seed):
        return list(cached.stream(TEXT, voice, seed=seed, first_chunk=5, max_chunk=25, left_context=5, **exactly(60)))

    chunks, hits, misses = counted(cached, partial(stream, 0))
    assert (hits, misses) == (3 * len(chunks), 3)
    chunks, hits, misses = counted(cached, partial(stream, 1))
    assert (hits, misses) == (3 * len(chunks), 0)


def test_with_all_context_a_stream_never_solves_a_frame_twice(cached, golden, monkeypatch):
    stage, solved = cached._pipeline.flow_worker.stage, []

    monkeypatch.setattr(stage, "_store", lambda span, store=stage._store: (solved.append(span.frames), store(span)))
    streamed_mel(cached, flow_voice(golden, 60), Chunking(0, 5, 25))
    assert len(solved) == 5
    assert sum(solved) == 2 * (60 + len(TOKENS))
    assert (cached.cache_stats().blocks, cached.cache_stats().held) == (2, 0)


def test_an_eviction_in_mid_stream_gives_the_same_mel(cached, uncached, golden, monkeypatch):
    monkeypatch.setattr(cached._pipeline.flow_worker.cache, "capacity", 4)
    voice, chunking = flow_voice(golden, 60), Chunking(0, 5, 25)
    rivals = (Voice(None, voice.tokens, voice.mel + n, voice.speaker) for n in itertools.count(1))

    def evict():
        for rival in [next(rivals)] * 2:  # only a known voice takes a running stream's room
            cached.mel(TOKENS[:3], rival, streaming=True)

    before = cached.cache_stats()
    assert error(streamed_mel(cached, voice, chunking, between=evict), streamed_mel(uncached, voice, chunking)) < SAME
    after = cached.cache_stats()
    assert after.evictions - before.evictions > 5 and after.blocks <= 4


@pytest.mark.parametrize("room", [1, 3, 100])
def test_a_past_too_long_for_one_call_is_solved_in_parts_or_without_the_cache(
    cached, uncached, golden, monkeypatch, room
):
    monkeypatch.setattr(cached._pipeline.flow_worker.solver, "longest_cached", 100)
    monkeypatch.setattr(cached._pipeline.flow_worker.cache, "capacity", room)
    request = flow_voice(golden, 135), Chunking(0, 5, 25), TOKENS[:45]
    assert error(streamed_mel(cached, *request), streamed_mel(uncached, *request)) < SAME
    assert cached.cache_stats().blocks == (5 if room == 100 else 0)


def changed(voice, part, at):
    parts = {name: getattr(voice, name).copy() for name in ("tokens", "mel", "speaker")}
    parts[part][..., at] += 1
    return Voice(None, **parts)


@pytest.mark.parametrize(
    ("part", "at", "shared"),
    [("speaker", 7, 0), ("mel", 0, 0), ("mel", 50, 1), ("tokens", 27, 0), ("tokens", 28, 1), ("tokens", 78, 3)],
)
def test_voices_share_a_block_only_if_all_that_it_depends_on_is_equal(cached, uncached, golden, part, at, shared):
    voice = flow_voice(golden, 85)
    other = changed(voice, part, at)
    cached.mel(TOKENS[:5], voice, streaming=True)
    mel, hits, _ = counted(cached, lambda: cached.mel(TOKENS[:5], other, streaming=True))
    assert hits == shared
    assert error(mel, uncached.mel(TOKENS[:5], other, streaming=True)) < SAME


def test_offline_speech_has_no_mask_and_so_no_keys(tts, golden):
    window = Window(0, 0, 50, 50, [1] * 50, streaming=False, last=True)
    assert FlowTask(tts._dims.flow, FlowStream(flow_voice(golden, 85)), window, cached=True).keys == []


def test_200_abandoned_streams_leave_no_block_held(cached, golden):
    voice, most_held = flow_voice(golden, 20), 0
    for n in range(200):
        stream = cached.stream(TEXT, voice, seed=n, left_context=0, first_chunk=5, **exactly(400))
        if n % 10 == 0:
            next(stream)
            most_held = max(most_held, cached.cache_stats().held)
        elif n % 10 == 1:
            time.sleep(0.0005 * n)  # to end some while their window is being solved
        if n % 3:
            stream.close()
        del stream
    gc.collect()
    assert most_held > 0
    assert eventually(lambda: not cached._pipeline.flow_worker.jobs and cached.cache_stats().blocks == 0)
    assert cached.cache_stats().held == 0


def test_closing_a_stream_frees_its_blocks_while_its_text_iterator_still_blocks(cached, golden):
    is_asked, released = threading.Event(), threading.Event()

    def text():
        yield "The first words are here, and some more, and "
        is_asked.set()
        released.wait()

    try:
        with cached.stream(text(), flow_voice(golden, 20), **exactly(99)) as stream:
            while not is_asked.is_set():
                if stream.wait(0.01):
                    next(stream)
            assert cached.cache_stats().held > 0
        assert cached.cache_stats().blocks == 0
    finally:
        released.set()


@pytest.mark.parametrize("stage", ["talker", "flow", "vocoder"])
def test_the_cache_gives_way_to_work_that_lacks_memory(load, golden, monkeypatch, stage):
    def streamed():
        return np.concatenate(list(tts.stream(TEXT, flow_voice(golden), seed=0, first_chunk=25, **exactly(60))))

    with load() as tts:
        expected = streamed()
        for prompt in 90, 100:
            streamed_mel(tts, changed(flow_voice(golden, prompt), "speaker", prompt), WHOLE)
        fitting = tts.cache_stats().blocks // 2
        pipeline = tts._pipeline
        work = {
            "talker": pipeline.talker_worker.model.runner,
            "flow": pipeline.flow_worker.solver,
            "vocoder": pipeline.vocoder_worker.vocoder._decoder,
        }[stage]
        call = type(work).__call__

        def short_of_memory(self, *arguments, **options):
            if self is work and tts.cache_stats().blocks > fitting:
                raise torch.OutOfMemoryError
            return call(self, *arguments, **options)

        monkeypatch.setattr(type(work), "__call__", short_of_memory)
        assert error(streamed(), expected) < 1e-2
        assert tts.cache_stats().evictions >= fitting > 0


def test_a_stream_that_fails_frees_its_blocks_and_stores_nothing_spoilt(cached, golden):
    def text():
        yield "The first words are here, and some more, and "
        assert eventually(lambda: cached.cache_stats().held)
        raise KeyError("upstream")

    with (
        pytest.raises(KeyError),
        closing(cached.stream(text(), flow_voice(golden, 20), left_context=0, **exactly(99))) as stream,
    ):
        list(stream)
    overflowing = Voice(None, [1] * 60, np.full((80, 120), 3e38), np.ones(192))
    with pytest.raises(CosyExportError, match="NaN"):
        list(cached.stream(TEXT, overflowing, **exactly(30)))
    assert eventually(lambda: cached.cache_stats().blocks == 0)


def test_the_head_start_changes_when_audio_comes_and_not_what_it_is(cached, uncached, golden):
    early, plain = (list(tts.stream(TEXT, flow_voice(golden, 43), seed=0, **exactly(70))) for tts in (cached, uncached))
    assert len(early) == len(plain) + 1 and len(early[0]) == (2 * 7 - 5) * 480
    assert error(np.concatenate(early), np.concatenate(plain)) < 1e-2


def test_a_busy_machine_gives_no_head_start(cached, uncached, golden, monkeypatch):
    monkeypatch.setattr(cached._pipeline, "_backlog", lambda: 2)
    busy, plain = (tts.stream(TEXT, flow_voice(golden, 43), seed=0, **exactly(70)) for tts in (cached, uncached))
    assert list(map(len, busy)) == list(map(len, plain))


def test_cosyvoice2_has_the_cache_too(cosyvoice2_bundle, golden2):
    with Synthesizer.load(cosyvoice2_bundle, "onnxruntime", "cpu") as tts:
        voice = flow_voice(golden2, 40)
        whole = streamed_mel(tts, voice, WHOLE, TOKENS[:60], cached=False)
        mel, hits, _ = counted(tts, lambda: streamed_mel(tts, voice, Chunking(0, 5, 25), TOKENS[:60]))
    assert hits == 2 + 3 and error(mel, whole) < SAME


def test_cosyvoice2_takes_a_head_start_only_where_its_vocoder_gives_audio(cosyvoice2_bundle, golden2):
    with Synthesizer.load(cosyvoice2_bundle, "onnxruntime", "cpu") as tts:
        planners = [tts._pipeline.planner(flow_voice(golden2, 25 - border)) for border in (11, 12)]
    firsts = [next(planner.streaming(reader_of(iter(TOKENS)), Chunking())) for planner in planners]
    assert [(window.end, window.is_head_start) for window in firsts] == [(36, False), (12, True)]


def test_a_bad_budget(load):
    for wrong in (-1, "2", float("nan")):
        with pytest.raises(CosyExportError, match="cache_gb"):
            load(cache_gb=wrong)


def test_a_known_voice_stays_while_recordings_come_and_go(cached, golden, monkeypatch):
    monkeypatch.setattr(cached._pipeline.flow_worker.cache, "capacity", 4)
    known = flow_voice(golden, 60)

    def misses(voice):
        return counted(cached, lambda: list(cached.stream(TEXT, voice, seed=0, **exactly(20))))[2]

    assert [misses(known), misses(known)] == [2, 0]
    assert all(misses(Voice(None, known.tokens, known.mel + n, known.speaker)) for n in range(1, 4))
    assert misses(known) == 0


def test_a_crowd_of_recordings_takes_turns_and_solves_each_prompt_once(cached, golden, monkeypatch):
    flow, voice = cached._pipeline.flow_worker, flow_voice(golden, 60)
    monkeypatch.setattr(turns, "FEWEST_STREAMS", 1)
    monkeypatch.setattr(turns, "IDLE_S", math.inf)
    monkeypatch.setattr(cached._pipeline, "_backlog", lambda: 2)
    monkeypatch.setattr(flow.cache, "capacity", 2 + turns.OWN_BLOCKS)

    def speak():
        recordings = [Voice(None, voice.tokens, voice.mel + n, voice.speaker) for n in range(4)]
        return [list(stream) for stream in [cached.stream(TEXT, each, seed=0, **exactly(50)) for each in recordings]]

    streams, _, misses = counted(cached, speak)
    assert misses == 4 * 2 and all(len(chunks) == 2 for chunks in streams)


def test_no_room_is_kept_for_a_stream_that_waits_for_its_turn(cached, golden, monkeypatch):
    flow = cached._pipeline.flow_worker
    monkeypatch.setattr(turns, "FEWEST_STREAMS", 0)
    monkeypatch.setattr(flow.cache, "capacity", 3)
    window = Window(0, 0, 25, 25, [1] * 28, streaming=True, last=False, continued=True)
    with flow.cache.table() as older, flow.cache.table() as younger:
        waiting = Render(Playback(live=True), flow.stage.task(FlowStream(flow_voice(golden, 50), older), window))
        running = flow.stage.task(FlowStream(flow_voice(golden, 0), younger), window)
        assert not flow.stage.has_room(running)
        flow.submit(waiting)
        assert eventually(lambda: waiting in flow._put_off) and flow.stage.has_room(running)
        monkeypatch.setattr(turns, "FEWEST_STREAMS", 1)
        waiting.result.result(60)
        assert not flow.stage.has_room(running)


def test_a_piece_frees_its_blocks_before_its_last_chunk_is_read(cached, golden):
    voice, pipeline = flow_voice(golden, 20), cached._pipeline
    readers = (reader_of(iter(TOKENS[:40])) for _ in range(1))
    plan = partial(pipeline.planner(voice).streaming, chunking=Chunking(first_chunk=25))
    with cached._admission.enter() as request:
        chunks = pipeline.audio(readers, plan, voice, request, live=True)
        assert [cached.cache_stats().held for _ in chunks] == [2, 0]


@pytest.mark.parametrize(("in_hand_s", "is_busy", "waits"), [(1e6, True, True), (0, True, False), (1e6, False, False)])
def test_a_stream_waits_for_room_only_while_it_has_audio_and_others_use_the_flow(
    cached, golden, monkeypatch, in_hand_s, is_busy, waits
):
    flow = cached._pipeline.flow_worker
    monkeypatch.setattr(flow.cache, "capacity", 1)

    def job_of(table, token):
        window = Window(0, 0, 25, 25, [token] * 28, streaming=True, last=False, continued=True)
        return Render(Playback(live=True), flow.stage.task(FlowStream(flow_voice(golden, 0), table), window))

    with flow.cache.table() as younger:
        with flow.cache.table() as older:
            flow.submit(filling := job_of(older, 1))
            filling.result.result(60)
            flow.call(lambda: None).result()
            flow._served_with_room_at = math.inf if is_busy else -math.inf
            job = job_of(younger, 2)
            job.playback.played(in_hand_s)
            flow.submit(job)
            assert eventually(lambda: job.result.done() or job in flow._put_off)
            assert job.result.done() != waits and flow.backlog <= (not waits)
        job.result.result(60)
        assert cached.cache_stats().held == waits


def test_in_batch_invariant_mode_a_hit_a_miss_and_an_eviction_give_the_same_bits(load, uncached, golden):
    voice, chunking, tokens = flow_voice(golden, 60), Chunking(0, 5, 25), TOKENS[:70]
    with load(batch_invariant=True) as tts:
        cache, solver = tts._pipeline.flow_worker.cache, tts._pipeline.flow_worker.solver
        solver._cached = RoundingByShape(solver._cached)
        first = streamed_mel(tts, voice, chunking, tokens)
        again, hits, misses = counted(tts, lambda: streamed_mel(tts, voice, chunking, tokens))
        assert (hits, misses) == (2 + 3 + 4 + 5, 0) and np.array_equal(again, first)
        assert np.array_equal(streamed_mel(tts, voice, chunking, tokens, between=cache._blocks.clear), first)

        def other_chunks():
            streamed_mel(tts, voice, Chunking(0, 40), tokens[:45])

        cache.capacity = 5
        assert np.array_equal(streamed_mel(tts, voice, chunking, tokens, between=other_chunks), first)
        assert tts.cache_stats().evictions > 0 and tts.cache_stats().blocks <= 5
    assert error(first, streamed_mel(uncached, voice, chunking, tokens)) < SAME


def test_in_batch_invariant_mode_a_shortage_fails_no_stream_whose_blocks_can_be_had(load, golden, monkeypatch):
    monkeypatch.setattr(block_manager, "FIRST_SHORTAGE_S", 1e6)
    request = flow_voice(golden, 60), Chunking(0, 5, 25), TOKENS[:70]
    with load(batch_invariant=True) as tts:
        cache = tts._pipeline.flow_worker.cache
        expected = streamed_mel(tts, *request)
        while cache.stats().blocks:
            cache.shrink()
        assert cache.room == 0
        assert np.array_equal(streamed_mel(tts, *request), expected)


def test_in_batch_invariant_mode_a_hang_up_is_no_lack_of_memory(load, golden, monkeypatch):
    with load(batch_invariant=True) as tts:
        flow = tts._pipeline.flow_worker
        solve = flow._solve

        def hang_up(batch):
            ((_, span),) = batch
            if span.task.reusable > span.task.voice_blocks:
                stream.close()
            solve(batch)

        monkeypatch.setattr(flow, "_solve", hang_up)
        stream = tts.stream(TEXT, flow_voice(golden, 60), seed=0, **exactly(200))
        assert sum(map(len, stream)) < 200 * 960
        tts.speak(TEXT, flow_voice(golden), **exactly(5))
        assert tts.cache_stats().evictions == 0 and flow.cache.room == flow.cache.capacity


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_window_that_never_fits_fails_after_a_few_tries(load, golden, monkeypatch, batch_invariant):
    with load(batch_invariant=batch_invariant) as tts:
        solver, tries = tts._pipeline.flow_worker.solver, []
        call = type(solver).__call__

        def too_large(self, spans, *arguments):
            if spans[0].task.window.last:
                tries.append(spans)
                raise torch.OutOfMemoryError
            return call(self, spans, *arguments)

        monkeypatch.setattr(type(solver), "__call__", too_large)
        with pytest.raises(CosyExportError, match="Memory ran out"):
            tts.mel(TOKENS[:20], flow_voice(golden, 60), streaming=True)
    assert len(tries) == 1 + MEMORY_RETRIES


@pytest.mark.parametrize(("cached_voices", "fitting"), [(0, 1), (4, 7)], ids=["blocks to fill", "a batch's past"])
def test_blocks_that_the_failed_work_itself_holds_are_freed_too(load, golden, monkeypatch, cached_voices, fitting):
    voices = [changed(flow_voice(golden, 60), "speaker", n) for n in range(4)]
    with load() as tts, ThreadPoolExecutor(len(voices)) as pool:
        flow, alive = tts._pipeline.flow_worker, weakref.WeakSet()
        new_block, call = flow.cache._new_block, type(flow.solver).__call__

        def counted_block():
            block = new_block()
            alive.add(block.estimator)
            return block

        def short_of_memory(*arguments):
            if len(alive) > fitting:
                raise torch.OutOfMemoryError
            return call(*arguments)

        mel = partial(tts.mel, TOKENS[:20], streaming=True)
        monkeypatch.setattr(flow.cache, "_new_block", counted_block)
        for voice in voices[:cached_voices]:
            mel(voice)
        monkeypatch.setattr(type(flow.solver), "__call__", short_of_memory)
        flow.call(lambda: eventually(lambda: len(flow._arrivals) == len(voices)))
        assert [found.shape for found in pool.map(mel, voices)] == [(80, 40)] * len(voices)
        assert len(alive) <= fitting


class RoundingByShape:
    """A runner whose last bits depend on the shape of its call, as a GPU's do."""

    def __init__(self, runner):
        self.runner = runner

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def __call__(self, inputs, into):
        factor = 1 + 1e-8 * inputs["x"].shape[1]
        return {name: tensor.mul_(factor) for name, tensor in self.runner(inputs, into).items()}
