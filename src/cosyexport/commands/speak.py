"""`speak`: a text, a recording or a list to files or a pipe. What is cheap to check is checked before the load."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from cosyexport.artifacts.loading import find_bundle
from cosyexport.errors import CosyExportError
from cosyexport.files import disk_errors
from cosyexport.models.tokenizer import TextTokenizer
from cosyexport.progress import bar, log
from cosyexport.runtime.stream import AudioStream
from cosyexport.runtime.text.lists.rows import BadRow, read_list
from cosyexport.runtime.text.pieces import checked_pieces, written_pieces
from cosyexport.runtime.voices.audio import audio_writer, pcm16, read_audio
from cosyexport.runtime.voices.frontend import TOKENIZER
from cosyexport.runtime.voices.voice import Voice
from cosyexport.speaking.lists import ListOutcome, check_folder, read_rows, require_no_failures, speak_rows
from cosyexport.speaking.subtitles import subtitle_writer
from cosyexport.speaking.utterance import Delivery, Setup, Spoken, check_apart

Output = Path | IO[bytes]  # a file, or a pipe for raw PCM
Write = Callable[[np.ndarray], None]

PROGRESS = "{l_bar}{bar}| {n}/{total} pieces [{elapsed}<{remaining}{postfix}]"
PROGRESS_WITHOUT_END = "{desc} [{elapsed}{postfix}]"


@dataclass(frozen=True)
class Utterance:
    """With no `output`, the voice is only saved."""

    output: Output | None
    text: str | Iterable[str] | None = None
    text_file: Path | None = None  # where `text` came from
    source: Path | None = None  # a recording to convert, in place of a text
    voice: str | None = None
    voice_text: str | None = None
    save_voice: Path | None = None
    subtitles: Path | None = None


def speak_one(setup: Setup, job: Utterance, delivery: Delivery) -> None:
    file = job.output if isinstance(job.output, Path) else None
    check_apart(
        {"-o": file, "--save-voice": job.save_voice, "--subtitles": job.subtitles},
        {"--voice": job.voice, "--convert": job.source, "--text-file": job.text_file},
    )
    voice = setup.voice(job.voice, job.voice_text)
    if job.save_voice:
        voice.save(job.save_voice)
        log.info("The voice is in %s.", job.save_voice)
    if job.output is None:
        return
    if job.source is not None:
        spoken = _convert(setup, job.source, voice, delivery, job.output)
    else:
        spoken = _speak(setup, job.text or "", voice, delivery, job.output, job.subtitles)
    log.info("%s: %s.", file or "Standard output", spoken)


def speak_list(
    setup: Setup, path: Path, folder: Path, delivery: Delivery, voice: str | None, voice_text: str | None
) -> None:
    check_folder(folder)
    outcome = speak_rows(setup, read_rows(setup, path, voice, voice_text), folder, delivery)
    log.info("%s: %d spoken, %d already there; %s.", folder, len(outcome.made), len(outcome.skipped), outcome.spoken)
    require_no_failures(path, outcome.failed)


def dry_run(setup: Setup, source: str | Path, normalize: bool) -> Iterator[str]:
    """The pieces of a text, or of every row of a list file, each as one line. It reads the tokenizer and no more."""
    contents = find_bundle(setup.bundle, setup.revision)
    contents.require_runtime()
    tokenizer = TextTokenizer.load(contents.bundle.path(f"frontend/{TOKENIZER}"))

    def lines(text: str) -> list[str]:
        return [" ".join(piece.strip().splitlines()) for piece in checked_pieces(text, tokenizer, normalize=normalize)]

    if isinstance(source, str):
        yield from lines(source)
        return
    outcome = ListOutcome()
    for row in read_list(source, default_voice="any"):
        try:
            if isinstance(row, BadRow):
                outcome.fail(row.line, row.message)
            else:
                yield from lines(row.text)
        except CosyExportError as error:
            outcome.fail(row.line, str(error))
    require_no_failures(source, outcome.failed)


def _speak(
    setup: Setup, text: str | Iterable[str], voice: Voice, delivery: Delivery, output: Output, subtitles: Path | None
) -> Spoken:
    written: list[str] = []
    if isinstance(text, str):
        setup.check_text(text, voice, delivery.instruct)
        written = written_pieces(text, setup.frontend.tokenizer, normalize=delivery.normalize)
    elif subtitles:
        raise CosyExportError("--subtitles needs the whole text. Leave out --stream, or use --text-file.")
    rate = _sample_rate(setup, delivery)
    with subtitle_writer(subtitles) as write_subtitles, _audio_writer(output, rate) as write, setup.load() as tts:
        start = time.perf_counter()
        with closing(delivery.chunks(tts, text, voice)) as chunks:
            seconds = _drain(chunks, write, rate, written)
        write_subtitles(written, chunks.piece_seconds)
        return _timed(seconds, start, tts.backend)


def _convert(setup: Setup, source: Path, voice: Voice, delivery: Delivery, output: Output) -> Spoken:
    recording = read_audio(source, max_seconds=None)
    rate = _sample_rate(setup, delivery)
    with _audio_writer(output, rate) as write, setup.load() as tts:
        start = time.perf_counter()
        write(audio := tts.convert(recording, voice, speed=delivery.speed, sample_rate=rate))
        return _timed(len(audio) / rate, start, tts.backend)


def _sample_rate(setup: Setup, delivery: Delivery) -> int:
    return delivery.sample_rate or setup.contents.dims.mel.sample_rate


def _audio_writer(output: Output, rate: int) -> AbstractContextManager[Write]:
    if isinstance(output, Path):
        return audio_writer(output, rate)

    def send(chunk: np.ndarray) -> None:
        with disk_errors(Path("standard output")):
            output.write(pcm16(chunk))
            output.flush()

    return nullcontext(send)


def _drain(chunks: AudioStream, write: Write, rate: int, pieces: Sequence[str]) -> float:
    """Returns the seconds of audio. Without `pieces`, the text is still arriving."""
    samples = done = 0
    layout = PROGRESS if pieces else PROGRESS_WITHOUT_END
    with bar(None, "Speaking", total=len(pieces) or None, bar_format=layout, miniters=0) as progress:
        for chunk in chunks:
            write(chunk)
            samples += len(chunk)
            before = done
            done = len(chunks.piece_seconds)
            progress.set_postfix_str(audio := f"{samples / rate:.1f} s of audio", refresh=False)
            progress.update(done - before)
            if progress.disable and len(pieces) > 1 and 10 * done // len(pieces) > 10 * before // len(pieces):
                log.info("Speaking: %d/%d pieces, %s.", done, len(pieces), audio)  # a log file gets ten lines
    return samples / rate


def _timed(seconds: float, start: float, backend: str) -> Spoken:
    if backend == "tensorrt":
        log.info("A first request also starts the engines and records CUDA graphs. `cosyexport bench` times warm ones.")
    return Spoken(seconds, time.perf_counter() - start)
