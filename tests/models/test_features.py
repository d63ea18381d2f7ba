import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cosyexport.checkpoint.config.dims import MelDims
from cosyexport.models.features import flow_mel, kaldi_fbank, resample, whisper_mel

MEL = MelDims(sample_rate=24000, bins=80, fft_size=1920, window=1920, hop=480, low_hz=0, high_hz=12000)
FEATURES = {
    "wave_16k": lambda wave: resample(wave, 24000, 16000),
    "mel": lambda wave: flow_mel(wave, MEL),
    "whisper_mel": lambda wave: whisper_mel(resample(wave, 24000, 16000)),
    "fbank": lambda wave: kaldi_fbank(resample(wave, 24000, 16000)),
}


def tone(hz, rate, samples):
    return torch.sin(2 * math.pi * hz * torch.arange(samples, dtype=torch.float64) / rate).float()


@pytest.mark.parametrize("name", FEATURES)
def test_features_match_the_original(golden, name):
    actual, expected = FEATURES[name](golden["frontend.pcm_24k"] / 32768), golden[f"frontend.{name}"].squeeze(0)
    assert actual.shape == expected.shape
    assert (actual - expected).norm() / expected.norm() < 1e-4


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 44101, 48000, 95999])
def test_resampling_keeps_a_tone(rate):
    actual = resample(tone(440, rate, rate), rate, 24000)
    torch.testing.assert_close(actual[100:-100], tone(440, 24000, 24000)[100:-100], atol=2e-3, rtol=0)


def test_resampling_removes_what_would_alias():
    assert resample(tone(15000, 48000, 48000), 48000, 16000)[100:-100].abs().max() < 1e-2


@given(st.integers(0, 3000), st.integers(4000, 96000))
def test_resampling_keeps_the_duration(samples, rate):
    assert len(resample(torch.ones(samples), rate, 16000)) == math.ceil(samples * 16000 / rate)
