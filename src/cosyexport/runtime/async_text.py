"""Text from an async iterator, for a request's thread to read as from a plain one."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from cosyexport.errors import CosyExportError


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class AsyncText:
    """One task reads the iterator, a piece ahead at most. It runs on the caller's event loop, if there is one."""

    def __init__(self, source: AsyncIterable[Any]) -> None:
        self._source = source
        self._arrivals: SimpleQueue[tuple[Any, Future[None]] | BaseException | None] = SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: Future[None] | None = None
        self._failed = False

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Begin to read on `loop`, or on a loop of its own. The first call counts."""
        if self._loop is not None:
            return
        self._loop = loop or asyncio.new_event_loop()
        self._task = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
        if loop is None:
            threading.Thread(target=_run, args=(self._loop,), name="cosyexport-text", daemon=True).start()
        if self._failed:
            self._task.cancel()

    def start_for_blocking_reader(self) -> None:
        if (loop := running_loop()) is not None and self._loop in (None, loop):
            raise CosyExportError(
                "Waiting here would block the event loop that the text comes from. Read `stream` with `async for`."
            )
        self.start(None)

    def fail(self, error: Exception) -> None:
        self._failed = True
        self._arrivals.put(error)
        if self._task is not None:
            with suppress(RuntimeError):  # the loop has been closed
                self._task.cancel()

    def __iter__(self) -> Iterator[Any]:
        while (arrival := self._arrivals.get()) is not None:
            if isinstance(arrival, BaseException):
                raise arrival
            piece, taken = arrival
            with suppress(InvalidStateError):
                taken.set_result(None)
            yield piece

    async def _read(self) -> None:
        try:
            async for piece in self._source:
                taken: Future[None] = Future()
                self._arrivals.put((piece, taken))
                await asyncio.wrap_future(taken)
        except Exception as error:
            self._arrivals.put(error)
        except asyncio.CancelledError:
            self._arrivals.put(CosyExportError("The text was cancelled before its end. Keep its event loop running."))
            raise
        else:
            self._arrivals.put(None)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    """Run the loop until the one task that was handed to it has ended."""

    async def other_tasks() -> None:
        await asyncio.sleep(0)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(other_tasks())
