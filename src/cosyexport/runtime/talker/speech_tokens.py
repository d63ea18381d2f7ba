"""From a prompt to its speech tokens, read on the requester's thread while the talker runs ahead."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.errors import SynthesisError
from cosyexport.progress import log
from cosyexport.runtime.acoustic.windows import Read
from cosyexport.runtime.request import Request, Sampling
from cosyexport.runtime.talker.prompts import Prompt
from cosyexport.runtime.talker.remote import LONGER_CONTEXT, RemoteTalker
from cosyexport.runtime.talker.sampling import Stops
from cosyexport.runtime.talker.scheduler import TalkerScheduler
from cosyexport.runtime.talker.sequence import Generation, Sequence, check_room

MIN_PER_TEXT_TOKEN = 2
MAX_PER_TEXT_TOKEN = 20
MAX_SILENT_RUN = 5
LARGER_BUNDLE = "export the bundle with a larger --max-context"


class Talker(Protocol):
    def check(self, prompt: Prompt, sampling: Sampling) -> None: ...

    def talk(self, prompt: Prompt, sampling: Sampling, piece: int, request: Request) -> Generator[Read]:
        """Runs of tokens, each to be read to its end before the next is asked for."""
        ...


def reader_of(tokens: Iterator[int]) -> Read:
    return lambda count: list(itertools.islice(tokens, count))


@dataclass(frozen=True)
class Silence:
    """The reader of a pause. A pause is added to the audio, so it has no tokens."""

    seconds: float

    def __call__(self, count: int) -> list[int]:
        log.warning("Speech tokens cannot hold a pause, so %g s are left out. Use `speak` or `stream`.", self.seconds)
        return []


class TokenReader:
    """Joins a prompt's runs of tokens, and shortens long silences as the original does."""

    def __init__(self, runs: Iterator[Read], dims: TalkerDims) -> None:
        self._runs = runs
        self._silent = frozenset(dims.silent_tokens)
        self._run: Read | None = lambda count: []
        self._silence = 0

    def __call__(self, count: int) -> list[int]:
        tokens: list[int] = []
        while self._run is not None and len(tokens) < count:
            more = self._run(count - len(tokens))
            if not more:
                self._run = next(self._runs, None)
            for token in more:
                self._silence = self._silence + 1 if token in self._silent else 0
                if self._silence <= MAX_SILENT_RUN:
                    tokens.append(token)
        return tokens


@dataclass(frozen=True)
class _Bounds:
    low: int
    high: int

    @classmethod
    def of(cls, sampling: Sampling, text_tokens: int, room: int, remedy: str = LARGER_BUNDLE) -> _Bounds:
        """The fewest and the most tokens for a piece, where the talker has `room` positions left."""
        check_room(room, sampling.min_tokens, remedy)
        usual_high = max(MAX_PER_TEXT_TOKEN * text_tokens, sampling.min_tokens or 0)
        high = min(sampling.max_tokens or usual_high, room)
        low = sampling.min_tokens
        if low is None:
            low = min(MIN_PER_TEXT_TOKEN * text_tokens, high)
        return cls(low, high)

    def report(self, spoken: int, sampling: Sampling, request: Request) -> None:
        if not spoken:
            raise SynthesisError("The talker stopped at once, with no speech. Raise min_tokens, or try another seed.")
        if spoken >= self.high and sampling.min_tokens != self.high:  # an exact count is no surprise
            request.cut_off.append(spoken)


def _prompt_length(prompt: Prompt, text: list[int]) -> int:
    return 2 + len(prompt.prefix) + len(prompt.transcript) + len(text) + len(prompt.speech)


class _Group:
    """Generations that start together, and fail together."""

    def __init__(self) -> None:
        self.generations: list[Generation] = []

    def add(self, generation: Generation) -> Read:
        self.generations.append(generation)
        return generation.read

    def fail(self, error: Exception) -> None:
        for generation in self.generations:
            generation.fail(error)


