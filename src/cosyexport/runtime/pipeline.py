"""The stages joined: prompts to tokens, tokens to windows, windows to mel and audio."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import Runner
from cosyexport.models.hift import context_frames
from cosyexport.runtime.acoustic.flow.task import FlowStream, prompt_window
from cosyexport.runtime.acoustic.flow_scheduler import FlowScheduler
from cosyexport.runtime.acoustic.render import PromptRender, Render
from cosyexport.runtime.acoustic.silence import SilenceTrimmer, silence_threshold_db
from cosyexport.runtime.acoustic.speed import MelStretcher
from cosyexport.runtime.acoustic.vocoder import VocoderStream
from cosyexport.runtime.acoustic.vocoder_scheduler import VocoderScheduler
from cosyexport.runtime.acoustic.windows import FIRST_CHUNK, HasTime, Planner, Read, Window, never
from cosyexport.runtime.cuda_graphs import joined
from cosyexport.runtime.playback import Playback
from cosyexport.runtime.request import Cleanup, Request, Sampling
from cosyexport.runtime.talker.model import TalkerModel
from cosyexport.runtime.talker.prompts import Prompt
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.runtime.talker.scheduler import TalkerScheduler
from cosyexport.runtime.talker.speech_tokens import LocalTalker, ServedTalker, Silence, Talker, TokenReader
from cosyexport.runtime.voices.voice import Voice
from cosyexport.text.pause import Pause

HEAD_START_SAFETY = 2.0  # how many times over a head start must cover the wait for the next chunk
TRIMMED_ENOUGH_S = 0.5  # a first chunk that keeps this much when its silence is dropped never waits
BUSY_JOBS = 2  # with this many under way, the extra window of a head start or of a prompt costs the others too much

Plan = Callable[[Read], Iterator[Window]]


class Pipeline:
    """Owns the three workers. It sees only runners, so it is the same on every back end and on the reference."""

    def __init__(
        self,
        dims: ModelDims,
        runners: Mapping[str, Runner],
        talker: TalkerModel | RemoteTalker,
        batch_invariant: bool = False,
        cache_gb: float | None = None,
    ) -> None:
        self.dims = dims
        self.runners = runners
        self._batch_invariant = batch_invariant
        self._max_frames = runners["flow"].spec.longest("frames")
        _, self._vocoder_lookahead = context_frames(dims.vocoder)
        self.vocoder_worker = VocoderScheduler(dims, runners, batch_invariant, self._free_memory)
        self.talker_worker: TalkerScheduler | None = None
        self.flow_worker = FlowScheduler(dims, runners, self.vocoder_worker, batch_invariant, cache_gb, self._talking)
        self.vocoder_worker.start()
        self.flow_worker.start()
        self.talker: Talker
        if isinstance(talker, TalkerModel):
            self.talker_worker = TalkerScheduler(talker, batch_invariant, self._backlog, self._free_memory)
            self.talker_worker.start()
            self.talker = LocalTalker(self.talker_worker)
        else:
            self.talker = ServedTalker(talker)

    def warm_up(self) -> None:
        if self.runners["flow"].capturable:
            warming = [worker.call(worker.warm_up) for worker in (self.flow_worker, self.vocoder_worker)]
            if self.talker_worker is not None:
                self.talker_worker.warm_up()
            for done in warming:
                done.result()

    def close(self) -> None:
        if self.talker_worker is not None:
            self.talker_worker.close()
        self.flow_worker.close()
        self.vocoder_worker.close()

    def planner(self, voice: Voice) -> Planner:
        """What divides a request's tokens into windows."""
        # A head start depends on the load, and its extra window rounds differently.
        may_vary = not self._batch_invariant
        head_start = may_vary and self.flow_worker.cache.capacity > 0 and self._backlog() < BUSY_JOBS
        return Planner(self.dims.flow, self._max_frames, len(voice.tokens), head_start, self._vocoder_lookahead)

    def has_time(self, playback: Playback) -> HasTime:
        """When a new stream may skip a size of chunk: only on a busy machine, which fewer windows relieve."""
        is_busy = self._backlog() >= BUSY_JOBS
        return playback.has_time if is_busy and not self._batch_invariant else never

    def token_readers(self, prompts: Iterable[Prompt | Pause], sampling: Sampling, request: Request) -> Generator[Read]:
        """Yield a reader of speech tokens for each piece of the text, and a `Silence` for each pause."""
        piece_numbers = itertools.count()
        for prompt in prompts:
            if isinstance(prompt, Pause):
                yield Silence(prompt.seconds)
                continue
            with closing(self.talker.talk(prompt, sampling, next(piece_numbers), request)) as runs:
                yield TokenReader(runs, self.dims.talker)

    def mel(self, windows: Iterator[Window], voice: Voice, request: Request, cached: bool = True) -> np.ndarray:
        """The mel (bins, frames) that the windows keep."""
        parts = []
        with self._flow_stream(voice, request) as flow:
            for window in windows:
                task = self.flow_worker.stage.task(flow, window, cached)
                parts.append(self._render(Render(request.playback, task), request))
        return np.concatenate(parts, axis=1)

    def vocode(
        self, mel: np.ndarray, noise: np.ndarray | None, request: Request, first_chunk: int | None = None
    ) -> np.ndarray:
        """The audio (samples,) of a mel (bins, frames) of any length. Its `first_chunk` frames are given apart."""
        stream = VocoderStream(noise)
        step = self.vocoder_worker.vocoder.max_frames
        chunks = np.split(mel, range(first_chunk or step, mel.shape[1], step), axis=1)
        parts = []
        for chunk in chunks:
            job = Render(request.playback, given=chunk, vocoder=stream, last=chunk is chunks[-1])
            parts.append(self._render(job, request))
        return joined(parts)

    def audio(
        self,
        readers: Generator[Read],
        plan: Plan,
        voice: Voice,
        request: Request,
        *,
        live: bool,
        speed: float = 1.0,
        trim_silence: bool = False,
    ) -> Generator[np.ndarray]:
        """The audio of each piece of the text in turn, in chunks. It is `live` if somebody listens as it comes."""
        request.playback.live = live
        with closing(readers), self._flow_stream(voice, request) as flow:
            if live and self._backlog() < BUSY_JOBS:
                self._solve_prompt(flow, request)
            for read in readers:
                if isinstance(read, Silence):
                    request.playback.played(read.seconds)
                    yield np.zeros(round(read.seconds * self.dims.mel.sample_rate), np.float32)
                    request.piece_seconds.append(read.seconds)
                    continue
                trimmer = None
                if trim_silence and not request.playback.has_begun:
                    trimmer = SilenceTrimmer(self.dims.mel.sample_rate, silence_threshold_db(voice.mel))
                seconds = 0.0
                for chunk in self._chunks(plan(read), flow, speed, trimmer, request):
                    request.playback.played(self._seconds(chunk))
                    seconds += self._seconds(chunk)
                    yield chunk
                request.piece_seconds.append(seconds)

    @contextmanager
    def _flow_stream(self, voice: Voice, request: Request) -> Iterator[FlowStream]:
        """Its blocks are freed with the request, even while this thread is stuck in the caller's text iterator."""
        cache = self.flow_worker.cache
        with cache.table() as table:
            request.track(Cleanup(partial(cache.end, table)))
            yield FlowStream(voice, table)

    def _chunks(
        self,
        windows: Iterator[Window],
        flow: FlowStream,
        speed: float,
        trimmer: SilenceTrimmer | None,
        request: Request,
    ) -> Iterator[np.ndarray]:
        """One piece's audio. A short first chunk waits for the next if its listener would run dry before that comes."""
        vocoder = VocoderStream(stretcher=None if speed == 1 else MelStretcher(speed))
        playback = request.playback
        ready: list[np.ndarray] = []
        for window in windows:
            asked = time.monotonic()
            task = self.flow_worker.stage.task(flow, window)
            chunk = self._render(Render(playback, task, vocoder=vocoder, last=window.last), request)
            if window.last:  # now, since a slow reader may leave the chunk waiting
                self.flow_worker.cache.restart(flow.table)
            if trimmer is not None:
                chunk = trimmer(chunk, window.last)
            if len(chunk):
                ready.append(chunk)
            if not playback.has_begun and not window.last:
                is_trimmed = trimmer is not None and trimmer.dropped > 0
                if sum(map(self._seconds, ready)) < _enough_to_begin_s(window, is_trimmed, playback, asked):
                    continue
            yield from ready
            ready.clear()

    def _solve_prompt(self, flow: FlowStream, request: Request) -> None:
        """Have the voice's prompt solved into the cache, while the talker makes the first tokens."""
        stage = self.flow_worker.stage
        task = stage.task(flow, prompt_window(self.dims.flow, flow.voice))
        is_missing = len(self.flow_worker.cache.match(task.keys)) < len(task.keys)
        if is_missing and stage.has_room(task):
            self.flow_worker.submit(request.track(PromptRender(request.playback, task)))

    def _free_memory(self) -> None:
        self.flow_worker.free_memory()

    def _backlog(self) -> int:
        return self.flow_worker.backlog + len(self.vocoder_worker.jobs)

    def _talking(self) -> int:
        """How many requests are reading the talker's tokens. A text's pieces that run ahead bring the flow no job."""
        generations = self.talker_worker.jobs if self.talker_worker else []
        if not any(each.is_awaited for each in generations):
            return 0
        return sum(each.has_been_read for each in generations)

    def _seconds(self, audio: np.ndarray) -> float:
        return len(audio) / self.dims.mel.sample_rate

    def _render(self, job: Render, request: Request) -> np.ndarray:
        worker = self.flow_worker if job.task else self.vocoder_worker
        worker.submit(request.track(job))
        return job.result.result()


def _enough_to_begin_s(window: Window, is_trimmed: bool, playback: Playback, asked: float) -> float:
    """How much audio a listener needs at the start, judged by how long the tokens and the `window` have taken."""
    token_s = (asked - playback.waiting_since) / len(window.tokens)
    render_s = time.monotonic() - asked
    if window.is_head_start:
        return HEAD_START_SAFETY * (FIRST_CHUNK * token_s + render_s)
    if is_trimmed:
        return min(HEAD_START_SAFETY * (2 * FIRST_CHUNK * token_s + render_s), TRIMMED_ENOUGH_S)
    return 0.0
