"""The calls that users make. They check what they are given, and leave the work to the pipeline."""

from __future__ import annotations

import os
import weakref
from collections.abc import AsyncIterable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from cosyexport.artifacts.loading import Runtime, load_runtime
from cosyexport.errors import CosyExportError
from cosyexport.options import LoadOptions
from cosyexport.runtime.acoustic.flow.block_manager import CacheStats
from cosyexport.runtime.acoustic.sample_rate import checked_rate, resampled
from cosyexport.runtime.acoustic.windows import UNLIMITED, WHOLE, Chunking, Planner, Read, never
from cosyexport.runtime.async_text import AsyncText, running_loop
from cosyexport.runtime.pipeline import Plan
from cosyexport.runtime.request import SPEEDS, Admission, Request, Sampling, number_within, whole_number
from cosyexport.runtime.stream import AudioStream
from cosyexport.runtime.talker.groups import grouped_readers
from cosyexport.runtime.talker.prompts import Prompter, Prompts, checked_ids
from cosyexport.runtime.talker.speech_tokens import LocalTalker, reader_of
from cosyexport.runtime.voices.audio import AudioSource, as_array
from cosyexport.runtime.voices.voice import Voice
from cosyexport.text.flush import Flush
from cosyexport.text.pieces import Script, checked_pieces

MAX_QUEUE = 256  # requests, running or waiting

Text = str | Iterable[str | Flush] | AsyncIterable[str | Flush] | Sequence[int] | np.ndarray | Script
VoiceChoice = Voice | str | os.PathLike[str]  # a voice, its name, or the path of a recording or a saved voice


