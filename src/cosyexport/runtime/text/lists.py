"""List files: one utterance a row, as seed-tts-eval's `meta.lst` or as JSON lines."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cosyexport.errors import CosyExportError
from cosyexport.progress import log
from cosyexport.runtime.text.file_names import FileNames

ALIASES = {
    "id": "id name utt utt_id key filename",
    "text": "text target_text tts_text infer_text input",
    "voice": "voice prompt_wav prompt_audio ref_audio reference_wav reference_audio speaker spk_id",
    "voice_text": "voice_text prompt_text ref_text reference_text transcript",
    "instruct": "instruct instruction instructions instruct_text",
    "seed": "seed",
    "speed": "speed",
    "truth": "truth ground_truth gt_wav infer_wav target_wav target_audio",
}
COLUMNS = {
    2: ("id", "text"),
    3: ("id", "text", "voice"),
    4: ("id", "voice_text", "voice", "text"),
    5: ("id", "voice_text", "voice", "text", "truth"),
}
LAYOUT = "id|voice text|voice|text"

_KNOWN_KEYS = {alias for aliases in ALIASES.values() for alias in aliases.split()}
_SEPARATOR = re.compile(r"<\|\w+\|>|(\|)")  # the bars of <|endofprompt|> separate nothing
_FILE_SUFFIX = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a|aac|aiff?|webm|safetensors)\Z", re.IGNORECASE)
_NO_ROW = re.compile(r"[|\s]*$|#(\s|[^|]*$)|//|```")  # blank, a comment or a Markdown fence
_UNDECODED = re.compile("[\ud800-\udfff]")

Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    line: int
    name: str  # safe as a file name, without a suffix, and unique in its list
    text: str
    voice: str  # an absolute path, or a voice's name
    voice_text: str | None = None
    instruct: str | None = None
    seed: int | None = None
    speed: float | None = None
    truth: Path | None = None  # a real recording of `text`, which may not exist


@dataclass(frozen=True)
class BadRow:
    line: int
    message: str  # the cause and the remedy


def read_list(path: str | os.PathLike[str], default_voice: str | None = None) -> list[Row | BadRow]:
    """Every row in order. Paths in the file are relative to its folder; `default_voice` serves rows without one."""
    path, names = Path(path), FileNames()
    rows: list[Row | BadRow] = []
    for line, parse in _records(_read_text(path)):
        try:
            record = {"id": f"{len(rows) + 1:05d}"} | _canonical(parse())
            rows.append(_row(line, record, path.absolute().parent, default_voice, names))
        except UnicodeEncodeError as error:
            rows.append(BadRow(line, f"this locale cannot name the file {error.object!r}. Set PYTHONUTF8=1."))
        except ValueError as error:
            rows.append(BadRow(line, str(error)))
    if not rows:
        raise CosyExportError(f"{path} has no rows. Write one a line, as `{LAYOUT}` or as a JSON object.")
    return rows


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, by the byte order mark or the zero bytes
        text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
        if "\0" in text and re.search("[\x01-\x08]", text):
            raise ValueError("it is not a text file")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CosyExportError(f"{path}: cannot read the list ({cause}). Give a meta.lst or JSONL file.") from error
    return re.sub(r"\r*\n|\r", "\n", text.replace("\0", "").rstrip("\x1a"))


def _records(text: str) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Each row's line number, and a function that parses it or raises ValueError."""
    stripped = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    lines = ["" if _NO_ROW.match(line) else line for line in stripped]
    if document := _json_document("\n".join(lines)):
        yield from ((line, partial(_parse_json, source)) for line, source in document)
        return
    rows = [(number, line) for number, line in enumerate(lines, 1) if line]
    if 2 * sum(line.startswith("{") for _, line in rows) >= len(rows):
        yield from ((number, partial(_parse_json, line.removesuffix(","))) for number, line in rows)
        return
    table = [(number, _split_fields(line)) for number, line in rows]
    header = next((fields for _, fields in table if _is_header(fields)), None)
    parse = partial(_parse_columns, header) if header else partial(_parse_fields, _usual_width(table))
    yield from ((number, partial(parse, fields)) for number, fields in table if fields != header)


def _json_document(text: str) -> list[tuple[int, str]]:
    """Each object with its line, if `text` is whole objects however they are laid out: in an array, or indented."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    objects, at, line = [], 0, 1
    while (start := between.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict):
            return []
        objects.append((line + text.count("\n", at, start), text[start:end]))
        at, line = end, line + text.count("\n", at, end)
    return objects


def _parse_json(source: str) -> Record:
    try:
        record = json.loads(source, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({getattr(error, 'msg', error)}). Write one object a line.") from error
    if not isinstance(record, dict):
        raise ValueError('not a JSON object. Write {"id": ..., "text": ..., "voice": ...}.')
    return record


def _split_fields(line: str) -> list[str]:
    bars = [match.start() for match in _SEPARATOR.finditer(line) if match[1]]
    fields = [line[start + 1 : end].strip() for start, end in zip([-1, *bars], [*bars, len(line)], strict=True)]
    while len(fields) > 4 and not fields[-1]:
        fields.pop()
    return _unquoted(fields)


def _unquoted(fields: list[str]) -> list[str]:
    """Undo a CSV writer's quoting, of every field or of those that hold a quote. Other quotes are part of the text."""
    quoted = [re.fullmatch(r'"((?:[^"]|"")*+)"', field) for field in fields]
    always = bool(quoted[0])
    return [
        match[1].replace('""', '"') if match and (always or '""' in match[1]) else field
        for field, match in zip(fields, quoted, strict=True)
    ]


