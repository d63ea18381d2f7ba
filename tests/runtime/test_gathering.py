"""The flow's wait for a fuller batch, on a simulated clock."""

import time
from types import SimpleNamespace

import pytest

from cosyexport.runtime.acoustic.gathering import LONGEST_WAIT_S, Gathering
from cosyexport.runtime.pipeline import Pipeline
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.talker.sequence import Generation, Sequence


def new_streams(count):
    return [Playback(live=True) for _ in range(count)]


@pytest.mark.parametrize(("rows", "jobs", "waits"), [(10, 6, True), (10, 7, False), (10, 0, False), (2, 1, False)])
def test_only_a_thin_batch_waits_and_only_for_a_busy_talker(rows, jobs, waits):
    assert Gathering(lambda: rows).waits(new_streams(jobs), 1.0) == waits


def test_the_wait_ends_in_time_and_the_next_batch_has_its_own():
    gathering = Gathering(lambda: 10)
    for start in 1.0, 2.0:
        streams = new_streams(2)
        waits = [gathering.waits(streams, start + share * LONGEST_WAIT_S) for share in (0, 0.9, 1.1)]
        assert waits == [True, True, False]


def test_a_first_chunk_that_is_left_over_does_not_wait_again():
    gathering, streams = Gathering(lambda: 10), new_streams(2)
    assert [gathering.waits(streams, now) for now in (1.0, 2.0)] == [True, False]
    assert not gathering.waits(streams[1:], 2.0)


def test_the_pieces_that_a_long_text_has_ahead_do_not_count():
    generations = [Generation(Sequence((0,), 1.0, 9), [0], 5, 5) for _ in range(8)]
    pipeline = SimpleNamespace(talker_worker=SimpleNamespace(jobs=generations))
    assert Pipeline._talking(pipeline) == 0
    generations[0].finish()  # so that reading does not block
    generations[0].read(5)
    assert Pipeline._talking(pipeline) == 1


def test_nobody_waits_while_a_listener_is_about_to_run_dry():
    streams = new_streams(2)
    streams[0].played(1.0)
    assert Gathering(lambda: 10).waits(streams, time.monotonic())
    assert not Gathering(lambda: 10).waits(streams, streams[0].dry_at - 0.4)
