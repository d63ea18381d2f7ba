"""Admission by deadline, on a simulated clock and a machine of known speed."""

import random
from dataclasses import dataclass, field

import pytest

from cosyexport.runtime import playback as playback_module
from cosyexport.runtime.acoustic.deadlines import Deadlines
from cosyexport.runtime.playback import Playback

BATCH_FRAMES = 2048
OVERHEAD_FRAMES = 75  # a later window's left context, and the end of its prompt


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(playback_module, "time", clock := Clock())
    return clock


@dataclass(eq=False)
class Stream:
    """It is its own job. Its chunks last 1, 2 and then 4 seconds."""

    playback: Playback
    seconds: float
    chunks: list = field(default_factory=list)
    makes_audio = True

    @property
    def next_seconds(self):
        return min(2.0 ** len(self.chunks), 4.0) if self.playback.live else self.seconds

    @property
    def frames(self):
        return int(50 * self.next_seconds) + OVERHEAD_FRAMES


def serve(clock, streams, frame_s, order, ahead_s=float("inf")):
    """Returns the underruns. A reader takes a chunk only when it has less than `ahead_s` in hand."""
    deadlines, underruns = Deadlines(), 0
    deadlines.measured(100, 100 * frame_s)
    while active := [stream for stream in streams if not stream.playback.ended]:
        asking = [stream for stream in active if stream.playback.dry_at - clock.now < ahead_s]
        ordered, most = order(deadlines, asking, clock.now)
        batch = ordered[:1]
        for stream in ordered[1:]:
            if sum(each.frames for each in [*batch, stream]) <= min(most, BATCH_FRAMES):
                batch.append(stream)
        frames = sum(stream.frames for stream in batch)
        for stream in batch:
            deadlines.started(stream, stream.frames, clock.now)
        clock.now += frames * frame_s or 0.05
        deadlines.measured(frames, frames * frame_s)
        for stream in batch:
            underruns += stream.playback.has_begun and stream.playback.dry_at < clock.now
            stream.chunks.append(stream.next_seconds)
            stream.playback.played(stream.chunks[-1])
            stream.playback.ended = sum(stream.chunks) >= stream.seconds
        assert clock.now < 1e4
    return underruns


def by_deadline(deadlines, streams, now):
    return deadlines.order(streams, lambda stream: stream.frames, now)


def first_chunks_first(deadlines, streams, now):
    return sorted(streams, key=lambda stream: stream.playback.due), BATCH_FRAMES


def crowd(count, longest):
    lengths = random.Random(count)
    return [Stream(Playback(live=True), lengths.uniform(2, longest)) for _ in range(count)]


@pytest.mark.parametrize("frame_s", [5e-5, 4e-4, 2e-3])
@pytest.mark.parametrize(("longest", "ahead_s"), [(8, float("inf")), (60, 12)])
def test_past_capacity_new_streams_wait_and_no_listener_runs_dry(clock, frame_s, longest, ahead_s):
    count = int(0.02 / frame_s)
    assert serve(clock, crowd(count, longest), frame_s, first_chunks_first, ahead_s) > count / 4
    assert serve(clock, crowd(count, longest), frame_s, by_deadline, ahead_s) == 0


def test_the_restraint_costs_no_throughput(clock):
    serve(clock, crowd(200, 8), 1e-4, first_chunks_first)
    unrestrained = clock.now
    serve(clock, crowd(200, 8), 1e-4, by_deadline)
    assert clock.now - unrestrained == pytest.approx(unrestrained, rel=0.01)


def test_a_machine_slower_than_real_time_still_serves_everybody(clock):
    streams = [*crowd(3, 8), Stream(Playback(), 20)]
    serve(clock, streams, 0.05, by_deadline)
    assert all(sum(stream.chunks) >= stream.seconds for stream in streams)


def test_offline_work_waits_until_the_listeners_have_enough_in_hand(clock):
    streams = [*crowd(10, 30), Stream(Playback(), 50)]
    assert serve(clock, streams, 1e-3, by_deadline) == 0


def test_a_listener_that_waits_for_its_own_text_holds_nobody_up(clock):
    deadlines = Deadlines()
    deadlines.measured(100, 10.0)
    stalled, new = crowd(2, 8)
    deadlines.started(stalled, 100, clock.now)
    stalled.playback.played(1.0)
    assert by_deadline(deadlines, [new], clock.now)[0] == []
    clock.now += 1.1
    assert by_deadline(deadlines, [new], clock.now)[0] == [new]