def _usual_width(table: list[tuple[int, list[str]]]) -> int:
    """How many fields a whole row of this list has, without the optional fifth."""
    if any(len(fields) > 3 and _FILE_SUFFIX.search(fields[2]) for _, fields in table):
        return 4
    widths = Counter(min(len(fields), 4) for _, fields in table if len(fields) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=4)


def _is_header(fields: list[str]) -> bool:
    keys = set(map(_key, fields))
    return len(keys) > 1 and keys <= _KNOWN_KEYS and not keys.isdisjoint(ALIASES["text"].split())


def _parse_columns(header: list[str], fields: list[str]) -> Record:
    if len(fields) > len(header):
        raise _wrong_width(header, fields)
    return dict(zip(header, fields, strict=False))


def _parse_fields(usual: int, fields: list[str]) -> Record:
    """The columns change their meaning with their number, so a row that lost or gained one must not pass."""
    stray_bar = len(fields) == 5 and not _FILE_SUFFIX.search(fields[4])
    if len(fields) not in COLUMNS or min(len(fields), 4) != usual or stray_bar:
        raise _wrong_width(COLUMNS[usual], fields)
    return dict(zip(COLUMNS[len(fields)], fields, strict=True))


def _wrong_width(columns: Sequence[str], fields: list[str]) -> ValueError:
    layout = "|".join(columns).replace("_", " ")
    return ValueError(f"expected `{layout}`, but found {len(fields)} field(s). For text with a |, use JSON lines.")


def _key(label: str) -> str:
    return re.sub(r"[\s-]+", "_", label.strip().lower())


def _canonical(record: Record) -> Record:
    """The record under the main names of its keys, without blank values."""
    stripped = {_key(key): value.strip() if isinstance(value, str) else value for key, value in record.items()}
    given = {key: value for key, value in stripped.items() if value not in (None, "")}
    return {key: given[alias] for key, aliases in ALIASES.items() for alias in aliases.split()[::-1] if alias in given}


def _row(line: int, record: Record, folder: Path, default_voice: str | None, names: FileNames) -> Row:
    label, text, voice, voice_text, instruct, truth = (
        _string(record, key) for key in ("id", "text", "voice", "voice_text", "instruct", "truth")
    )
    name = _name(label or "", line, names)  # before any refusal, so that mending a row renames no other
    if not text:
        raise ValueError("there is no text to speak. Fill in `text`.")
    if not (voice := _locate_voice(voice, folder) if voice else default_voice):
        raise ValueError("there is no voice. Fill in `voice` with a recording, a saved voice or a name.")
    truth_path = _locate(truth, folder) if truth else None
    return Row(line, name, text, voice, voice_text, instruct, _seed(record), _speed(record), truth_path)


def _string(record: Record, key: str) -> str | None:
    if (value := record.get(key)) is None:
        return None
    if isinstance(value, bool | list | dict) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"`{key}` is {json.dumps(value):.40}. Make it a string.")
    if _UNDECODED.search(str(value)):
        raise ValueError(f"`{key}` is not valid UTF-8. Save the list as UTF-8.")
    return str(value)


def _name(label: str, line: int, names: FileNames) -> str:
    stem = _FILE_SUFFIX.sub("", label)
    if (name := names.claim(stem)) != stem:
        log.warning("Line %d: the id %r is taken or cannot name a file, so the row is called %r.", line, label, name)
    os.fsencode(name)  # raises if the locale lacks a character of it
    return name


def _locate(written: str, folder: Path) -> Path:
    """The path as written if it exists, and otherwise with Windows separators understood."""
    as_written, portable = (folder / os.path.expanduser(text) for text in (written, written.replace("\\", "/")))  # noqa: PTH111
    return Path(os.path.realpath(as_written if os.path.exists(as_written) else portable))  # noqa: PTH110


def _locate_voice(written: str, folder: Path) -> str:
    path = _locate(written, folder)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on overlong names)
        return str(path)
    if _FILE_SUFFIX.search(written):
        raise ValueError(f"the voice {path} does not exist. Give a path that is absolute or relative to the list.")
    return written


def _seed(record: Record) -> int | None:
    if (value := record.get("seed")) is None:
        return None
    if not re.fullmatch(r"\d{1,19}(\.0*)?", str(value)):
        raise ValueError(f"`seed` is {value!r:.40}. Use a whole number from 0 up.")
    return int(str(value).partition(".")[0])


def _speed(record: Record) -> float | None:
    if (value := record.get("speed")) is None:
        return None
    with suppress(ValueError):
        if 0 < (speed := float(str(value))) < math.inf:
            return speed
    raise ValueError(f"`speed` is {value!r:.40}. Use a positive number, such as 1.25.")
