"""A prompt encoder's engine, with the features that it needs computed on the same device."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import MelDims
from cosyexport.engines.runner import Runner, memory_errors
from cosyexport.errors import CosyExportError
from cosyexport.models import features
from cosyexport.models.features import ENCODER_RATE, resample_padded, resampled_length
from cosyexport.profiles.prompt_encoders import SPEAKER_ENCODER, SPEECH_TOKENIZER
from cosyexport.progress import log
from cosyexport.runtime.cuda_graphs import NO_CAPTURE, CudaGraphs, download, upload
from cosyexport.runtime.voices.audio import MAX_PROMPT_SECONDS
from cosyexport.runtime.worker import request_error

# Features are computed on a wave padded to one of these lengths, so that a few CUDA graphs and FFT plans serve all.
PADDED_SECONDS = 10.0, MAX_PROMPT_SECONDS
MIRRORED_SECONDS = 0.1  # more than any spectrogram reads past the end
CAPTURED_RATES = 48000, 44100, 32000, 24000, 22050, 16000  # Hz; at other rates the kernels are launched one by one
FALLBACK_COST = "ONNX Runtime runs it instead: on the CPU, each new recording then delays first audio by 0.1 s or more."

Encoded = dict[str, np.ndarray]


class EncoderEngine:
    """Safe to call from many threads. It has a thread and a CUDA stream of its own, so the two encoders overlap.

    The engine takes its memory when it is first needed. It runs at each recording's exact length, outside any CUDA
    graph; TensorRT launches its kernels without holding the GIL.
    """

    def __init__(self, open_runner: Callable[[], Runner], device: torch.device, mel: MelDims) -> None:
        self._open_runner = open_runner
        self._device = device
        self._mel = mel
        self._runner: Runner | None = None
        self._started: bool | None = None
        self._starting = threading.Lock()
        self._graphs = CudaGraphs(device.type == "cuda")
        self._thread = ThreadPoolExecutor(1, "cosyexport-voices", _take_own_stream, (device,))

    def submit(self, wave: Tensor, rate: int) -> Future[Encoded]:
        """A recording (samples,) of at most 30 s, on the host -> the engine's outputs."""
        return self._thread.submit(self._encode, wave, rate)

    def starts(self) -> bool:
        """Whether the engine could be opened. A card that has no room for it should cost speed, and no request."""
        with self._starting:
            if self._started is None:
                self._started = self._thread.submit(self._try_to_start).result()
            return self._started

    def warm_up(self) -> None:
        """Longest first, so that the memory of each CUDA graph fits in that of those before it."""
        for seconds in reversed(PADDED_SECONDS):
            for rate in CAPTURED_RATES:
                self.submit(torch.zeros(int(seconds * rate)), rate).result()

    def compute_features(self, rate: int, wave: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        """From a padded wave and its true length (). Nothing in it may depend on that length on the host."""
        raise NotImplementedError

    def run(self, runner: Runner, padded: tuple[Tensor, ...], samples: int, rate: int) -> dict[str, Tensor]:
        """Cut the features to the recording's length, and run the engine on them."""
        raise NotImplementedError

    def _encode(self, wave: Tensor, rate: int) -> Encoded:
        try:
            runner = self._opened_runner()
            seconds = next((limit for limit in PADDED_SECONDS if len(wave) <= limit * rate), MAX_PROMPT_SECONDS)
            padded = np.pad(wave.numpy(), (0, round((seconds + MIRRORED_SECONDS) * rate) - len(wave)))
            inputs = upload(padded, torch.float32, self._device), upload(len(wave), torch.int64, self._device)
            compute = partial(self.compute_features, rate)
            if rate in CAPTURED_RATES:
                computed = self._graphs(rate, compute, *inputs)
            else:
                with NO_CAPTURE:
                    computed = compute(*inputs)
            outputs = self.run(runner, computed, len(wave), rate)
            return {name: array.copy() for name, array in zip(outputs, download(*outputs.values()), strict=True)}
        except Exception as error:
            raise request_error(error) from error.__cause__

    def _try_to_start(self) -> bool:
        try:
            with memory_errors():
                self._opened_runner()
        except CosyExportError as error:
            log.warning("A prompt encoder's engine did not start. %s %s", error, FALLBACK_COST)
            return False
        return True

    def _opened_runner(self) -> Runner:
        """The first run loads the kernels. It is the longest, so that the engine's scratch memory is taken once."""
        if self._runner is None:
            with NO_CAPTURE:
                runner = self._open_runner()
                (given,) = runner.spec.inputs
                runner({given.name: torch.zeros(given.sized({"frames": runner.spec.longest("frames")}))})
            self._runner = runner
        return self._runner


class SpeakerEngine(EncoderEngine):
    """Gives `speaker` (192,)."""

    def compute_features(self, rate: int, wave: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        return (features.kaldi_fbank(*resample_padded(wave, samples, rate, ENCODER_RATE)),)

    def run(self, runner: Runner, padded: tuple[Tensor, ...], samples: int, rate: int) -> dict[str, Tensor]:
        (fbank,) = padded
        frames = features.kaldi_frames(resampled_length(samples, rate, ENCODER_RATE))
        return runner({"features": fbank[None, :frames]})


class TokenizerEngine(EncoderEngine):
    """Gives `tokens` (tokens,), their `unrounded` digits (8 * tokens,), and the flow's `mel` (80, frames)."""

    def compute_features(self, rate: int, wave: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        wide, _ = resample_padded(wave, samples, rate, self._mel.sample_rate)
        narrow = resample_padded(wave, samples, rate, ENCODER_RATE)
        return features.whisper_mel(*narrow), features.flow_mel(wide, self._mel)

    def run(self, runner: Runner, padded: tuple[Tensor, ...], samples: int, rate: int) -> dict[str, Tensor]:
        whisper_mel, flow_mel = padded
        frames = features.whisper_frames(resampled_length(samples, rate, ENCODER_RATE))
        mel_frames = resampled_length(samples, rate, self._mel.sample_rate) // self._mel.hop
        return runner({"features": whisper_mel[None, :, :frames]}) | {"mel": flow_mel[:, :mel_frames]}


ENGINE_CLASSES = {SPEAKER_ENCODER.name: SpeakerEngine, SPEECH_TOKENIZER.name: TokenizerEngine}


def _take_own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))  # a request's first audio waits for this work
