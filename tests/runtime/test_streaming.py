"""Streams and windows: chunks join into what one whole run gives, at any length."""

import itertools
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from voices import TEXT, error, exactly, flow_voice

from cosyexport.artifacts.contents import Contents
from cosyexport.models.hift import noise_from_start
from cosyexport.runtime.acoustic.flow.task import FlowStream, FlowTask
from cosyexport.runtime.acoustic.render import Render
from cosyexport.runtime.acoustic.windows import WHOLE, Chunking, Planner, Window, never
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.talker.speech_tokens import reader_of

chunkings = st.builds(Chunking, st.integers(0, 60), st.integers(1, 60), st.integers(1, 150), st.booleans())


@pytest.fixture(scope="module")
def reference(fp32_bundle):
    return Contents.open(fp32_bundle).reference()


def plan(reference, max_frames, prompt, count, chunking, head_start=False, has_time=never):
    planner, read = Planner(reference.dims.flow, max_frames, prompt, head_start), reader_of(iter(range(count)))
    return list(planner.offline(read) if chunking is None else planner.streaming(read, chunking, has_time))


@settings(max_examples=600)
@given(st.integers(25, 300), st.integers(0, 200), st.integers(1, 700), st.none() | chunkings)
def test_windows_cover_every_token_once_and_fit(reference, room, prompt, count, chunking):
    windows = plan(reference, 2 * (room + prompt), prompt, count, chunking)
    assert [token for w in windows for token in range(w.keep_from, w.keep_to)] == list(range(count))
    assert [w.last for w in windows] == [False] * (len(windows) - 1) + [True]
    for number, w in enumerate(windows):
        assert 0 <= w.start <= w.keep_from < w.keep_to <= w.end <= w.start + room
        assert w.tokens == list(range(w.start, min(w.end + 3, count)))
        if chunking and not w.last and not (number == 0 and chunking.early_first_chunk):
            assert (prompt + w.end) % 25 == 0
        if chunking and chunking.left_context and room >= 25 + chunking.left_context:
            assert w.start == max(0, w.keep_from - chunking.left_context)
    assert len(windows) == 1 or chunking or count > room


@settings(max_examples=300)
@given(st.integers(25, 300), st.integers(0, 200), st.integers(1, 700), st.integers(1, 60), st.integers(1, 150))
def test_with_all_context_a_token_has_one_window_start_whatever_the_chunks(reference, room, prompt, count, first, most):
    def starts(chunking):
        windows = plan(reference, 2 * (room + prompt), prompt, count, chunking)
        return [w.start for w in windows for _ in range(w.keep_from, w.keep_to)]

    assert starts(Chunking(0, first, most)) == starts(WHOLE)
    assert count > room or set(starts(WHOLE)) == {0}


def test_default_chunks_are_the_originals(reference):
    assert [w.keep_to for w in plan(reference, 3000, 18, 400, Chunking())] == [32, 82, 182, 282, 382, 400]
    assert [w.keep_to for w in plan(reference, 3000, 18, 90, Chunking(25, 8, 100, True))] == [8, 32, 82, 90]


def test_a_listener_with_time_in_hand_skips_to_the_largest_chunks(reference):
    def ends(chunking, most_times):
        windows = plan(reference, 3000, 18, 300, chunking, has_time=lambda times: times <= most_times)
        return [w.keep_to for w in windows]

    assert ends(Chunking(), 100 / 32) == [32, 132, 232, 300]
    assert ends(Chunking(), 3) == [32, 82, 182, 282, 300]
    assert ends(Chunking(max_chunk=400), 100) == [32, 132, 300]
    for chosen in Chunking(left_context=25), Chunking(first_chunk=25), Chunking(early_first_chunk=True):
        assert ends(chosen, 100) == ends(chosen, 0)


@settings(max_examples=300)
@given(st.integers(25, 300), st.integers(0, 200), st.integers(1, 700), st.integers(1, 150), st.randoms())
def test_skipping_sizes_moves_no_windows_start(reference, room, prompt, count, most, random):
    sizes = reference, 2 * (room + prompt), prompt, count
    windows = plan(*sizes, Chunking(max_chunk=most), has_time=lambda _: random.random() < 0.5)
    starts = [(token, w.start) for w in windows for token in range(w.keep_from, w.keep_to)]
    assert starts == [(token, w.start) for w in plan(*sizes, WHOLE) for token in range(w.keep_from, w.keep_to)]
    assert all(w.end - w.start <= room for w in windows)


