"""A recording's bytes to its samples, through PyAV. A header's length is never believed: all of it is decoded."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Generator, Iterator
from typing import IO, TYPE_CHECKING

import numpy as np

from cosyexport.errors import CosyExportError

if TYPE_CHECKING:
    import av

RECORDING_SUFFIXES = ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".aif", ".aiff"

# Recordings may come from a server's clients, so nothing in one may make FFmpeg open a file or an address.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,amr,aiff,caf,au,nistsphere,voc,ircam",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # a video or a cover is not decoded, not even to probe it
    "max_probe_packets": "1",  # searching a whole WAV for hidden surround sound takes ten times as long as reading it
    "max_size": "16384",  # bytes of WAV in a packet: smaller ones take longer to read, and larger ones to probe
}
# Here a packet that is not sound is a tag between two joined files, or half a sample at the end.
_UNFRAMED = "mp3", "aac", "wav"
_RIFF_SLACK_BYTES = 1024
# An Ogg file opens with one first page for each of its tracks.
_OGG_START = re.compile(rb"(?:OggS\0\x02\0{8}.{0,300}?(?=OggS))+", re.DOTALL)


def decoded_blocks(file: IO[bytes]) -> Generator[tuple[np.ndarray, int]]:
    """Mono float32 (samples,) and the rate, a block at a time. Every block has the rate of the first."""
    import av

    try:
        for frame in _at_one_rate(frame for part in _chained_files(file) for frame in _frames(part)):
            yield _mono(frame), frame.sample_rate
    except (av.FFmpegError, OSError) as error:
        raise CosyExportError(
            "cannot be decoded: it is damaged, or not a recording. Use a whole WAV, FLAC, MP3, Ogg, M4A or WebM file; "
            "`ffmpeg -i FILE voice.wav` converts other kinds."
        ) from error


def as_floats(samples: np.ndarray) -> np.ndarray:
    """Integers of any width, scaled to [-1, 1)."""
    half_range = 2.0 ** (8 * samples.itemsize - 1)
    scaled = samples.astype(np.float32)
    scaled *= np.float32(1 / half_range)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _chained_files(file: IO[bytes]) -> list[IO[bytes]]:
    """FFmpeg follows a chain of Ogg files only while the codec, the rate and the channels stay the same."""
    is_ogg = file.read(4) == b"OggS"
    file.seek(0)
    if not is_ogg:
        return [file]
    data = file.read()
    starts = sorted({0, *(match.start() for match in _OGG_START.finditer(data)), len(data)})
    return [io.BytesIO(data[start:end]) for start, end in itertools.pairwise(starts)]


def _outgrew_its_header(file: IO[bytes]) -> bool:
    """Whether a WAV goes on past its stated end, as when its recorder was killed.

    FFmpeg can ignore that length, but it then takes the tags at the end of a sound file for samples.
    """
    header = file.read(8)
    stated_end = 8 + int.from_bytes(header[4:], "little")
    outgrew = header[:4] == b"RIFF" and file.seek(0, io.SEEK_END) > stated_end + _RIFF_SLACK_BYTES
    if outgrew:
        file.seek(stated_end)
        outgrew = not file.read(5).lstrip(b"\0").upper().startswith((b"ID3", b"LIST"))
    file.seek(0)
    return outgrew


def _frames(file: IO[bytes]) -> Iterator[av.AudioFrame]:
    import av

    options = _OPTIONS | {"ignore_length": str(int(_outgrew_its_header(file)))}
    with av.open(file, "r", options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise CosyExportError("has no sound track. Use a recording of speech.")
        for packet in container.demux(container.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if container.format.name not in _UNFRAMED:
                    raise


def _at_one_rate(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Files that were joined may differ in rate."""
    import av

    first_rate = 0
    for (rate, *_), part in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        first_rate = first_rate or rate
        if rate == first_rate:
            yield from part
        else:
            resampler = av.AudioResampler(rate=first_rate)
            for frame in itertools.chain(part, [None]):
                yield from resampler.resample(frame)


def _mono(frame: av.AudioFrame) -> np.ndarray:
    channels = frame.to_ndarray()
    if not frame.format.is_planar:
        channels = channels.reshape(frame.samples, -1).T
    channels = channels.astype(np.float32, copy=False) if channels.dtype.kind == "f" else as_floats(channels)
    return channels[0] if len(channels) == 1 else np.ascontiguousarray(channels).mean(axis=0)
