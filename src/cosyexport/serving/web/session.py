"""`WS /v1/audio/speech/stream`: text in and audio out over one socket, in vllm-omni's protocol."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from cosyexport.errors import CosyExportError
from cosyexport.serving.protocol import (
    CLIENT_GONE,
    SOCKET_MESSAGE,
    ApiError,
    InputText,
    SessionConfig,
    parse_json,
)
from cosyexport.serving.service import Service
from cosyexport.serving.state import GOODBYE_S, State
from cosyexport.serving.web.access import KEY_SUBPROTOCOL
from cosyexport.serving.web.request_log import log_request
from cosyexport.serving.web.synthesis import Speaker, Synthesis
from cosyexport.serving.web.transfer import SLICE_BYTES, check_size, send_within, slices
from cosyexport.serving.web.utterance import Sentence, SocketUtterance

MAX_WAITING_UTTERANCES = 256  # beyond these, the socket is not read until one has been spoken
# Each frame is a write that holds the GIL, so few are best. But clients queue frames by number, and stop reading until
# most are used: so many must play within the client's timeout, or a listener would look stalled.
QUEUED_FRAMES = 30
LIVE_FRAME_UNIT = 1 << 14  # bytes
FILE_FRAME_BYTES = 1 << 20  # a whole file is one frame, up to the size that clients take by default
# Reading a message takes the GIL from the model's threads, so a socket that floods is read in rounds, with rests.
MESSAGES_PER_ROUND = 100
ROUND_S = 0.05
CLOSE_NORMAL = 1000
CLOSE_RESTART = 1012


class Session:
    """One client's WebSocket.

    One task reads messages and another speaks, so that `input.cancel` is heard while audio goes out.
    """

    def __init__(self, socket: WebSocket, state: State, service: Service) -> None:
        self._socket = socket
        self._state = state
        self._service = service
        self._settings = state.settings
        self._speaker: Speaker | None = None
        self._config_was_sent = False
        self._granularity = "none"
        self._utterances: asyncio.Queue[SocketUtterance | None] = asyncio.Queue()  # None closes the socket
        self._unfinished: set[SocketUtterance] = set()  # those that have had no `session.done` yet
        self._finished_one = asyncio.Event()
        self._open: SocketUtterance | None = None  # the one that still takes text
        self._next_index = 0
        self._synthesis: Synthesis | None = None
        self._closing = False
        self._last_active = time.monotonic()
        self._last_frame_bytes = 0

    async def run(self) -> None:
        limit = self._settings.max_sockets
        if len(self._state.sockets) >= limit:
            raise ApiError(429, f"{limit} sockets are already open. Try again shortly.")
        self._state.sockets.add(self._close_when_done)
        try:
            with suppress(ClientDisconnect, WebSocketDisconnect):
                await self._converse()
                if self._state.draining:
                    await self._emit({"type": "websocket.close", "code": CLOSE_RESTART}, GOODBYE_S)
                else:
                    await self._emit({"type": "websocket.close", "code": CLOSE_NORMAL})
        finally:
            self._state.sockets.remove(self._close_when_done)

    async def _converse(self) -> None:
        """Accept the socket, then read and speak side by side until either ends."""
        try:
            async with self._state.until_drained():
                offered = self._socket.scope.get("subprotocols", ())
                await self._socket.accept(KEY_SUBPROTOCOL if KEY_SUBPROTOCOL in offered else None)
                tasks = [asyncio.create_task(self._read_all()), asyncio.create_task(self._speak_all())]
                try:
                    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    ended.pop().result()
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        except ApiError as error:  # the idle timeout or the shutdown
            await self._send_error(error, GOODBYE_S)

    def _close_when_done(self) -> None:
        """Take no new utterance, and close after those that have begun."""
        self._closing = True
        self._utterances.put_nowait(None)

    async def _read_all(self) -> None:
        while True:
            round_ends = time.monotonic() + ROUND_S
            for _ in range(MESSAGES_PER_ROUND):
                await self._read_one()
            await asyncio.sleep(round_ends - time.monotonic())

    async def _read_one(self) -> None:
        message = await self._receive()
        try:
            await self._handle(message)
        except (ClientDisconnect, WebSocketDisconnect):
            raise
        except Exception as error:
            await self._send_error(ApiError.of(error))
        self._last_active = time.monotonic()

    async def _receive(self) -> Message:
        """Wait for the next message, until the socket has been idle for too long."""
        limit = self._settings.idle_timeout
        if self._speaker is None:
            limit = min(limit, self._settings.client_timeout)
        while self._idle_seconds() < limit:
            with suppress(TimeoutError):
                async with asyncio.timeout(limit - self._idle_seconds()):
                    message = await self._socket.receive()
                if message["type"] == "websocket.disconnect":
                    raise ClientDisconnect
                return message
        raise ApiError(408, f"The socket was idle for {limit:g} s, and is closed. Open another.")

    def _idle_seconds(self) -> float:
        if self._synthesis is not None:
            return 0
        return time.monotonic() - self._last_active

    async def _handle(self, received: Message) -> None:
        if received.get("text") is None:
            raise ApiError(400, "Messages are JSON in text frames, and this frame was binary.")
        data = received["text"].encode()
        self._config_was_sent |= b'"session.config"' in data  # also one that cannot be parsed
        check_size(len(data), self._settings, "message")
        message = parse_json(SOCKET_MESSAGE, data, self._settings.max_characters)
        if isinstance(message, SessionConfig):
            await self._configure(message)
        elif isinstance(message, InputText):
            await self._add_text(message.text)
        elif message.type == "input.done":
            await self._end_utterance()
        elif message.type == "input.cancel":
            await self._cancel()
        else:
            self._close()

    async def _configure(self, config: SessionConfig) -> None:
        if self._open is not None:
            raise ApiError(400, "session.config cannot change an utterance that has begun. Send input.done first.")
        place: AbstractContextManager[object] = nullcontext()
        if config.ref_audio is not None:  # encoding a recording is real work
            place = self._state.place()
        with place:
            self._speaker = await self._state.in_thread(Speaker.of, config, self._service, "wav", config.live)
        self._granularity = config.granularity

    async def _add_text(self, text: str) -> None:
        characters = len(text)
        if self._open is not None:
            characters += self._open.characters
        limit = self._settings.max_characters
        if characters > limit:
            message = f"This text is dropped: an utterance may have {limit} characters. Send input.done, then go on."
            raise ApiError(400, message, "text")
        if text:
            (await self._open_utterance()).add(text)

    async def _end_utterance(self) -> None:
        if self._speaker is None and self._config_was_sent:  # vllm-omni's clients wait for this, whatever the errors
            await self._send_json("session.done", utterance_index=self._next_index, total_sentences=0)
            self._next_index += 1
        else:
            (await self._open_utterance()).end()
            self._open = None

    async def _open_utterance(self) -> SocketUtterance:
        """Return the utterance that takes text, and begin one if there is none."""
        if self._open is not None:
            return self._open
        if self._speaker is None:
            raise ApiError(400, "The socket has no configuration yet. Send a valid session.config first.")
        while len(self._unfinished) >= MAX_WAITING_UTTERANCES:
            self._finished_one.clear()
            await self._finished_one.wait()
        if self._closing:
            raise ApiError(503, "The socket is closing, and takes no new utterance. Open another.")
        patience_s = min(self._settings.client_timeout, self._settings.idle_timeout)
        self._open = SocketUtterance(self._next_index, self._speaker, self._granularity, patience_s)
        self._next_index += 1
        self._unfinished.add(self._open)
        self._utterances.put_nowait(self._open)
        return self._open

    async def _cancel(self) -> None:
        """Drop all that has not been spoken. There is always an answer, even if that was nothing."""
        if all(utterance.cancelled for utterance in self._unfinished):
            await self._open_utterance()
        for utterance in self._unfinished:
            utterance.cancel()
        self._open = None
        if self._synthesis is not None:
            self._synthesis.stop()

    def _close(self) -> None:
        """Close once all is spoken. An utterance that never got its `input.done` is dropped."""
        if self._open is not None:
            self._open.cancel()
            if self._synthesis is not None and self._unfinished == {self._open}:
                self._synthesis.stop()
            self._open = None
        if not self._closing:
            self._close_when_done()

    async def _speak_all(self) -> None:
        while utterance := await self._utterances.get():
            done: dict[str, Any] = {"utterance_index": utterance.index}
            done["total_sentences"] = await self._speak_utterance(utterance)
            self._unfinished.remove(utterance)
            self._finished_one.set()
            if utterance.cancelled:
                done["cancelled"] = True
            await self._send_json("session.done", **done)

    async def _speak_utterance(self, utterance: SocketUtterance) -> int:
        """Speak its sentences in order, and return how many there were."""
        count = 0
        try:
            async for sentence in utterance.sentences(self._service.tokenizer):
                failed = await self._speak(utterance, sentence, count)
                count += 1
                if failed and isinstance(sentence.text, AsyncIterator):  # the rest would begin in mid-sentence
                    await utterance.discard_rest()
        except CosyExportError as error:  # the text was refused while it was being cut
            await self._send_error(ApiError(400, str(error), "text"), utterance_index=utterance.index)
            await utterance.discard_rest()
        return count

    async def _speak(self, utterance: SocketUtterance, sentence: Sentence, number: int) -> bool:
        """Speak one sentence, and return whether it failed."""
        speaker = utterance.speaker
        if number > 0:  # the silence before it is the pause after the last one
            speaker = speaker.untrimmed()
        position = {"utterance_index": utterance.index, "sentence_index": number}
        synthesis = self._synthesis = Synthesis(self._state)
        started_at = time.perf_counter()
        status = CLIENT_GONE
        sent = 0
        frame_bytes = self._frame_bytes(speaker)

        async def send_audio(part: bytes) -> None:
            nonlocal sent
            for frame in slices(part, frame_bytes):
                if not synthesis.stopped:
                    await self._emit({"type": "websocket.send", "bytes": frame})
                    sent += len(frame)

        try:
            audio = {"format": speaker.format.name, "sample_rate": speaker.rate, "channels": 1}
            await self._send_json("audio.start", **position, sentence_text=sentence.shown, **audio)
            with self._state.place():
                await self._state.in_thread(synthesis.start, self._service, speaker, sentence.text)
                await synthesis.deliver(send_audio)
            if not utterance.cancelled:
                status = 200
        except (ClientDisconnect, WebSocketDisconnect):
            raise
        except asyncio.CancelledError:
            if self._state.draining:
                status = 503
            raise
        except Exception as error:
            failure = ApiError.of(error)
            status = failure.status
            where: dict[str, Any] = dict(position)
            if sent:
                where["partial_audio"] = True
            await self._send_error(failure, **where)
        finally:
            synthesis.stop()
            self._synthesis = None
            self._last_active = time.monotonic()
            details = synthesis.record(status, "socket")
            log_request(self._socket.scope, status, time.perf_counter() - started_at, details)
        failed = status not in (200, CLIENT_GONE)
        await self._send_json("audio.done", **position, total_bytes=sent, error=failed, cut_off=synthesis.cut_off)
        return failed

    def _frame_bytes(self, speaker: Speaker) -> int:
        if not speaker.live:
            return FILE_FRAME_BYTES
        seconds = self._settings.client_timeout / QUEUED_FRAMES
        units = round(min(seconds * speaker.bytes_per_s, SLICE_BYTES) / LIVE_FRAME_UNIT)
        return max(1, units) * LIVE_FRAME_UNIT

    async def _send_error(self, error: ApiError, seconds: float | None = None, **more: Any) -> None:
        fields = {name: value for name, value in error.fields().items() if name != "type"}
        text = json.dumps({"type": "error", **fields, **more})
        await self._emit({"type": "websocket.send", "text": text}, seconds)

    async def _send_json(self, kind: str, **fields: Any) -> None:
        await self._emit({"type": "websocket.send", "text": json.dumps({"type": kind, **fields})})

    async def _emit(self, message: Message, seconds: float | None = None) -> None:
        """Send a message in time. It waits for the client to take the frame before it, so a large one earns more."""
        factor = self._speaker.timeout_factor if self._speaker else 1
        allowed = self._settings.client_timeout * max(factor, self._last_frame_bytes / SLICE_BYTES)
        try:
            await send_within(seconds or allowed, self._socket.send, message)
        except RuntimeError:  # what Starlette and uvicorn raise once the socket has been closed
            raise ClientDisconnect from None
        self._last_frame_bytes = len(message.get("bytes", b""))