class LocalTalker:
    def __init__(self, scheduler: TalkerScheduler) -> None:
        self._scheduler = scheduler
        self._dims = scheduler.model.dims
        self._context = scheduler.model.spec.longest("context")
        self.max_rows = scheduler.max_rows

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        if isinstance(prompt.text, list):
            _Bounds.of(sampling, len(prompt.text), self._context - _prompt_length(prompt, prompt.text))

    def talk(self, prompt: Prompt, sampling: Sampling, piece: int, request: Request) -> Generator[Read]:
        return self._runs(prompt, sampling, piece, request, partial(self._start, request=request))

    def talk_together(self, pieces: Mapping[int, Prompt], sampling: Sampling, request: Request) -> list[Read]:
        """Start whole pieces, given by their numbers, all at once. Returns a reader of each one's tokens."""
        group = _Group()
        readers: list[Read] = []
        for piece, prompt in pieces.items():
            runs = self._runs(prompt, sampling, piece, request, group.add)
            readers.append(TokenReader(itertools.chain([next(runs)], runs), self._dims))
        self._scheduler.submit(*request.track(group).generations)
        return readers

    def _runs(
        self, prompt: Prompt, sampling: Sampling, piece: int, request: Request, start: Callable[[Generation], Read]
    ) -> Generator[Read]:
        # The transcript of text that is still arriving is interleaved with the voice's speech, so it opens nothing.
        transcript = prompt.transcript if isinstance(prompt.text, list) else []
        prefix = *self._joint([self._dims.sos]), *prompt.prefix, *transcript
        sequence = Sequence((sampling.seed, piece), sampling.temperature, self._context, prefix, request.playback)
        ids: list[int] = []
        speech = [*prompt.speech]
        if isinstance(prompt.text, list):
            text = prompt.text
            text_tokens = len(text)
        else:
            text = [*prompt.transcript]
            text_tokens = yield from self._interleave(prompt.text, sequence, ids, text, speech, sampling, start)
        ids += [*text, *self._joint([self._dims.task, *speech])]
        spoken = len(sequence.spoken)
        bounds = _Bounds.of(sampling, text_tokens, self._context - sequence.length - len(ids) + spoken)
        if spoken < bounds.high:
            if not sequence.generations:
                sequence.capacity = len(prefix) + len(ids) + bounds.high
            yield start(Generation(sequence, ids, bounds.low - spoken, bounds.high - spoken))
        bounds.report(len(sequence.spoken), sampling, request)

    def _interleave(
        self,
        arriving: Iterator[int],
        sequence: Sequence,
        ids: list[int],
        text: list[int],
        speech: list[int],
        sampling: Sampling,
        start: Callable[[Generation], Read],
    ) -> Generator[Read, None, int]:
        """Alternate groups of text and of speech, the voice's own first. Returns how much text arrived.

        What the talker has not yet been given stays in `ids`, `text` and `speech`.
        """
        text_group = self._dims.text_per_group
        speech_group = self._dims.speech_per_group
        owed = speech_group - len(speech) % speech_group if speech else 0
        count = 0
        for count, token in enumerate(arriving, 1):  # noqa: B007
            text.append(token)
            while speech and len(text) >= text_group:
                ids += text[:text_group] + self._joint(speech[:speech_group])
                del text[:text_group], speech[:speech_group]
            if not speech and not owed and len(text) >= text_group:
                ids += text[:text_group]
                del text[:text_group]
                owed = speech_group
            spoken = len(sequence.spoken)
            # Half of the context stays free for the end of the text and its speech.
            room = self._context // 2 - sequence.length - len(ids)
            allowed = min(owed, (sampling.max_tokens or self._context) - spoken, room)
            if not speech and allowed > 0:
                required = (sampling.min_tokens or 0) - spoken
                yield start(Generation(sequence, ids, required, allowed, Stops.FILL))
                ids.clear()
                owed = 0
        return count

    def _joint(self, speech_ids: list[int]) -> list[int]:
        return [self._dims.text_vocab + token for token in speech_ids]

    def _start(self, generation: Generation, request: Request) -> Read:
        self._scheduler.submit(request.track(generation))
        return generation.read


class ServedTalker:
    """Tokens from another server. It cannot interleave, so text that arrives in pieces is spoken a piece at a time."""

    def __init__(self, remote: RemoteTalker) -> None:
        self._remote = remote

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """Refuse nothing yet: the server is not asked for its limits until it is asked for tokens."""

    def talk(self, prompt: Prompt, sampling: Sampling, piece: int, request: Request) -> Generator[Read]:
        text = list(prompt.text)
        bounds = _Bounds.of(sampling, len(text), self._remote.context - _prompt_length(prompt, text), LONGER_CONTEXT)
        tokens = self._remote.generate(
            prompt.prefix + prompt.transcript + text,
            prompt.speech,
            seed=sampling.seed + piece,
            temperature=sampling.temperature,
            min_tokens=bounds.low,
            max_tokens=bounds.high,
        )
        counter = itertools.count()
        with closing(tokens):
            yield reader_of(token for token, _ in zip(tokens, counter, strict=False))
        bounds.report(next(counter), sampling, request)
