"""The text to speak, from a file or from a pipe that may still be filling."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cosyexport.errors import CosyExportError
from cosyexport.runtime.text.pieces import MAX_TEXT_CHARACTERS

READ_BYTES = 4096
MAX_BYTES = 4 * (MAX_TEXT_CHARACTERS + 1)  # in any Unicode encoding, with a byte order mark


def read_text_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return whole_text(file, str(path))
    except OSError as error:
        raise CosyExportError(f"{path}: cannot read the text ({error.strerror}). Check the path.") from error


def whole_text(source: IO[bytes], name: str) -> str:
    data = source.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise CosyExportError(f"{name} is over the limit of {MAX_TEXT_CHARACTERS} characters. Send it in parts.")
    try:
        return _decoder(json.detect_encoding(data)).decode(data, final=True).strip()  # UTF-8, -16 or -32
    except UnicodeDecodeError as error:
        raise _not_utf8(name) from error


def arriving_text(source: IO[bytes], name: str) -> Iterator[str]:
    """Pieces as soon as they come, whole lines or not."""
    # Unbuffered: a buffered read waits for more, and its lock aborts Python if a thread still holds it at exit.
    raw, decoder = getattr(source, "raw", source), _decoder("utf-8-sig")
    try:
        while data := raw.read(READ_BYTES):
            yield decoder.decode(data)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise _not_utf8(name) from error


def _decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)


def _not_utf8(name: str) -> CosyExportError:
    return CosyExportError(f"{name} is not UTF-8 text. Convert it, for example with `iconv -f GBK -t UTF-8`.")