class Synthesizer:
    """Text to speech from a bundle. Make one with `load`.

    Safe to call from many threads, whose work is batched. NumPy in, NumPy out, with no batch axis.
    """

    def __init__(self, runtime: Runtime, max_queue: int = MAX_QUEUE) -> None:
        self._finalizer = weakref.finalize(self, runtime.close)
        self._pipeline = runtime.pipeline
        self._frontend = runtime.frontend
        self._dims = runtime.pipeline.dims
        self._prompter = Prompter(runtime.frontend, self._dims.talker.text_vocab)
        self._admission = Admission(whole_number("max_queue", max_queue, 1))
        self.sample_rate = self._dims.mel.sample_rate
        self.backend = runtime.backend  # "tensorrt" or "onnxruntime"
        self.device = runtime.device
        self.precisions = runtime.precisions  # the rung that each graph runs on

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        backend: str = "auto",
        device: str | torch.device | None = None,
        *,
        revision: str | None = None,
        batch_invariant: bool = False,
        max_queue: int = MAX_QUEUE,
        talker: str = "auto",
        talker_url: str | None = None,
        talker_model: str | None = None,
        talker_api_key: str | None = None,
        talker_timeout: float = 30.0,
        cache_gb: float | None = None,
    ) -> Self:
        """Load a bundle from a folder or a Hugging Face id.

        Engines that this machine lacks are built and verified first.

        With `batch_invariant`, a request's audio does not depend on what else is running.
        `cache_gb` bounds the flow's cache: by default a quarter of the GPU's memory, and with 0 there is none.
        With `talker_url`, tokens come from an OpenAI-compatible server that serves the bundle's `talker-hf/`.
        With `talker="trtllm"`, they come from a `trtllm-serve` that is started, checked and stopped for you.
        """
        whole_number("max_queue", max_queue, 1)
        options = LoadOptions(
            backend,
            device,
            revision=revision,
            batch_invariant=batch_invariant,
            talker=talker,
            talker_url=talker_url,
            talker_model=talker_model,
            talker_api_key=talker_api_key,
            talker_timeout=talker_timeout,
            cache_gb=cache_gb,
        )
        return cls(load_runtime(bundle, options), max_queue)

    @property
    def voice_names(self) -> list[str]:
        return self._frontend.voice_names

    def voice(self, source: AudioSource | Voice, transcript: str | None = None) -> Voice:
        """The voice of a recording, a saved voice's file or a name. Without a transcript it speaks cross-lingually."""
        return self._frontend.voice(source, transcript)

    def pieces(self, text: str, normalize: bool = True) -> list[str]:
        """What the talker is given for `text`: the pieces that it speaks one after another."""
        return checked_pieces(text, self._frontend.tokenizer, normalize=normalize)

    def speak(
        self,
        text: Text,
        voice: VoiceChoice,
        *,
        seed: int | None = None,
        instruct: str | None = None,
        temperature: float = 1.0,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        speed: float = 1.0,
        normalize: bool = True,
        sample_rate: int | None = None,
    ) -> np.ndarray:
        """Audio (samples,) in float32. `text` may also be text ids, or a plain or async iterator of pieces of text."""
        sampling = Sampling.checked(seed, temperature, min_tokens, max_tokens)
        speed = number_within("speed", speed, *SPEEDS)
        rate = checked_rate(sample_rate)
        voice = self._chosen(voice)
        plan = self._planner(voice).offline
        with self._admission.enter() as request:
            prompts = self._prompter(_blocking(text, request), voice, instruct, normalize)
            readers = self._readers(prompts, sampling, request)
            chunks = self._pipeline.audio(readers, plan, voice, request, live=False, speed=speed)
            audio = np.concatenate(list(self._at_rate(chunks, rate)))
        request.warn_if_cut_off(stacklevel=2)
        return audio

    def stream(
        self,
        text: Text,
        voice: VoiceChoice,
        *,
        seed: int | None = None,
        instruct: str | None = None,
        temperature: float = 1.0,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        speed: float = 1.0,
        normalize: bool = True,
        left_context: int = Chunking.left_context,
        first_chunk: int | None = Chunking.first_chunk,
        max_chunk: int = Chunking.max_chunk,
        early_first_chunk: bool = False,
        sample_rate: int | None = None,
        offline: bool = False,
        trim_silence: bool = True,
    ) -> AudioStream:
        """Chunks of audio as they are made. Sizes are in speech tokens; chunks grow up to `max_chunk`.

        With `trim_silence` the audio begins 50 ms before its first sound.
        With `offline` the chunks are long and join to exactly the audio of `speak`, to write it away in bounded memory.
        """
        sampling = Sampling.checked(seed, temperature, min_tokens, max_tokens)
        speed = number_within("speed", speed, *SPEEDS)
        rate = checked_rate(sample_rate)
        chunking = Chunking(
            whole_number("left_context", left_context, 0),
            None if first_chunk is None else whole_number("first_chunk", first_chunk, 1),
            whole_number("max_chunk", max_chunk, 1),
            bool(early_first_chunk),
        )
        voice = self._chosen(voice)
        planner = self._planner(voice)
        request = self._admission.enter()
        try:
            arriving = None
            if isinstance(text, AsyncIterable):
                arriving = request.track(AsyncText(text))
                loop = running_loop()
                if loop:  # otherwise the stream's first reader decides on the loop
                    arriving.start(loop)
            live = not offline
            prompts = self._prompter(arriving or text, voice, instruct, normalize)
            readers = self._readers(prompts, sampling, request, live)
            # The pace so far says nothing of text that is still to arrive.
            has_time = self._pipeline.has_time(request.playback) if prompts.ready else never
            plan: Plan = planner.offline
            if live:
                plan = partial(planner.streaming, chunking=chunking, has_time=has_time)
            trim = live and bool(trim_silence)
            chunks = self._pipeline.audio(readers, plan, voice, request, live=live, speed=speed, trim_silence=trim)
            return AudioStream(self._alive_during(self._at_rate(chunks, rate)), request, arriving)
        except BaseException:
            request.close()
            raise

    def tokens(
        self,
        text: Text,
        voice: VoiceChoice,
        *,
        seed: int | None = None,
        instruct: str | None = None,
        temperature: float = 1.0,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        normalize: bool = True,
    ) -> np.ndarray:
        """Speech tokens (n,), 25 to a second."""
        sampling = Sampling.checked(seed, temperature, min_tokens, max_tokens)
        voice = self._chosen(voice)
        with self._admission.enter() as request:
            prompts = self._prompter(_blocking(text, request), voice, instruct, normalize)
            with closing(self._readers(prompts, sampling, request)) as readers:
                tokens = [token for read in readers for token in read(UNLIMITED)]
        request.warn_if_cut_off(stacklevel=2)
        return np.array(tokens, np.int64)

    def mel(self, tokens: Any, voice: VoiceChoice, streaming: bool = False) -> np.ndarray:
        """The mel (80, 2n) of n tokens. `streaming` applies the chunk mask."""
        ids = checked_ids("speech tokens", tokens, self._dims.flow.encoder.vocab)
        voice = self._chosen(voice)
        planner = self._planner(voice, len(ids))
        read = reader_of(iter(ids))
        windows = planner.streaming(read, WHOLE) if streaming else planner.offline(read)
        with self._admission.enter() as request:
            return self._pipeline.mel(windows, voice, request)

    def vocode(self, mel: Any, noise: Any = None) -> np.ndarray:
        """The audio (480 * frames,) of a mel. `noise` (samples, 9) replaces the source's fixed noise."""
        mel, vocoder = _checked_floats("mel", mel, (self._dims.mel.bins, None)), self._dims.vocoder
        if noise is not None:
            noise = _checked_floats("noise", noise, (mel.shape[1] * vocoder.samples_per_frame, vocoder.harmonics))
            noise = noise.reshape(mel.shape[1], vocoder.samples_per_frame, vocoder.harmonics)
        with self._admission.enter() as request:
            return self._pipeline.vocode(mel, noise, request)

    def convert(
        self, source: AudioSource, voice: VoiceChoice, *, speed: float = 1.0, sample_rate: int | None = None
    ) -> np.ndarray:
        """Voice conversion: what is said in the recording `source`, in another voice."""
        speed = number_within("speed", speed, *SPEEDS)
        rate = checked_rate(sample_rate)
        voice = self._chosen(voice)
        plan = self._planner(voice).offline
        with self._admission.enter() as request:
            ids = checked_ids("recording's tokens", self._frontend.speech_tokens(source), self._dims.flow.encoder.vocab)
            readers = (reader_of(iter(ids)) for _ in range(1))
            chunks = self._pipeline.audio(readers, plan, voice, request, live=False, speed=speed)
            return np.concatenate(list(self._at_rate(chunks, rate)))

    def cache_stats(self) -> CacheStats:
        """The flow's cache: its hits and misses so far, and its size."""
        return self._pipeline.flow_worker.cache.stats()

    def warm_up(self) -> None:
        """On a GPU, record the usual shapes as CUDA graphs now, so that no request waits for that."""
        self._frontend.warm_up()
        self._pipeline.warm_up()

    def close(self) -> None:
        """Stop the threads. Requests in flight end with an error."""
        self._admission.close()
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chosen(self, voice: VoiceChoice) -> Voice:
        if isinstance(voice, str | os.PathLike):
            return self.voice(voice)
        return self._frontend.fitted(voice)

    def _planner(self, voice: Voice, tokens: int = UNLIMITED) -> Planner:
        planner = self._pipeline.planner(voice)
        planner.check_room(tokens)
        return planner

    def _readers(self, prompts: Prompts, sampling: Sampling, request: Request, live: bool = False) -> Generator[Read]:
        talker = self._pipeline.talker
        if prompts.ready:
            talker.check(prompts.ready, sampling)
            if not live and isinstance(talker, LocalTalker):
                return grouped_readers(talker, prompts, sampling, request, self._admission.__len__)
        return self._pipeline.token_readers(prompts, sampling, request)

    def _at_rate(self, chunks: Generator[np.ndarray], rate: int | None) -> Generator[np.ndarray]:
        if rate is None or rate == self.sample_rate:
            return chunks
        return resampled(chunks, self.sample_rate, rate)

    def _alive_during(self, chunks: Generator[np.ndarray]) -> Generator[np.ndarray]:
        """Pass the chunks on while holding `self`, so that dropping the Synthesizer does not end its streams."""
        yield from chunks


def _blocking(text: Text, request: Request) -> Text:
    """The text, for a call that waits for all of it."""
    if not isinstance(text, AsyncIterable):
        return text
    arriving = request.track(AsyncText(text))
    arriving.start_for_blocking_reader()
    return arriving


def _checked_floats(name: str, values: Any, shape: tuple[int, int | None]) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.array(as_array(values), np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise CosyExportError(f"The {name} must be an array of numbers ({error}).") from error
    if array.ndim != 2 or not array.size or array.shape != (shape[0], shape[1] or array.shape[1]):
        raise CosyExportError(f"The {name} has shape {array.shape}. Give ({shape[0]}, {shape[1] or 'frames'}).")
    if not np.isfinite(array).all():
        raise CosyExportError(f"The {name} has values that are NaN or infinite. Check what made it.")
    return array