def test_a_listener_has_time_if_its_audio_outlasts_the_wait_with_a_margin(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 10.0)
    playback = Playback(live=True)
    monkeypatch.setattr(time, "monotonic", lambda: 10.2)
    assert not playback.has_time(1)
    playback.played(1.0)
    assert playback.has_time(3)
    assert not playback.has_time(4)


@pytest.mark.parametrize(("backlog", "chunks"), [(0, 3), (2, 2)])
def test_only_a_busy_machine_skips_sizes(tts, golden, monkeypatch, backlog, chunks):
    voice, request = flow_voice(golden, 0), {"seed": 0, **exactly(120)}
    whole = tts.vocode(tts.mel(tts.tokens(TEXT, voice, **request), voice, streaming=True))
    monkeypatch.setattr(Playback, "has_time", lambda self, times: True)
    monkeypatch.setattr(tts._pipeline, "_backlog", lambda: backlog)
    parts = list(tts.stream(TEXT, voice, **request))
    assert len(parts) == chunks
    assert error(np.concatenate(parts), whole) < 1e-2


def test_text_that_is_still_arriving_skips_none(tts, golden, monkeypatch):
    monkeypatch.setattr(Playback, "has_time", lambda self, times: True)
    monkeypatch.setattr(tts._pipeline, "_backlog", lambda: 2)
    assert len(list(tts.stream(iter([TEXT]), flow_voice(golden, 0), seed=0, **exactly(120)))) == 3


@settings(max_examples=300)
@given(st.integers(25, 300), st.integers(0, 200), st.integers(1, 300), st.integers(0, 60))
def test_a_head_start_only_cuts_the_first_window_at_a_border(reference, room, prompt, count, left_context):
    plain, early = (plan(reference, 2 * (room + prompt), prompt, count, Chunking(left_context), on) for on in (0, 1))
    border = -(prompt + 5) % 25 + 5
    if early == plain:
        assert border >= 25 or count < border + 3 or room < 50
    else:
        assert early[0] == Window(0, 0, border, border, list(range(border + 3)), True, False, True, True)
        assert early[1:] == [replace(plain[0], keep_from=border), *plain[1:]]
    for window, following in itertools.pairwise(early):  # a last window may turn out to fit whole
        assert window.continued == (window.start == following.start) or (following.last and following.start == 0)
    assert not early[-1].continued


@settings(max_examples=10)
@given(st.integers(0, 60), st.integers(1, 110), st.integers(1, 60), st.integers(1, 100))
def test_the_default_stream_is_the_whole_masked_run(tts, golden, prompt, count, first, most):
    voice, request = flow_voice(golden, prompt), {"seed": count, **exactly(count)}
    chunks = list(tts.stream(TEXT, voice, first_chunk=first, max_chunk=most, **request))
    whole = tts.vocode(tts.mel(tts.tokens(TEXT, voice, **request), voice, streaming=True))
    assert all(len(chunk) for chunk in chunks) and len(whole) == 960 * count
    assert error(np.concatenate(chunks), whole) < 1e-2


def test_that_holds_beyond_the_profile_too(tts, golden):
    voice, request = flow_voice(golden, 150), {"seed": 0, **exactly(230)}
    joined = np.concatenate(list(tts.stream(TEXT, voice, **request)))
    assert error(joined, tts.vocode(tts.mel(tts.tokens(TEXT, voice, **request), voice, streaming=True))) < 1e-2


def reference_window(reference, voice, tokens, start, end):
    """The mel of tokens [start, end), with noise and chunk borders at their absolute positions."""
    prompt = len(voice.tokens)
    positions = torch.cat([torch.arange(2 * prompt), torch.arange(2 * (prompt + start), 2 * (prompt + end))])
    seen = torch.tensor([*voice.tokens, *tokens[start : end + 3]])
    return reference.flow(seen, torch.tensor(voice.mel), torch.tensor(voice.speaker), True, positions)


