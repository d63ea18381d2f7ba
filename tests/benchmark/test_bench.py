import json
import time

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode
from user_commands import refused, run

from cosyexport.artifacts.contents import Contents
from cosyexport.benchmark import fixed as bench
from cosyexport.benchmark.clients import Chunk, chunks_of, measure_load
from cosyexport.benchmark.roofline import Ceilings
from cosyexport.cli.benchmarking import _lines
from cosyexport.models import as_graphs


@pytest.mark.slow
def test_bench_reports_what_it_measured_and_nothing_else(fp32_bundle, monkeypatch):
    monkeypatch.setattr(bench, "SPEECH_TOKENS", 30)
    results = json.loads(run("bench", fp32_bundle, "-c", 1, "-c", 2, "--rounds", 1, "--json", "--device", "cpu").stdout)
    measured = {name for name, value in results["headline"].items() if value}
    assert measured == {
        "estimator_500_ms",
        "vocoder_500_ms",
        "talker_ms_per_token",
        "rtf",
        "first_audio_ms",
        "first_sound_ms",
    }
    assert results["bundle"]["passes"] == 20
    assert results["workload"]["voice_tokens"] == 100 and results["workload"]["text_tokens"] == 40
    assert all(min(stage.values()) > 0 for stage in results["stages"].values())
    assert [(load["mode"], load["concurrency"]) for load in results["loads"]][1:3] == [("streaming", 2), ("offline", 1)]
    assert "unrepresentative" in "\n".join(_lines(results))


def test_bad_options():
    assert "--rounds" in refused("bench", "bundle", "--rounds", 0)


@pytest.mark.parametrize(("seconds", "underruns"), [(100.0, 0), (1e-4, 2 * 3 * 2)])
def test_a_chunk_that_comes_after_the_last_has_played_is_an_underrun(seconds, underruns):
    def request(number):
        for _ in range(3):
            time.sleep(0.01)
            yield Chunk(seconds)

    load = measure_load(request, "streaming", concurrency=3, rounds=2)
    assert load.underruns == underruns
    assert 10 <= load.first_audio_p50_ms <= load.first_audio_p95_ms
    assert 0 < load.audio_per_s <= 3 * seconds / 0.01


def test_the_first_sound_comes_after_the_silence_has_been_played():
    audio = np.concatenate([np.zeros(9000), np.resize([0.1, -0.1], 3000), np.zeros(6000)])
    load = measure_load(lambda _: chunks_of(np.split(audio, 3), 1000), "streaming", concurrency=1, rounds=1)
    assert load.first_sound_p50_ms - load.first_audio_p50_ms == pytest.approx(9000)


@pytest.mark.slow
def test_the_floors_count_the_products_that_the_reference_does(fp32_bundle):
    contents = Contents.open(fp32_bundle)
    reference, ceilings = contents.reference(), Ceilings(bytes_per_s=1e3, flops=1e3, weight_bytes=1)
    sample = next(sample.tensors for sample in contents.cases.samples("vocoder") if sample.tensors["lengths"] == 67)
    with FlopCounterMode(display=False) as counter:
        as_graphs.vocoder(reference, sample["mel"], sample["source"], sample["lengths"])
    assert 0.8 < ceilings.vocoder_ms(contents.dims, 67) / counter.get_total_flops() <= 1
    read = (weight for name, weight in reference.talker.named_parameters() if weight.ndim == 2 and "embed" not in name)
    assert ceilings.talker_ms(contents.dims) == sum(weight.numel() for weight in read)
