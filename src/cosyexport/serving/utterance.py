"""The blocking half of a speech request: from its body to the parts of its answer. Runs off the event loop."""

from __future__ import annotations

import base64
import json
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from cosyexport.runtime.stream import AudioStream
from cosyexport.runtime.voices.voice import Voice
from cosyexport.serving.encoding import MEDIA_TYPES, encode_live, encode_whole
from cosyexport.serving.protocol import ApiError, SpeechRequest, blaming, inline_audio
from cosyexport.serving.service import Service

MAX_WHOLE_SECONDS = 1800  # an answer that is not streamed is held in memory
PART_BYTES = 1 << 20


class Utterance:
    """`headers` and `mode` are known once the first part is there. `cancel` may be called from any thread."""

    def __init__(self, service: Service, chunked: bool) -> None:
        self._service, self._chunked, self._rate = service, chunked, service.tts.sample_rate
        self._stream: AudioStream | None = None
        self._cancelled = False
        self.headers: dict[str, str] = {"X-Sample-Rate": str(self._rate)}
        self.mode = "whole"
        self.samples = 0
        self.complete = False  # the last part has been given, after which a client may well hang up

    @property
    def seconds(self) -> float:
        return self.samples / self._rate

    @property
    def cut_off(self) -> bool:
        return self._stream is not None and self._stream.cut_off

    def cancel(self) -> None:
        self._cancelled = True
        if self._stream is not None:
            self._stream.close()

    def parts(self, body: bytes) -> Generator[bytes]:
        request = SpeechRequest.parse(body, self._service.settings.max_characters)
        self._check(request)
        self.mode, delivery = request.mode, request.delivery()
        self.headers["Content-Type"] = "text/event-stream" if self.mode == "sse" else MEDIA_TYPES[request.format]
        self._stream = delivery.chunks(self._service.tts, request.input, self._voice(request))
        with self._stream:
            if not self._cancelled:
                answer = {"whole": self._whole, "audio": self._live, "sse": self._events}[self.mode]
                yield from answer(request, self._counted(self._stream))

    def _check(self, request: SpeechRequest) -> None:
        with blaming("input"):
            self._service.check_length(request.input)
        if request.sample_rate not in (None, self._rate):
            raise ApiError(400, f"This model speaks at {self._rate} Hz only. Leave out sample_rate.", "sample_rate")
        if request.ref_text and request.ref_audio is None:
            raise ApiError(400, "ref_text is the transcript of ref_audio. Send both, or neither.", "ref_text")
        if request.mode == "audio" and not self._chunked:
            message = "Over HTTP/1.0 a broken stream looks complete. Use HTTP/1.1, also in a proxy, or sse."
            raise ApiError(400, message, "stream_format")

    def _voice(self, request: SpeechRequest) -> Voice:
        if request.ref_audio is None:
            with blaming("voice"):
                return self._service.named_voice(request.voice_name)
        with blaming("ref_audio"):
            return self._service.tts.voice(inline_audio(request.ref_audio), request.ref_text)

    def _counted(self, stream: AudioStream) -> Iterator[np.ndarray]:
        for chunk in stream:
            self.samples += len(chunk)
            if self.mode == "whole" and self.seconds > MAX_WHOLE_SECONDS:
                raise ApiError(400, f"The speech is over the limit of {MAX_WHOLE_SECONDS} s. Stream it.", "input")
            yield chunk

    def _whole(self, request: SpeechRequest, chunks: Iterator[np.ndarray]) -> Iterator[bytes]:
        file = encode_whole(chunks, request.format, self._rate)
        self.headers |= {"Content-Length": str(len(file)), "X-Cut-Off": json.dumps(self.cut_off)}
        for start in range(0, len(file), PART_BYTES):
            self.complete = start + PART_BYTES >= len(file)
            yield file[start : start + PART_BYTES]

    def _live(self, request: SpeechRequest, chunks: Iterator[np.ndarray]) -> Iterator[bytes]:
        self.headers |= {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return encode_live(chunks, request.format, self._rate)

    def _events(self, request: SpeechRequest, chunks: Iterator[np.ndarray]) -> Iterator[bytes]:
        for part in self._live(request, chunks):
            yield event("delta", audio=base64.b64encode(part).decode("ascii"), response_format=request.format)
        self.complete = True
        yield event("done", usage=self._usage(request), cut_off=self.cut_off)

    def _usage(self, request: SpeechRequest) -> dict[str, int]:
        dims = self._service.dims
        text = len(self._service.tts._frontend.tokenizer.encode(request.input))
        frames = self.samples * (request.speed or 1) / dims.vocoder.samples_per_frame
        speech = round(frames / dims.flow.frames_per_token)
        return {"input_tokens": text, "output_tokens": speech, "total_tokens": text + speech}


def event(kind: str, **fields: Any) -> bytes:
    name = f"speech.audio.{kind}"
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n".encode("ascii")