def test_a_stream_with_a_window_is_the_reference_on_the_same_windows(tts, golden, reference):
    voice, request = flow_voice(golden), {"seed": 5, **exactly(120)}
    tokens = tts.tokens(TEXT, voice, **request).tolist()
    spans = (0, 0, 32), (7, 32, 82), (57, 82, 120)
    mel = torch.cat([reference_window(reference, voice, tokens, a, c)[:, 2 * (b - a) :] for a, b, c in spans], dim=1)
    expected = reference.hift(mel[None], noise_from_start(reference.dims.vocoder, 240).flatten(1, 2))[0]
    assert error(np.concatenate(list(tts.stream(TEXT, voice, left_context=25, **request))), expected) < 1e-2


def test_the_noise_starts_again_after_frame_15000(tts, golden):
    def mel(start):
        window = Window(start, start, start + 25, start + 25, list(range(28)), streaming=True, last=False)
        task = FlowTask(tts._dims.flow, FlowStream(flow_voice(golden, 25)), window, cached=False)
        tts._pipeline.flow_worker.submit(job := Render(Playback(), task))
        return job.result.result()

    assert np.array_equal(mel(7500 + 100), mel(100))
    assert error(mel(125), mel(100)) > 0.1


@settings(max_examples=8)
@given(st.integers(1, 1100))
def test_vocoder_windows_join_exactly(tts, golden, reference, frames):
    mel = golden["frontend.mel"].repeat(1, 1, 11)[:, :, :frames]
    expected = reference.hift(mel, noise_from_start(reference.dims.vocoder, frames).flatten(1, 2))[0]
    assert error(tts.vocode(mel[0]), expected) < 1e-2


def test_given_noise_follows_its_samples_through_windows(tts, golden, reference):
    mel, noise = golden["frontend.mel"].repeat(1, 1, 6), torch.rand(1, 600 * 480, 9, generator=torch.manual_seed(0))
    assert error(tts.vocode(mel[0], noise[0]), reference.hift(mel, noise)[0]) < 1e-2


def test_5000_tokens_go_through_500_frames(tts, golden):
    voice = flow_voice(golden)
    mel = tts.mel(np.random.default_rng(0).integers(0, 6561, 5000), voice)
    assert mel.shape == (80, 10000)
    assert tts.vocode(mel).shape == (5000 * 960,)
    assert sum(map(len, tts.stream(TEXT, voice, seed=0, left_context=25, **exactly(5000)))) == 5000 * 960


def test_long_speech_is_its_stages_too(tts, golden):
    voice, request = flow_voice(golden), {"seed": 1, **exactly(500)}
    expected = tts.vocode(tts.mel(tts.tokens(TEXT, voice, **request), voice))
    assert error(tts.speak(TEXT, voice, **request), expected) < 1e-2


def test_an_offline_window_continues_the_mel_before_it(tts, golden, reference):
    voice, tokens = flow_voice(golden, 150), np.arange(160) * 37
    mel = torch.from_numpy(tts.mel(tokens, voice))  # windows [0, 100) and [50, 150): 25 overlap, 25 of context
    prompt = torch.cat([torch.tensor(voice.mel), mel[:, 100:150]], dim=1)
    positions = torch.cat([torch.arange(300), torch.arange(400, 600)])
    seen = torch.tensor([*voice.tokens, *tokens[50:153]])
    expected = reference.flow(seen, prompt, torch.tensor(voice.speaker), False, positions)
    assert error(mel[:, 150:250], expected[:, :100]) < 1e-4


def test_a_stream_keeps_the_same_state_however_long_it_is(tts, golden, monkeypatch):
    vocoder, kept = tts._pipeline.vocoder_worker.vocoder, []
    advance = vocoder._advance
    monkeypatch.setattr(
        vocoder, "_advance", lambda s, *a: (kept.append(sum(mel.shape[1] for mel in s.mels)), advance(s, *a))[1]
    )
    stream = tts.stream(TEXT, flow_voice(golden), seed=0, first_chunk=25, left_context=25, **exactly(800))
    assert len(list(stream)) == len(kept) == 10
    assert len(set(kept[2:-1])) == 1


def test_audio_comes_before_the_text_has_ended(tts, golden):
    heard = threading.Event()

    def text():
        yield "The first words are here, and "
        assert heard.wait(60)
        yield "the rest follow."

    stream = tts.stream(text(), flow_voice(golden), seed=0, **exactly(120))
    first = next(stream)
    heard.set()
    assert sum(map(len, itertools.chain([first], stream))) == 120 * 960
