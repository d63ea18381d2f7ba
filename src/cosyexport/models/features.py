"""Resampling, and the three spectrograms that turn a recording into a voice. Waves are mono float32 in [-1, 1]."""

from __future__ import annotations

import math
from functools import cache
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cosyexport.checkpoint.config.dims import MelDims

ENCODER_RATE = 16000  # Hz, for both prompt encoders
FRAME_SAMPLES = 400  # 25 ms
HOP_SAMPLES = 160  # 10 ms
WHISPER_BINS = 128
WHISPER_RANGE = 8.0  # decades kept below the loudest bin
KALDI_BINS = 80
KALDI_FFT_SIZE = 512
KALDI_LOW_HZ = 20.0
KALDI_PREEMPHASIS = 0.97

SINC_ZERO_CROSSINGS = 6  # on each side
SINC_ROLLOFF = 0.99
RESAMPLE_BLOCK = 8192  # output samples
GPU_RESAMPLE_BLOCK = 2**17

SLANEY_KNEE_HZ = 1000.0  # the scale is linear below, logarithmic above
SLANEY_KNEE_MEL = 15.0
SLANEY_LOG_STEP = math.log(6.4) / 27

Count = TypeVar("Count", int, Tensor)


def resample(wave: Tensor, from_hz: int, to_hz: int) -> Tensor:
    """(samples,) -> (ceil(samples * to_hz / from_hz),), with torchaudio's default Hann-windowed sinc.

    Each output reads only its own taps. One strided convolution would need gigabytes at rates such as 44101 Hz.
    """
    if from_hz == to_hz or not len(wave):
        return wave
    divisor = math.gcd(from_hz, to_hz)
    down = from_hz // divisor
    up = to_hz // divisor
    kernels = _sinc_kernels(down, up, wave.device).to(wave)
    reach = kernels.shape[1] // 2
    windows = F.pad(wave, (reach, reach)).unfold(0, kernels.shape[1], 1)
    out = wave.new_empty(resampled_length(len(wave), from_hz, to_hz))
    block = GPU_RESAMPLE_BLOCK if wave.is_cuda else RESAMPLE_BLOCK
    for start in range(0, len(out), block):
        at = down * torch.arange(start, min(start + block, len(out)), device=wave.device)
        out[start : start + block] = (windows[at // up] * kernels[at % up]).sum(1)
    return out


def resampled_length(samples: Count, from_hz: int, to_hz: int) -> Count:
    return (samples * to_hz + from_hz - 1) // from_hz


def resample_padded(wave: Tensor, samples: Tensor, from_hz: int, to_hz: int) -> tuple[Tensor, Tensor]:
    """Resample a wave of `samples` () samples that is padded with zeros, and give its new length.

    The new padding mirrors the end, as the spectrograms' own does, so their leading frames are the unpadded wave's.
    """
    wave = resample(wave, from_hz, to_hz)
    samples = resampled_length(samples, from_hz, to_hz)
    at = torch.arange(len(wave), device=wave.device)
    return wave[torch.minimum(at, 2 * (samples - 1) - at).clamp(min=0)], samples


def _sinc_kernels(down: int, up: int, device: torch.device) -> Tensor:
    """(up, taps): row p interpolates at p / up of the way from one input sample to the next."""
    cutoff = SINC_ROLLOFF * min(up / down, 1.0)
    reach = math.ceil(SINC_ZERO_CROSSINGS / cutoff)
    phases = torch.arange(up, dtype=torch.float64, device=device) / up
    offsets = torch.arange(-reach, reach + 1, device=device) - phases[:, None]
    crossings = (offsets * cutoff).clamp(-SINC_ZERO_CROSSINGS, SINC_ZERO_CROSSINGS)
    return cutoff * torch.sinc(crossings) * torch.cos(crossings * math.pi / SINC_ZERO_CROSSINGS / 2) ** 2


def flow_mel(wave: Tensor, dims: MelDims) -> Tensor:
    """(samples,) at `dims.sample_rate` -> (bins, samples // hop): the log-magnitude mel that the flow predicts."""
    margin = (dims.fft_size - dims.hop) // 2
    padded = F.pad(wave[None], (margin, margin), mode="reflect")[0]
    window = torch.hann_window(dims.window, device=wave.device)
    spectrum = torch.stft(padded, dims.fft_size, dims.hop, dims.window, window, center=False, return_complex=True)
    filters = _flow_filters(dims, wave.device).to(wave)
    return (filters @ (spectrum.abs().square() + 1e-9).sqrt()).clamp(min=1e-5).log()


def whisper_mel(wave: Tensor, samples: Tensor | None = None) -> Tensor:
    """(samples,) at 16 kHz -> (128, samples // 160): the speech tokenizer's input.

    `samples` () is the true length of a wave from `resample_padded`.
    """
    window = torch.hann_window(FRAME_SAMPLES, device=wave.device)
    power = torch.stft(wave, FRAME_SAMPLES, HOP_SAMPLES, window=window, return_complex=True)[:, :-1].abs().square()
    filters = _whisper_filters(wave.device).to(wave)
    decades = (filters @ power).clamp(min=1e-10).log10()
    if samples is not None:
        is_padding = torch.arange(decades.shape[1], device=wave.device) >= whisper_frames(samples)
        decades = decades.masked_fill(is_padding, -math.inf)
    return (torch.maximum(decades, decades.max() - WHISPER_RANGE) + 4) / 4


def whisper_frames(samples: Count) -> Count:
    return samples // HOP_SAMPLES


def kaldi_fbank(wave: Tensor, samples: Tensor | None = None) -> Tensor:
    """(samples,) at 16 kHz -> (frames, 80), each bin's mean removed: the speaker encoder's input.

    `samples` () is the true length of a wave from `resample_padded`.
    """
    frames = wave.unfold(0, FRAME_SAMPLES, HOP_SAMPLES)
    frames = frames - frames.mean(1, keepdim=True)
    frames = frames - KALDI_PREEMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
    povey_window = torch.hann_window(FRAME_SAMPLES, periodic=False, device=wave.device) ** 0.85
    power = torch.fft.rfft(frames * povey_window, KALDI_FFT_SIZE).abs().square()
    energies = (power @ _kaldi_filters(wave.device).to(wave).T).clamp(min=torch.finfo(torch.float32).eps).log()
    if samples is None:
        return energies - energies.mean(0)
    count = kaldi_frames(samples)
    is_padding = torch.arange(len(energies), device=wave.device)[:, None] >= count
    return energies - energies.masked_fill(is_padding, 0).sum(0) / count


def kaldi_frames(samples: Count) -> Count:
    return (samples - FRAME_SAMPLES) // HOP_SAMPLES + 1


def filter_banks(dims: MelDims) -> dict[str, Tensor]:
    """The filters (bins, fft_size // 2 + 1) of each spectrogram, for runtimes that make their own."""
    cpu = torch.device("cpu")
    return {"mel": _flow_filters(dims, cpu), "whisper": _whisper_filters(cpu), "kaldi": _kaldi_filters(cpu)}


def _flow_filters(dims: MelDims, device: torch.device) -> Tensor:
    return _slaney_filters(dims.sample_rate, dims.fft_size, dims.bins, dims.low_hz, dims.high_hz, device)


def _whisper_filters(device: torch.device) -> Tensor:
    return _slaney_filters(ENCODER_RATE, FRAME_SAMPLES, WHISPER_BINS, 0.0, ENCODER_RATE / 2, device)


@cache  # never evicted: CUDA graphs hold the addresses of both kinds of filters
def _slaney_filters(rate: int, fft_size: int, bins: int, low_hz: float, high_hz: float, device: torch.device) -> Tensor:
    """(bins, fft_size // 2 + 1): triangles of equal area in hertz, as librosa makes them."""
    mels = torch.linspace(_slaney_mel(low_hz), _slaney_mel(high_hz), bins + 2, dtype=torch.float64)
    above_knee = torch.exp(SLANEY_LOG_STEP * (mels - SLANEY_KNEE_MEL))
    edges = SLANEY_KNEE_HZ * torch.where(mels < SLANEY_KNEE_MEL, mels / SLANEY_KNEE_MEL, above_knee)
    triangles = _triangles(edges, torch.fft.rfftfreq(fft_size, 1 / rate, dtype=torch.float64))
    return (triangles * 2 / (edges[2:] - edges[:-2])[:, None]).to(device)


def _slaney_mel(hz: float) -> float:
    ratio = hz / SLANEY_KNEE_HZ
    return ratio * SLANEY_KNEE_MEL if ratio < 1 else SLANEY_KNEE_MEL + math.log(ratio) / SLANEY_LOG_STEP


@cache
def _kaldi_filters(device: torch.device) -> Tensor:
    """(80, 257): triangles of equal height, straight on the mel scale (whose constant factor cancels)."""
    mels = torch.log1p(torch.fft.rfftfreq(KALDI_FFT_SIZE, 1 / ENCODER_RATE, dtype=torch.float64) / 700)
    edges = torch.linspace(math.log1p(KALDI_LOW_HZ / 700), float(mels[-1]), KALDI_BINS + 2, dtype=torch.float64)
    return _triangles(edges, mels).to(device)


def _triangles(edges: Tensor, points: Tensor) -> Tensor:
    """(bins + 2,), (points,) -> (bins, points): row i rises from edge i to 1 at edge i + 1, and ends at edge i + 2."""
    left, peak, right = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    return torch.minimum((points - left) / (peak - left), (right - points) / (right - peak)).clamp(min=0)
