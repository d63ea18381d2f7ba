"""One text on its way from the Synthesizer to a client: an HTTP request, or one sentence on a socket."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from cosyexport.options import SynthesisOptions
from cosyexport.runtime.acoustic.windows import Chunking
from cosyexport.runtime.stream import AudioStream
from cosyexport.runtime.voices.voice import Voice
from cosyexport.serving.protocol import ApiError, SpeechOptions, blaming, inline_audio
from cosyexport.serving.service import Service
from cosyexport.serving.state import State
from cosyexport.serving.web.encoding import FORMATS, AudioFormat, Encoder
from cosyexport.synthesizer import Text

MAX_WHOLE_SECONDS = 1800  # an answer that is not streamed is held in memory
SLOW_BYTES_PER_S = 24000  # a client that reads at this rate makes progress within the default client timeout


@dataclass(frozen=True)
class Speaker:
    """A client's options, checked and ready for any text."""

    voice: Voice
    synthesis: SynthesisOptions
    format: AudioFormat
    rate: int

    @classmethod
    def of(cls, options: SpeechOptions, service: Service, default_format: str, live: bool) -> Speaker:
        """Check the options and find the voice. This may encode a recording, so it is not for the event loop."""
        kind = FORMATS[options.response_format or default_format]
        rate = options.sample_rate or kind.default_rate or service.tts.sample_rate
        if kind.rates and rate not in kind.rates:
            rates = ", ".join(map(str, kind.rates))
            raise ApiError(400, f"{kind.name} cannot hold {rate} Hz. Use pcm or wav, or one of {rates}.", "sample_rate")
        chunking = None
        if live:
            chunking = Chunking(first_chunk=options.initial_codec_chunk_frames or None)
        synthesis = SynthesisOptions(
            seed=options.seed,
            instruct=options.instructions,
            speed=options.speed or 1.0,
            temperature=1.0 if options.temperature is None else options.temperature,
            min_tokens=options.min_tokens,
            max_tokens=options.max_new_tokens,
            normalize=options.normalize is not False,
            trim_silence=options.trim_silence is not False,
            chunking=chunking,
            sample_rate=rate,
        )
        voice = _voice(options, service)
        if options.x_vector_only_mode:
            voice = Voice(speaker=voice.speaker)
        return cls(voice, synthesis, kind, rate)

    def untrimmed(self) -> Speaker:
        return replace(self, synthesis=replace(self.synthesis, trim_silence=False))

    @property
    def live(self) -> bool:
        return self.synthesis.chunking is not None

    @property
    def bytes_per_s(self) -> float:
        return self.rate * self.format.bits_per_sample / 8

    @property
    def timeout_factor(self) -> float:
        """How much longer the client may take. One that reads as it plays is slow if the audio has few bytes."""
        if not self.live:
            return 1
        return max(1, SLOW_BYTES_PER_S / self.bytes_per_s)


def _voice(options: SpeechOptions, service: Service) -> Voice:
    if options.ref_audio is not None:
        with blaming("ref_audio"):
            return service.voice_of(inline_audio(options.ref_audio), options.ref_text)
    if options.ref_text:
        raise ApiError(400, "ref_text is the transcript of ref_audio. Send both, or neither.", "ref_text")
    with blaming("voice"):
        return service.voices.get(options.voice_name)


class Synthesis:
    """The speech of one text. Call `start` on a thread, then `deliver`, and in any case `stop` and `record`."""

    _speaker: Speaker
    _encoder: Encoder

    def __init__(self, state: State) -> None:
        self._state = state
        self._stream: AudioStream | None = None
        self._started_at = time.perf_counter()
        self._first_audio_s: float | None = None
        self.seconds = 0.0  # of the audio made so far
        self.stopped = False

    @property
    def cut_off(self) -> bool:
        return self._stream is not None and self._stream.cut_off

    def start(self, service: Service, speaker: Speaker, text: Text) -> None:
        self._speaker = speaker
        self._encoder = speaker.format.encoder(speaker.rate, speaker.live)
        self._stream = service.tts.stream(text, speaker.voice, **speaker.synthesis.stream_arguments())
        if self.stopped:
            self._stream.close()

    def stop(self) -> None:
        """End the work at once. `deliver` then returns without sending more."""
        self.stopped = True
        if self._stream is not None:
            self._stream.close()

    async def deliver(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Send the parts of a live answer as they are made, or else the whole file as one part. None is empty."""
        assert self._stream is not None
        parts = []
        async for chunk in self._stream:
            self.seconds += len(chunk) / self._speaker.rate
            if self._speaker.live:
                await self._send(send, await self._encoded(self._encoder.write, chunk))
            elif self.seconds <= MAX_WHOLE_SECONDS:
                parts.append(await self._encoded(self._encoder.write, chunk))
            else:
                raise ApiError(400, f"The speech is over the limit of {MAX_WHOLE_SECONDS} s. Stream it.", "input")
        if not self.stopped:
            await self._send(send, b"".join([*parts, await self._encoded(self._encoder.finish)]))

    def record(self, status: int, mode: str) -> str:
        """Count it in the metrics. Returns what the log is to say of it."""
        metrics = self._state.metrics
        metrics.requests.labels(status).inc()
        metrics.audio.inc(self.seconds)
        if status == 200:
            metrics.cut_off.inc(self.cut_off)
            metrics.duration.labels(mode).observe(time.perf_counter() - self._started_at)
        if self._first_audio_s is None:
            return ""
        metrics.first_audio.labels(mode).observe(self._first_audio_s)
        audio = f"{self.seconds:.2f} s of {self._speaker.format.name}"
        details = f"{audio}, first audio after {self._first_audio_s:.3f} s"
        if self.cut_off:
            details += ", cut off"
        return details

    async def _encoded(self, encode: Callable[..., bytes], *chunk: object) -> bytes:
        if self._encoder.is_quick:
            return encode(*chunk)
        return await self._state.in_thread(encode, *chunk)

    async def _send(self, send: Callable[[bytes], Awaitable[None]], part: bytes) -> None:
        if part and not self.stopped:
            if self._first_audio_s is None:
                self._first_audio_s = time.perf_counter() - self._started_at
            await send(part)
