"""The flow's wait for a fuller batch, on a simulated clock."""

import time

import pytest

from cosyexport.runtime.acoustic.gathering import LONGEST_WAIT_S, Gathering
from cosyexport.runtime.playback import Playback


def new_streams(count):
    return [Playback(live=True) for _ in range(count)]


@pytest.mark.parametrize(("rows", "jobs", "waits"), [(10, 6, True), (10, 7, False), (10, 0, False), (2, 1, False)])
def test_only_a_thin_batch_waits_and_only_for_a_busy_talker(rows, jobs, waits):
    assert Gathering(lambda: rows).waits(new_streams(jobs), 1.0) == waits


def test_the_wait_ends_in_time_and_the_next_batch_has_its_own():
    gathering, streams = Gathering(lambda: 10), new_streams(2)
    moments = [1.0 + share * LONGEST_WAIT_S for share in (0, 0.9, 1.1, 1.2, 2.1, 2.3)]
    assert [gathering.waits(streams, now) for now in moments] == [True, True, False, True, True, False]


def test_nobody_waits_while_a_listener_is_about_to_run_dry():
    streams = new_streams(2)
    streams[0].played(1.0)
    assert Gathering(lambda: 10).waits(streams, time.monotonic())
    assert not Gathering(lambda: 10).waits(streams, streams[0].dry_at - 0.4)
