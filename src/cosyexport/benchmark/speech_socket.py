"""A client of any server that also speaks vllm-omni's `WS /v1/audio/speech/stream`."""

from __future__ import annotations

import itertools
import json
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import httpx
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from cosyexport.benchmark.clients import Chunk
from cosyexport.benchmark.speech_api import PCM_RATE, TIMEOUT_S, SpeechApi, pcm_chunks, refusal
from cosyexport.errors import CosyExportError

BUSY_CODE = "too_many_requests"


class SpeechSocket(SpeechApi):
    """Speaks over sockets, which it keeps open as HTTP keeps its connections. Models and voices go over HTTP."""

    def __init__(self, url: str, api_key: str | None) -> None:
        super().__init__("http" + url.removeprefix("ws").rstrip("/").removesuffix("/stream"), api_key)
        self.url = "ws" + self.root.removeprefix("http") + "/audio/speech/stream"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._idle: deque[ClientConnection] = deque()
        self._opened = ExitStack()

    def close(self) -> None:
        self._opened.close()
        super().close()

    def speak(self, body: dict[str, Any], streaming: bool) -> Iterator[Chunk]:
        config = body | {"response_format": "pcm", "stream_audio": streaming}
        text = config.pop("input")
        with self._connected() as link:
            link.send(json.dumps({"type": "session.config", **config}))
            link.send(json.dumps({"type": "input.text", "text": text}))
            link.send(json.dumps({"type": "input.done"}))
            rate = self._parsed(link.recv(TIMEOUT_S)).get("sample_rate", PCM_RATE)
            frames = self._audio_frames(link)
            first = next(frames, b"")
            if not first:
                raise CosyExportError(f"{self.url} sent no audio. Check that it speaks vllm-omni's protocol.")
            if not streaming:
                first += b"".join(frames)
            yield from pcm_chunks(itertools.chain([first], frames), rate)

    def _audio_frames(self, link: ClientConnection) -> Iterator[bytes]:
        while True:
            message = link.recv(TIMEOUT_S)
            if isinstance(message, bytes):
                yield message
            elif self._parsed(message).get("type") == "session.done":
                return

    def _parsed(self, message: str | bytes) -> dict[str, Any]:
        """The fields of a message. One that reports an error is raised."""
        fields = dict(json.loads(message))
        if fields.get("type") == "error":
            status = httpx.codes.TOO_MANY_REQUESTS if fields.get("code") == BUSY_CODE else httpx.codes.BAD_REQUEST
            raise refusal(self.url, status, str(fields.get("message")))
        return fields

    @contextmanager
    def _connected(self) -> Iterator[ClientConnection]:
        """Lend a socket. One that is left in the middle of an answer is closed."""
        try:
            with ExitStack() as unfinished:
                link = self._idle_or_new()
                unfinished.callback(link.close)
                yield link
                unfinished.pop_all()
            self._idle.append(link)
        except InvalidStatus as error:
            raise refusal(self.url, error.response.status_code, error.response.reason_phrase) from error
        except (OSError, WebSocketException, ValueError, TypeError) as error:
            raise CosyExportError(
                f"{self.url} gave no complete answer ({error!r}). Check --url and the server."
            ) from error

    def _idle_or_new(self) -> ClientConnection:
        with suppress(IndexError):
            link = self._idle.popleft()
            if link.state is State.OPEN:
                return link
        address = parse_uri(self.url)
        # Given a connection, the library follows no proxy or redirect, which would take the key elsewhere.
        direct = self._opened.enter_context(socket.create_connection((address.host, address.port), TIMEOUT_S))
        direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        direct.settimeout(None)
        return self._opened.enter_context(
            connect(self.url, sock=direct, additional_headers=self._headers, max_size=None)
        )
