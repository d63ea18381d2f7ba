"""One line in the log for each request. It never holds a client's text, its query or its key."""

from __future__ import annotations

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cosyexport.progress import log
from cosyexport.serving.protocol import CLIENT_GONE

PROBES = "/health", "/ready", "/metrics"  # machines ask for these every few seconds
OUTCOME = "cosyexport.outcome"  # the key in a request's scope


class RequestLog:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        outcome = scope[OUTCOME] = {"status": CLIENT_GONE, "details": ""}

        async def watching_send(message: Message) -> None:
            if message["type"] == "websocket.accept" or "status" in message:
                outcome["status"] = message.get("status", 101)
            await send(message)

        started_at = time.perf_counter()
        try:
            await self._app(scope, receive, watching_send)
        except Exception:
            outcome["status"] = 500
            raise
        finally:
            log_request(scope, outcome["status"], time.perf_counter() - started_at, outcome["details"])


def note_outcome(scope: Scope, status: int, details: str = "") -> None:
    """For a request whose status line does not tell how it ended."""
    scope[OUTCOME].update(status=status, details=details)


def log_request(scope: Scope, status: object, seconds: float, details: object) -> None:
    log.log(
        logging.DEBUG if scope["path"] in PROBES else logging.INFO,
        "%s %s %s %s in %.3f s%s",
        scope["client"][0] if scope.get("client") else "-",
        scope.get("method", "WS"),
        quote(scope["path"][:200]),
        status,
        seconds,
        f": {details}" if details else "",
    )
