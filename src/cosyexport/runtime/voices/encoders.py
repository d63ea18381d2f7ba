"""The two ONNX networks that listen to a recording: the speaker encoder and the speech tokenizer."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from torch import Tensor

from cosyexport.engines.onnx_runtime import CUDA_PROVIDER, LOG_ERRORS, has_cuda, new_session
from cosyexport.errors import CosyExportError
from cosyexport.models.features import ENCODER_RATE, HOP_SAMPLES, kaldi_fbank, whisper_mel
from cosyexport.progress import bar, log
from cosyexport.runtime.cuda_graphs import NO_CAPTURE
from cosyexport.runtime.voices.audio import MAX_PROMPT_SECONDS

SPEAKER_ENCODER = "speaker_encoder.onnx"
SPEECH_TOKENIZER = "speech_tokenizer.onnx"
TOKEN_SAMPLES = 4 * HOP_SAMPLES
MAX_PIECE_SAMPLES = int(MAX_PROMPT_SECONDS * ENCODER_RATE)
CUT_SEARCH_SAMPLES = 10 * ENCODER_RATE  # a piece ends at the quietest point of its last ten seconds
MIN_TAIL_SAMPLES = ENCODER_RATE
PAUSE_TOKENS = 4  # loudness is measured over this many tokens


class PromptEncoders:
    """Both take mono waves, (samples,) at 16 kHz. Each network is opened when it is first used."""

    def __init__(self, folder: Path, cuda_device: int | None) -> None:
        self._speaker = _Network(folder / SPEAKER_ENCODER, cuda_device)
        self._tokenizer = _Network(folder / SPEECH_TOKENIZER, cuda_device)

    def speaker(self, wave: Tensor) -> np.ndarray:
        return self._speaker(kaldi_fbank(wave)[None].numpy())

    def tokens(self, wave: Tensor) -> np.ndarray:
        pieces = list(_cut_at_pauses(wave))
        mels = (whisper_mel(piece)[None].numpy() for piece in (bar(pieces, "Listening") if pieces[1:] else pieces))
        return np.concatenate(
            [self._tokenizer(mel, np.array([mel.shape[2]], np.int32)) for mel in mels], dtype=np.int64
        )


def _cut_at_pauses(wave: Tensor) -> Iterator[Tensor]:
    """Pieces that fit the speech tokenizer. Cuts fall between tokens, so that the whole keeps its duration."""
    while len(wave) > MAX_PIECE_SAMPLES:
        start, end = MAX_PIECE_SAMPLES - CUT_SEARCH_SAMPLES, min(MAX_PIECE_SAMPLES, len(wave) - MIN_TAIL_SAMPLES)
        loudness = wave[start:end].square().unfold(0, PAUSE_TOKENS * TOKEN_SAMPLES, TOKEN_SAMPLES).sum(1)
        cut = start + (int(loudness.argmin()) + PAUSE_TOKENS // 2) * TOKEN_SAMPLES
        yield wave[:cut]
        wave = wave[cut:]
    yield wave


class _Network:
    def __init__(self, path: Path, cuda_device: int | None) -> None:
        self._path, self._cuda_device = path, cuda_device
        self._session: Any = None
        self._opening = threading.Lock()

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        """The first output, flat. Inputs go by position, as their names differ between releases."""
        try:
            with self._opening:
                self._session = self._session or _open_session(self._path, self._cuda_device)
            feed = {declared.name: value for declared, value in zip(self._session.get_inputs(), inputs, strict=True)}
            return self._session.run(None, feed)[0].ravel()
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CosyExportError(
                f"{self._path}: ONNX Runtime cannot run it ({error}). Export the bundle again from a whole checkpoint."
            ) from error


def _open_session(path: Path, cuda_device: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_ERRORS
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # leave the cores to running requests
    on_cuda = cuda_device is not None and has_cuda()
    with NO_CAPTURE if on_cuda else nullcontext():  # starting the CUDA provider waits for the whole device
        session = new_session(path, options, cuda_device if on_cuda else None)
    if on_cuda and CUDA_PROVIDER not in session.get_providers():
        log.warning("%s runs on the CPU: ONNX Runtime could not start CUDA. See `cosyexport doctor`.", path.name)
    return session
