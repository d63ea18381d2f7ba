"""A long text's pieces share the talker's steps, and get the tokens that they would get one by one."""

from contextlib import ExitStack

import numpy as np
import pytest
from voices import exactly, flow_voice

from cosyexport import CutOffWarning
from cosyexport.runtime.request import Sampling
from cosyexport.runtime.talker.padded_batch import PaddedBatch

SENTENCE = "Sentence {} is well over sixty tokens long for a tokenizer of single bytes, and so it ends a piece. "
TEXT = "".join(map(SENTENCE.format, "ABCDEFGHIJK"))


@pytest.fixture
def voice(golden):
    return flow_voice(golden)


@pytest.fixture
def rows(monkeypatch):
    """How many rows each of the talker's steps has had."""
    seen = []

    def launch(batch, launch=PaddedBatch.launch):
        seen.append(len(batch.generations))
        return launch(batch)

    monkeypatch.setattr(PaddedBatch, "launch", launch)
    return seen


def test_pieces_share_steps_and_keep_their_tokens(tts, voice, rows):
    together = tts.tokens(TEXT, voice, seed=3, **exactly(6))
    assert max(rows) == 8 and len(rows) <= 3 * 6 + 1  # groups of 1, 8 and 2
    rows.clear()
    with tts._admission.enter() as request:
        readers = tts._readers(tts._prompter(TEXT, voice, None, True), Sampling(3, 1.0, 6, 6), request, live=True)
        one_by_one = [token for read in readers for token in read(100)]
    assert rows == [1] * 11 * 6 and together.tolist() == one_by_one


def test_a_request_that_runs_alone_always_gets_the_same_batches(tts, voice, rows):
    options = {"seed": 1, "instruct": "A prefix that is not cached at first.", **exactly(3)}
    first = tts.speak(TEXT, voice, **options)
    first_rows = rows.copy()
    rows.clear()
    again = np.concatenate(list(tts.stream(TEXT, voice, offline=True, **options)))
    assert rows == first_rows and np.array_equal(first, again)


@pytest.mark.parametrize(("others", "most"), [(2, 4), (20, 1)])
def test_a_busy_machine_gives_each_request_its_share_of_rows(tts, voice, rows, others, most):
    with ExitStack() as stack:
        for _ in range(others):
            stack.enter_context(tts._admission.enter())
        tts.tokens(TEXT, voice, seed=0, **exactly(2))
    assert max(rows) == most


def test_pauses_keep_their_places_among_the_pieces(tts, voice):
    text = '<break time="1s"/>One.<break time="2s"/>Two.<break time="500ms"/>Three.<break time="3s"/>'
    with tts.stream(text, voice, seed=0, offline=True, **exactly(5)) as stream:
        list(stream)
    assert stream.piece_seconds == pytest.approx([1, 0.2, 2, 0.2, 0.5, 0.2, 3])


def test_each_piece_that_is_cut_off_is_counted(tts, voice):
    with pytest.warns(CutOffWarning, match="in 11 pieces"):
        tts.tokens(TEXT, voice, seed=0, max_tokens=2)


def test_closing_a_stream_ends_the_group_that_runs_ahead(tts, voice, monkeypatch):
    talker = tts._pipeline.talker_worker
    submitted = []

    def submit_only_the_first(*generations, submit=talker.submit):
        if not submitted:
            submit(*generations)
        submitted.extend(generations)

    monkeypatch.setattr(talker, "submit", submit_only_the_first)
    with tts.stream(TEXT, voice, seed=0, offline=True, **exactly(2)) as stream:
        next(stream)
        assert [generation.over for generation in submitted] == [True] + [False] * 8
    assert all(generation.over for generation in submitted)
