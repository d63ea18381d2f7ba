"""Who gets the talker's next free row, on a simulated clock."""

import itertools
import math
from types import SimpleNamespace

import pytest
from voices import TEXT, exactly, flow_voice

from cosyexport.runtime.playback import Playback
from cosyexport.runtime.talker.sequence import Generation, Sequence
from cosyexport.runtime.talker.waiting_line import RETURN_S, WaitingLine

NOW = 100.0


def generation(waited_s=0, live=True, in_hand_s=-math.inf, spoken=()):
    playback = Playback(live)
    playback.waiting_since = NOW - waited_s
    playback.dry_at = NOW + in_hand_s
    return Generation(Sequence((0,), 1.0, 9, playback=playback, spoken=list(spoken)), [0], 5, 5)


def batch(taken):
    return SimpleNamespace(generations=range(taken), max_rows=16, spare_rows=0)


def test_listeners_go_first_and_nobody_waits_behind_those_who_came_much_later():
    expected = [
        generation(spoken=[1]),
        generation(in_hand_s=0.2),
        generation(in_hand_s=1.5),
        generation(waited_s=9),
        generation(waited_s=5, live=False),
        generation(waited_s=1),
        generation(waited_s=1, live=False),
        generation(in_hand_s=30),
    ]
    assert WaitingLine().ordered(expected[::-1], NOW) == expected


@pytest.mark.parametrize(("returning", "for_new"), [(0, 16), (2, 14), (20, 12)])
def test_a_few_rows_are_kept_for_streams_that_wait_for_text(returning, for_new):
    line = WaitingLine()
    for _ in range(returning):
        line.will_return(generation(), NOW)
    assert sum(line.has_row_for(generation(), batch(taken), NOW) for taken in range(17)) == for_new
    assert line.has_row_for(generation(spoken=[1]), batch(15), NOW)


@pytest.mark.parametrize("how", ["returns", "ends", "runs dry"])
def test_a_row_is_kept_only_while_its_listener_hears_something(how):
    line, stream = WaitingLine(), generation(in_hand_s=3 * RETURN_S)
    line.will_return(stream, NOW)
    line.ordered([], NOW + 2 * RETURN_S)
    assert not line.has_row_for(generation(), batch(15), NOW)
    if how == "returns":
        line.admitted(stream)
    stream.sequence.playback.ended = how == "ends"
    line.ordered([], NOW + (4 if how == "runs dry" else 2) * RETURN_S)
    assert line.has_row_for(generation(), batch(15), NOW)


def test_a_burst_of_new_streams_takes_no_row_from_a_stream_of_arriving_text(tts, golden, monkeypatch):
    monkeypatch.setattr("cosyexport.runtime.talker.waiting_line.RETURN_S", 1e6)  # a CPU is slower than real time
    talker, voice = tts._pipeline.talker_worker, flow_voice(golden, 0)
    admit, refused = talker._admit, []

    def noting(generation):
        positions = admit(generation)
        if not positions:
            refused.append(generation.sequence.seed[0])
        return positions

    monkeypatch.setattr(talker, "_admit", noting)
    with tts.stream(iter(TEXT * 2), voice, seed=0, max_chunk=25, **exactly(150)) as playing:
        next(playing)
        burst = [tts.stream("Hi there.", voice, seed=1, **exactly(2000)) for _ in range(2 * talker.max_rows)]
        chunks = list(itertools.islice(playing, 2))
        for stream in burst:
            stream.close()
    assert len(chunks) == 2 and set(refused) == {1}
