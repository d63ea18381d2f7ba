"""SRT and WebVTT files, with one cue for each piece of the text."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path

from cosyexport.errors import CosyExportError
from cosyexport.files import saving

SUFFIXES = ".srt", ".vtt"

_UNSPOKEN_TAG = re.compile(r"</?(?:strong|laughter)>|<\|\w+\|>")


@contextmanager
def subtitle_writer(path: Path | None) -> Iterator[Callable[[Sequence[str], Sequence[float]], object]]:
    """Yields `write(texts, seconds)`. A bad path is refused at once, and the file appears when the block succeeds."""
    if path is None:
        yield lambda texts, seconds: None
        return
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise CosyExportError(f"--subtitles {path} names no format. End it in {' or '.join(SUFFIXES)}.")
    with saving(path) as draft:
        yield lambda texts, seconds: draft.write_text(subtitles(texts, seconds, suffix), encoding="utf-8")


def subtitles(texts: Sequence[str], seconds: Sequence[float], suffix: str) -> str:
    """`seconds` is how long each text lasts. They follow each other without a gap."""
    is_vtt = suffix == ".vtt"
    cues = ["WEBVTT\n"] if is_vtt else []
    times = pairwise(_timestamp(at, "." if is_vtt else ",") for at in accumulate(seconds, initial=0.0))
    for number, (text, (start, end)) in enumerate(zip(texts, times, strict=True), 1):
        line = " ".join(_UNSPOKEN_TAG.sub("", text).split())
        line = html.escape(line, quote=False) if is_vtt else line.replace("-->", "→")  # SRT has no escapes
        cues.append(f"{number}\n{start} --> {end}\n{line}\n")
    return "\n".join(cues) + "\n"


def _timestamp(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
