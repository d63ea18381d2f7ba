"""The stages joined: prompts to tokens, tokens to windows, windows to mel and audio."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing

import numpy as np

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import Runner
from cosyexport.runtime.acoustic.flow import FlowStream
from cosyexport.runtime.acoustic.scheduler import Render, Renderer
from cosyexport.runtime.acoustic.speed import MelStretcher
from cosyexport.runtime.acoustic.vocoder import VocoderStream
from cosyexport.runtime.acoustic.windows import Planner, Read, Window
from cosyexport.runtime.cuda_graphs import joined
from cosyexport.runtime.request import Request, Sampling
from cosyexport.runtime.talker.decode_batch import TalkerEngine
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.runtime.talker.scheduler import TalkerWorker
from cosyexport.runtime.talker.speech_tokens import LocalTalker, ServedTalker, Talker, TokenReader
from cosyexport.runtime.text.prompts import Prompt
from cosyexport.runtime.voices.voice import Voice

OFFLINE_PATIENCE_S = 2.0  # how long work that nobody is listening to yields to streams

Plan = Callable[[Read], Iterator[Window]]


class _Clock:
    """When a request's next audio is needed: first chunks at once, later ones when the listener would run dry."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._dry_at = -math.inf

    def due(self) -> float:
        if not self._live:
            return time.monotonic() + OFFLINE_PATIENCE_S
        return self._dry_at

    def played(self, seconds: float) -> None:
        if seconds:
            self._dry_at = max(self._dry_at, time.monotonic()) + seconds


class Pipeline:
    """Sees only runners, so it is the same on every back end and on the reference."""

    def __init__(
        self,
        dims: ModelDims,
        runners: Mapping[str, Runner],
        talker: TalkerEngine | RemoteTalker,
        batch_invariant: bool = False,
    ) -> None:
        self.dims, self.runners = dims, runners
        self._max_frames = runners["flow"].spec.longest("frames")
        self.renderer = Renderer(dims, runners, batch_invariant)
        self.renderer.start()
        self.talker_worker: TalkerWorker | None = None
        self.talker: Talker
        if isinstance(talker, TalkerEngine):
            self.talker_worker = TalkerWorker(talker, batch_invariant)
            self.talker_worker.start()
            self.talker = LocalTalker(self.talker_worker)
        else:
            self.talker = ServedTalker(talker, dims.talker)

    def warm_up(self) -> None:
        if self.runners["flow"].capturable:
            rendered = self.renderer.errand(self.renderer.warm_up)
            if self.talker_worker is not None:
                self.talker_worker.warm_up()
            rendered.result()

    def close(self) -> None:
        if self.talker_worker is not None:
            self.talker_worker.close()
        self.renderer.close()

    def planner(self, voice: Voice) -> Planner:
        return Planner(self.dims.flow, self._max_frames, len(voice.tokens))

    def token_readers(self, prompts: Iterable[Prompt], sampling: Sampling, request: Request) -> Generator[Read]:
        """One for each piece of the text."""
        for piece, prompt in enumerate(prompts):
            with closing(self.talker.talk(prompt, sampling, piece, request)) as runs:
                yield TokenReader(runs, self.dims.talker)

    def mel(self, windows: Iterator[Window], voice: Voice, request: Request) -> np.ndarray:
        flow, clock = FlowStream(voice), _Clock(live=False)
        return np.concatenate(
            [self._render(Render(clock.due(), (flow, window)), request) for window in windows], axis=1
        )

    def vocode(self, mel: np.ndarray, noise: np.ndarray | None, request: Request) -> np.ndarray:
        stream, clock, step = VocoderStream(noise), _Clock(live=False), self.renderer.vocoder.max_frames
        parts = (
            Render(clock.due(), given=mel[:, at : at + step], vocoder=stream, last=at + step >= mel.shape[1])
            for at in range(0, mel.shape[1], step)
        )
        return joined([self._render(part, request) for part in parts])

    def audio(
        self, readers: Generator[Read], plan: Plan, voice: Voice, request: Request, *, live: bool, speed: float = 1.0
    ) -> Generator[np.ndarray]:
        clock = _Clock(live)
        with closing(readers):
            for read in readers:
                flow = FlowStream(voice)
                vocoder = VocoderStream(stretcher=None if speed == 1 else MelStretcher(speed))
                samples = 0
                for window in plan(read):
                    job = Render(clock.due(), (flow, window), vocoder=vocoder, last=window.last)
                    chunk = self._render(job, request)
                    clock.played(len(chunk) / self.dims.mel.sample_rate)
                    samples += len(chunk)
                    if len(chunk):
                        yield chunk
                request.piece_seconds.append(samples / self.dims.mel.sample_rate)

    def _render(self, job: Render, request: Request) -> np.ndarray:
        self.renderer.submit(request.track(job))
        return job.result.result()
