"""Every row of a list into a file of its own, many at once so that their work is batched."""

from __future__ import annotations

import hashlib
import os
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path

from cosyexport.errors import CosyExportError, CutOffWarning
from cosyexport.files import disk_errors
from cosyexport.progress import bar, log
from cosyexport.runtime.request import CancelledError
from cosyexport.runtime.stream import AudioStream
from cosyexport.runtime.text.lists import BadRow, Row, read_list
from cosyexport.runtime.voices.audio import audio_writer
from cosyexport.speaking.utterance import Delivery, Setup, Spoken
from cosyexport.synthesizer import MAX_QUEUE, Synthesizer

ROWS_PER_SLOT = 2  # so that the talker's batch stays full while other rows are in the flow


@dataclass
class ListOutcome:
    made: list[Row] = field(default_factory=list)
    skipped: list[Row] = field(default_factory=list)  # finished by an earlier run
    failed: list[BadRow] = field(default_factory=list)
    spoken: Spoken = field(default_factory=lambda: Spoken(0, 0))

    def fail(self, line: int, message: str) -> None:
        log.warning("Line %d: %s", line, message)
        self.failed.append(BadRow(line, message))


def read_rows(setup: Setup, path: Path, voice: str | None = None, transcript: str | None = None) -> list[Row | BadRow]:
    """`voice` and `transcript`, or else the bundle's only voice, serve the rows that name none."""
    if voice is not None or transcript is not None:
        setup.voice(voice, transcript)
    default = voice or setup.only_voice()
    return [
        replace(row, voice_text=row.voice_text or transcript) if isinstance(row, Row) and row.voice == default else row
        for row in read_list(path, default)
    ]


def audio_file(folder: Path, row: Row) -> Path:
    return folder / f"{row.name}.wav"


def row_delivery(row: Row, delivery: Delivery) -> Delivery:
    """A row's own settings come first. Its seed depends on its name, not on its place or on what is left to do."""
    seed = row.seed
    if seed is None and delivery.seed is not None:
        seed = int.from_bytes(hashlib.sha256(f"{delivery.seed} {row.name}".encode()).digest()[:8])
    return replace(delivery, seed=seed, instruct=row.instruct or delivery.instruct, speed=row.speed or delivery.speed)


def speak_rows(setup: Setup, rows: Sequence[Row | BadRow], folder: Path, delivery: Delivery) -> ListOutcome:
    """Rows whose file exists are skipped; if none is left, the bundle is not even loaded."""
    make_folder(folder)
    outcome = ListOutcome()
    if pending := _pending(rows, folder, outcome):
        workers = min(ROWS_PER_SLOT * setup.contents.options.limits.max_batch, MAX_QUEUE)
        with setup.load() as tts, warnings.catch_warnings(action="ignore", category=CutOffWarning):
            _run(_RowSpeaker(tts, folder, delivery), pending, workers, outcome)
    return outcome


def make_folder(folder: Path) -> None:
    with disk_errors(folder, only_writes=True):
        if folder.exists() and not folder.is_dir():
            raise CosyExportError(f"{folder} is a file, but a list is spoken into a folder. Give a folder to -o.")
        folder.mkdir(parents=True, exist_ok=True)


def _pending(rows: Sequence[Row | BadRow], folder: Path, outcome: ListOutcome) -> list[Row]:
    sources = [source for row in rows if isinstance(row, Row) for source in (row.voice, row.truth) if source]
    recordings, pending = {os.path.realpath(source) for source in sources if "\0" not in str(source)}, []
    for row in rows:
        if isinstance(row, BadRow):
            outcome.fail(row.line, row.message)
        elif os.path.realpath(file := audio_file(folder, row)) in recordings:
            outcome.fail(row.line, f"{file} is one of the list's own recordings. Give another folder to -o.")
        elif file.is_file() and file.stat().st_size:
            outcome.skipped.append(row)
        else:
            pending.append(row)
    return pending


class _RowSpeaker:
    def __init__(self, tts: Synthesizer, folder: Path, delivery: Delivery) -> None:
        self._tts, self._folder, self._delivery = tts, folder, delivery
        self._streams: dict[int, AudioStream] = {}  # each thread's latest
        self._stopped = threading.Event()

    def __call__(self, row: Row) -> float:
        """Write the row's file, and return its length in seconds."""
        voice, samples = self._tts.voice(row.voice, row.voice_text), 0
        with (
            row_delivery(row, self._delivery).chunks(self._tts, row.text, voice) as chunks,
            audio_writer(audio_file(self._folder, row), self._tts.sample_rate) as write,
        ):
            self._streams[threading.get_ident()] = chunks
            self._check_running()
            for chunk in chunks:
                write(chunk)
                samples += len(chunk)
            self._check_running()  # a stream that was closed ends like one that has finished
        if chunks.cut_off:
            log.warning("Line %d: the talker was cut off at its limit, so the speech may end early.", row.line)
        return samples / self._tts.sample_rate

    def stop(self) -> None:
        self._stopped.set()
        for stream in self._streams.copy().values():
            stream.close()

    def _check_running(self) -> None:
        if self._stopped.is_set():
            raise CancelledError("The list was stopped.")


def _run(speaker: _RowSpeaker, rows: list[Row], workers: int, outcome: ListOutcome) -> None:
    pool, start, seconds = ThreadPoolExecutor(workers, "cosyexport-row"), time.perf_counter(), 0.0
    try:
        futures = {pool.submit(speaker, row): row for row in rows}
        for future in bar(as_completed(futures), "Speaking", total=len(rows), unit="row"):
            try:
                seconds += future.result()
                outcome.made.append(futures[future])
            except CosyExportError as error:
                outcome.fail(futures[future].line, str(error))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        speaker.stop()
        pool.shutdown()  # the rows in flight remove their unfinished files
    outcome.spoken = Spoken(seconds, time.perf_counter() - start)


def require_no_failures(path: Path, failed: Sequence[BadRow], shown: int = 10) -> None:
    if failed:
        lines = ", ".join(map(str, sorted(row.line for row in failed)[:shown])) + (", ..." if failed[shown:] else "")
        raise CosyExportError(
            f"{path}: {len(failed)} row(s) failed, on line(s) {lines}. "
            "Mend them and run the same command again: finished rows are kept."
        )
