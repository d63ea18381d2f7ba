import itertools
from dataclasses import replace

import pytest

from cosyexport.profiles.rungs import BF16, FP16, FP16_GUARDED, FP32, FP32_SPLIT, ErrorLimits, Rung
from cosyexport.validators.checks import tolerance


@pytest.mark.parametrize(
    ("rung", "quantity", "conditions", "name", "limit"),
    [
        (FP16, "mel", {}, "fp16", 5e-3),
        (FP16, "mel", {"tf32": True}, "fp16", 5e-3),
        (FP16_GUARDED, "logits", {"hot": True, "blocks": 24}, "fp16, hot", 1e-2),
        (FP16, "logits", {"blocks": 24}, "fp16, full size", 1e-2),
        (FP16, "audio", {"hot": True}, "fp16, audio", 1e-2),
        (FP16, "waveform", {}, "fp16, from mel", 3e-2),
        (BF16, "logits", {"hot": True, "blocks": 24}, "bf16", 3e-2),
        (FP32, "mel", {"blocks": 24}, "float32", 1e-4),
        (FP32, "mel", {"hot": True}, "float32, hot", 1e-3),
        (FP32, "audio", {"hot": True}, "float32", 1e-4),
        (FP32_SPLIT, "audio", {"tf32": True}, "float32, TF32", 2e-3),
        (FP32, "waveform", {"tf32": True}, "float32, from mel", 1e-2),
        (FP32_SPLIT, "pitch", {"tf32": True}, "pitch", 1e-4),
        (FP32, "source", {}, "source", 2e-3),
    ],
)
def test_each_rung_has_its_published_tolerances(rung, quantity, conditions, name, limit):
    found = tolerance(quantity, rung, **{"tf32": False} | conditions)
    assert (found.name, found.limit) == (name, limit)


def test_a_new_rung_must_state_its_tolerances_and_is_judged_by_them_alone():
    with pytest.raises(TypeError, match="limits"):
        Rung(name="new", dtype="float16", compute="float16", safe_peak=448.0, oldest_card=(8, 9))
    rung = replace(FP16, name="new", limits=ErrorLimits("new", usual=7e-4, waveform=7e-4))
    for quantity, hot, blocks in itertools.product(("mel", "audio", "waveform"), (False, True), (2, 24)):
        assert tolerance(quantity, rung, tf32=True, hot=hot, blocks=blocks).limit == 7e-4


def test_a_rung_knows_its_range_and_its_cards():
    assert [rung.holds(1e5) for rung in (FP16, FP16_GUARDED, BF16, FP32)] == [False, True, True, True]
    assert [rung.runs_on((7, 5)) for rung in (FP16, FP16_GUARDED, BF16, FP32)] == [True, True, False, True]
    assert BF16.runs_on((8, 0))
