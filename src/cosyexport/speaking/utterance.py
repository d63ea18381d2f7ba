"""What `speak`, `eval` and the servers share: a bundle that is not loaded yet, and how an utterance is to be spoken."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.loading import find_bundle
from cosyexport.engines.backends import Backend, available_backends
from cosyexport.errors import CosyExportError
from cosyexport.runtime.acoustic.sample_rate import checked_rate
from cosyexport.runtime.acoustic.windows import Chunking, Planner
from cosyexport.runtime.request import SPEEDS, Sampling, number_within
from cosyexport.runtime.stream import AudioStream
from cosyexport.runtime.voices.frontend import Frontend
from cosyexport.runtime.voices.voice import Voice
from cosyexport.synthesizer import Synthesizer, Text


@dataclass(frozen=True)
class Delivery:
    """How to speak. With `chunking`, the speech is streamed."""

    seed: int | None = None
    instruct: str | None = None
    speed: float = 1.0
    temperature: float = 1.0
    min_tokens: int | None = None
    max_tokens: int | None = None
    normalize: bool = True
    chunking: Chunking | None = None
    sample_rate: int | None = None  # the model's own by default

    def __post_init__(self) -> None:
        Sampling.checked(self.seed, self.temperature, self.min_tokens, self.max_tokens)
        number_within("speed", self.speed, *SPEEDS)
        checked_rate(self.sample_rate)

    def chunks(self, tts: Synthesizer, text: Text, voice: Voice) -> AudioStream:
        options = asdict(self)
        chunking = options.pop("chunking") or {"offline": True}
        return tts.stream(text, voice, **options, **chunking)


@dataclass
class Setup:
    """A bundle that is not loaded yet. Its frontend alone can refuse most of what is wrong with a request."""

    bundle: str
    backend: str = "auto"
    device: str | None = None
    revision: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # the other arguments of `Synthesizer.load`

    @cached_property
    def chosen(self) -> Backend:
        return available_backends(self.backend, self.device)[0]

    @cached_property
    def contents(self) -> Contents:
        contents = find_bundle(self.bundle, self.revision, [self.chosen.key])
        contents.require_runtime()
        return contents

    @cached_property
    def frontend(self) -> Frontend:
        return Frontend(self.contents.bundle.path("frontend"), self.contents.dims, self.chosen.device.index)

    def on_cpu(self) -> Setup:
        """For checks on behalf of a server: this machine may have no GPU, or its memory may be the server's."""
        return replace(self, backend="onnxruntime", device="cpu")

    def only_voice(self) -> str | None:
        names = self.frontend.voice_names
        return names[0] if len(names) == 1 else None

    def voice(self, source: str | None, transcript: str | None) -> Voice:
        if source is None and (source := self.only_voice()) is None:
            names = self.frontend.voice_names
            named = f", or one of its {len(names)} named voices (see `cosyexport info`)" if names else ""
            raise CosyExportError(f"{self.bundle} needs --voice. Give a recording or a saved voice{named}.")
        return self.with_room(self.frontend.voice(source, transcript))

    def with_room(self, voice: Voice) -> Voice:
        """Refuse a voice that is too long for the bundle's flow."""
        Planner(self.contents.dims.flow, self.contents.options.limits.max_frames, len(voice.tokens)).check_room()
        return voice

    def load(self) -> Synthesizer:
        self.__dict__.pop("frontend", None)  # frees its encoders: the Synthesizer has its own
        return Synthesizer.load(self.contents.bundle.root, self.backend, self.chosen.device, **self.options)


@dataclass(frozen=True)
class Spoken:
    seconds: float  # of audio
    took_s: float  # from the request to the last sample, without loading

    def __str__(self) -> str:
        factor = f" (real-time factor {self.took_s / self.seconds:.3f})" if self.seconds else ""
        return f"{self.seconds:.2f} s of audio in {self.took_s:.2f} s{factor}"


def is_same_file(first: str | Path, second: str | Path) -> bool:
    """Also through links, and for files that do not exist yet."""
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return "\0" not in f"{first}{second}" and os.path.realpath(first) == os.path.realpath(second)


def check_apart(outputs: Mapping[str, Path | None], inputs: Mapping[str, str | Path | None]) -> None:
    """Refuse an output that is an input or another output. The keys are the options' names."""
    for option, output in outputs.items():
        for other, path in {**inputs, **outputs}.items():
            if output and path and other != option and is_same_file(output, path):
                raise CosyExportError(f"{option} {output} would overwrite the file of {other}. Choose another name.")
