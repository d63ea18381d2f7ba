"""Chunks of samples into the bytes of an audio file, whole or as they come."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterable, Iterator

import numpy as np
import soundfile

from cosyexport.runtime.voices.audio import BLOCK_FRAMES, FORMATS, pcm16

MEDIA_TYPES = {"wav": "audio/wav", "pcm": "audio/pcm", "flac": "audio/flac", "mp3": "audio/mpeg", "opus": "audio/ogg"}
UNKNOWN_SIZE = 0xFFFFFFFF
# A streamed MP3 has no header with its length, which decoders then work out from the bit rate.
CONSTANT_RATE = {"bitrate_mode": "CONSTANT", "compression_level": 0.4}


class _Tail:
    """A file whose bytes are taken away as they are written. Encoders go back to fill in lengths: that is dropped."""

    def __init__(self) -> None:
        self._fresh = bytearray()
        self._position = self._end = 0

    def write(self, data: bytes) -> int:
        self._fresh += data[self._end - self._position :]
        self._position += len(data)
        self._end = max(self._end, self._position)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._end}[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def take(self) -> bytes:
        taken, self._fresh = bytes(self._fresh), bytearray()
        return taken


def encode_whole(chunks: Iterable[np.ndarray], name: str, rate: int) -> bytes:
    file = io.BytesIO()
    with _open(file, name, rate) as sound:
        for chunk in chunks:
            _write(sound, chunk)
    return file.getvalue()


def encode_live(chunks: Iterable[np.ndarray], name: str, rate: int) -> Iterator[bytes]:
    """Nothing comes before the first chunk, and no part is empty."""
    if name not in ("pcm", "wav"):
        yield from filter(None, _compressed(chunks, name, rate))
        return
    header = _endless_wav_header(rate) if name == "wav" else b""
    for chunk in chunks:
        yield header + pcm16(chunk)
        header = b""


def _compressed(chunks: Iterable[np.ndarray], name: str, rate: int) -> Iterator[bytes]:
    tail = _Tail()
    with _open(tail, name, rate, **(CONSTANT_RATE if name == "mp3" else {})) as sound:
        for chunk in chunks:
            _write(sound, chunk)
            yield tail.take()
    yield tail.take()


def _open(file: io.BytesIO | _Tail, name: str, rate: int, **options: object) -> soundfile.SoundFile:
    container, codec = FORMATS[f".{name}"]
    endian = "LITTLE" if name == "pcm" else None
    return soundfile.SoundFile(file, "w", rate, 1, codec, endian, container, **options)


def _write(sound: soundfile.SoundFile, chunk: np.ndarray) -> None:
    for start in range(0, len(chunk), BLOCK_FRAMES):
        sound.write(np.frombuffer(pcm16(chunk[start : start + BLOCK_FRAMES]), "<i2"))


def _endless_wav_header(rate: int) -> bytes:
    mono_pcm16 = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    size = struct.pack("<I", UNKNOWN_SIZE)
    return b"RIFF" + size + b"WAVEfmt " + mono_pcm16 + b"data" + size
