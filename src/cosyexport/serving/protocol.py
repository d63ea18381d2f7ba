"""The body of `POST /v1/audio/speech`, with OpenAI's fields and vllm-omni's, and errors in OpenAI's shape."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import JSONResponse

from cosyexport.errors import BusyError, CosyExportError, SynthesisError
from cosyexport.progress import log
from cosyexport.runtime.acoustic.windows import Chunking
from cosyexport.speaking.utterance import Delivery

MAX_TOKENS = 2048  # for each piece of the text, as in vllm-omni
MAX_SHORT_TEXT = 2000  # characters of a name, an instruction or a transcript
SPARE_PUNCTUATION = 10_000
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

ShortText = Annotated[str, Field(max_length=MAX_SHORT_TEXT)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class ApiError(CosyExportError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        """A fault's details may name the server's files and hosts, so they go to the log alone."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, CosyExportError) and not isinstance(error, SynthesisError):
            return cls(429 if isinstance(error, BusyError) else 400, str(error))
        log.error("A request failed: %s: %s", type(error).__name__, error)
        return cls(500, "The speech could not be made. Try again; the server's log has the cause.")

    def fields(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        code = "request_too_large" if self.status == 413 else HTTPStatus(self.status).name.lower()
        message = str(self).encode("utf-8", "replace").decode("utf-8")
        return {"message": message, "type": kind, "param": self.param, "code": code}

    def response(self) -> JSONResponse:
        return JSONResponse({"error": self.fields()}, self.status, HEADERS.get(self.status))


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the field that a client's mistake is in."""
    try:
        yield
    except (BusyError, SynthesisError):
        raise
    except CosyExportError as error:
        raise ApiError(400, str(error), param) from error


class VoiceId(BaseModel):
    id: ShortText


class SpeechRequest(BaseModel):
    """A field that is unknown is refused: ignoring it would give other speech than was asked for."""

    model_config = ConfigDict(strict=True, extra="forbid")

    input: str
    model: ShortText | None = None
    voice: ShortText | VoiceId | None = Field(None, validation_alias=AliasChoices("voice", "speaker"))
    instructions: ShortText | None = None
    response_format: Literal["mp3", "wav", "pcm", "flac", "opus"] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    stream_format: Literal["audio", "sse"] | None = None

    stream: bool | None = None
    ref_audio: str | None = None
    ref_text: ShortText | None = None
    seed: int | None = None
    max_new_tokens: Tokens | None = Field(None, validation_alias=AliasChoices("max_new_tokens", "max_tokens"))
    initial_codec_chunk_frames: Tokens | None = None
    sample_rate: int | None = None
    language: ShortText | None = None  # these two follow from the text and the other fields
    task_type: ShortText | None = None

    min_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    temperature: float | None = None
    normalize: bool | None = None

    @classmethod
    def parse(cls, body: bytes, max_characters: int) -> SpeechRequest:
        # Megabytes of tiny values would take many times their size once parsed.
        if sum(map(body.count, b",[{")) > max_characters + SPARE_PUNCTUATION:
            raise ApiError(400, "The body has too many values. Send one JSON object, with the text in parts.")
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = str(first["loc"][0])[:100] if first["loc"] else None
            said = "This server has no such field, or it is given twice" if first["type"] == "extra_forbidden" else None
            raise ApiError(400, f"{param or 'The body'}: {said or first['msg']}.", param) from None

    @property
    def mode(self) -> str:
        """`whole`, `audio` or `sse`."""
        return self.stream_format or ("sse" if self.stream else "whole")

    @property
    def format(self) -> str:
        return self.response_format or "mp3"

    @property
    def voice_name(self) -> str | None:
        return self.voice.id if isinstance(self.voice, VoiceId) else self.voice

    def delivery(self) -> Delivery:
        """Another speed stretches whole windows, so such a stream has those for its chunks."""
        speed = self.speed or 1.0
        chunking = Chunking(first_chunk=self.initial_codec_chunk_frames or None)
        return Delivery(
            seed=self.seed,
            instruct=self.instructions,
            speed=speed,
            temperature=1.0 if self.temperature is None else self.temperature,
            min_tokens=self.min_tokens,
            max_tokens=self.max_new_tokens,
            normalize=self.normalize is not False,
            chunking=chunking if self.mode != "whole" and speed == 1 else None,
        )


def inline_audio(url: str) -> bytes:
    """The content of a data URL. No other kind is opened."""
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise CosyExportError("ref_audio must be inline, as data:audio/wav;base64,... The server opens no URL or path.")
    try:
        return base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError as error:
        raise CosyExportError(f"ref_audio is not valid base64 ({error}). Encode the file again.") from error
