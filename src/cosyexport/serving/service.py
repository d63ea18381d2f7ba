"""What every front end wraps: one warm Synthesizer, and the voices that clients may name."""

from __future__ import annotations

from pathlib import Path

from cosyexport.artifacts.utterances import RECORDING
from cosyexport.errors import CosyExportError
from cosyexport.progress import step
from cosyexport.runtime.voices.audio import read_audio
from cosyexport.runtime.voices.frontend import MAX_NAMES_SHOWN
from cosyexport.runtime.voices.named import SUFFIX
from cosyexport.runtime.voices.voice import Voice
from cosyexport.serving.settings import Settings
from cosyexport.speaking.text_input import read_text_file
from cosyexport.speaking.utterance import Setup

VOICE_SUFFIXES = ".wav", ".flac", ".mp3", ".ogg", ".opus", SUFFIX
DEFAULT_VOICE = "default"  # vllm-omni's name for "no choice"
WARM_UP_TEXTS = "It is 1 test.", "第1次测试。"  # each loads a text normalizer


class Service:
    """Voices are read once, here. A client's name is only ever a key of `voices`, never a path."""

    def __init__(self, setup: Setup, settings: Settings) -> None:
        self.settings = settings
        self.voices = load_voices(setup, settings.voices)
        self.default_voice = default_voice(self.voices, settings.default_voice)
        self.dims = setup.contents.dims
        self.model_name = settings.model_name or model_name(setup)
        setup.options = {**setup.options, "max_queue": settings.max_queue}
        self.tts = setup.load()
        with step("Warming up"):
            self._warm_up()

    def _warm_up(self) -> None:
        self.tts.warm_up()
        wave, rate = read_audio(RECORDING)
        voice = self.tts.voice((wave[:rate], rate))
        for text in WARM_UP_TEXTS:
            self.tts.speak(text, voice, seed=0, min_tokens=8, max_tokens=8)

    def named_voice(self, name: str | None) -> Voice:
        if name is None or (name == DEFAULT_VOICE and name not in self.voices):
            name = self.default_voice
        if name is None or name not in self.voices:
            cause = "This server has no default voice" if name is None else f"There is no voice {name!r:.100}"
            raise CosyExportError(f"{cause}. Send a reference recording{_choices(self.voices)}.")
        return self.voices[name]

    def check_length(self, text: str) -> None:
        if len(text) > (limit := self.settings.max_characters):
            raise CosyExportError(f"The text has {len(text)} characters, over the limit of {limit}. Send it in parts.")

    def close(self) -> None:
        self.tts.close()


def check_service(setup: Setup, settings: Settings) -> None:
    """Refuse what a Service would, without loading the engines."""
    default_voice(load_voices(setup, settings.voices), settings.default_voice)


def model_name(setup: Setup) -> str:
    return f"cosyvoice{setup.contents.dims.family}"


def load_voices(setup: Setup, folder: str | None) -> dict[str, Voice]:
    """The bundle's named voices, and over them those of `folder`."""
    files = {} if folder is None else _voice_files(Path(folder))
    named = {name: setup.voice(name, None) for name in setup.frontend.voice_names}
    return named | {as_utf8(stem): _read_voice(setup, path) for stem, path in files.items()}


def as_utf8(text: str) -> str:
    """Where Python takes file names as ASCII, as in Triton, it has escaped all other bytes."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def default_voice(voices: dict[str, Voice], chosen: str | None) -> str | None:
    if chosen is not None and chosen not in voices:
        raise CosyExportError(f"--default-voice {chosen} is not a voice. Add it to --voices{_choices(voices)}.")
    if chosen is None and DEFAULT_VOICE in voices:
        return DEFAULT_VOICE
    return chosen or (next(iter(voices)) if len(voices) == 1 else None)


def _choices(voices: dict[str, Voice]) -> str:
    more = ", ..." if len(voices) > MAX_NAMES_SHOWN else ""
    return f", or name one of: {', '.join(sorted(voices)[:MAX_NAMES_SHOWN])}{more}" if voices else ""


def _voice_files(folder: Path) -> dict[str, Path]:
    try:
        paths = sorted(path for path in folder.absolute().iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise CosyExportError(f"--voices {folder} cannot be read ({error.strerror}). Give a folder.") from error
    files: dict[str, Path] = {}
    for path in paths:
        if path.suffix.lower() in VOICE_SUFFIXES and files.setdefault(path.stem, path) != path:
            raise CosyExportError(f"{files[path.stem]} and {path.name} are both the voice {path.stem}. Remove one.")
    if not files:
        raise CosyExportError(f"--voices {folder} holds no voice. Add NAME.wav with NAME.txt, or NAME{SUFFIX}.")
    return files


def _read_voice(setup: Setup, path: Path) -> Voice:
    transcript = path.with_suffix(".txt")
    try:
        return setup.voice(str(path), read_text_file(transcript) if transcript.exists() else None)
    except CosyExportError as error:
        if str(path) in str(error):
            raise
        raise CosyExportError(f"{path}: {error}") from error
