"""Just enough of an OpenAI-compatible client to list a server's models and stream a completion."""

from __future__ import annotations

import http.client
import json
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from cosyexport.errors import BusyError, CosyExportError, SynthesisError

CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
DEFAULT_PORTS = {"http": http.client.HTTP_PORT, "https": http.client.HTTPS_PORT}
MAX_ANSWER_BYTES = 1 << 22
QUOTED_CHARACTERS = 300


class OpenAIClient:
    """Each request has a connection of its own, straight to the server: no proxy, no redirect."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._connect, self._host, self._port, self._root = _parse_url(url)
        if not 0 < timeout < math.inf:
            raise CosyExportError(f"The talker's timeout must be a positive number of seconds, not {timeout}.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise CosyExportError("The talker's API key has a line break or a character outside ASCII. Copy it again.")
        self.name, self._timeout = f"The talker at {url}", timeout
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def models(self) -> list[dict[str, Any]]:
        with self._request("GET", "/models") as response:
            if response.status == http.client.INTERNAL_SERVER_ERROR:
                return []  # transformers 5.17 fails here while its download cache does not exist
            self._check_status(response, "/models")
            answer = response.read(MAX_ANSWER_BYTES)
        try:
            return [{**card, "id": str(card["id"])} for card in json.loads(answer)["data"]]
        except (ValueError, KeyError, TypeError) as error:
            raise self._not_openai(answer) from error

    def complete(self, request: dict[str, Any]) -> Generator[tuple[str, str | None], None, None]:
        """The text as it arrives, its last piece with the finish reason. A stream that has none was cut short."""
        with self._request("POST", "/completions", request | {"stream": True}) as response:
            self._check_status(response, "/completions")
            deadline = time.monotonic() + self._timeout
            while line := response.readline(MAX_ANSWER_BYTES):
                text, reason = self._parse_event(line)
                if text or reason:
                    yield text, reason
                    deadline = time.monotonic() + self._timeout
                if reason:
                    return
                if time.monotonic() > deadline:  # keep-alive lines hold off the socket's own timeout
                    raise TimeoutError
        raise SynthesisError(f"{self.name} ended its stream before the speech was finished. See the server's log.")

    def _parse_event(self, line: bytes) -> tuple[str, str | None]:
        field, _, data = line.strip().partition(b":")
        if field in (b"", b"event", b"id", b"retry") or data.strip() == b"[DONE]" or not line.endswith(b"\n"):
            return "", None
        try:
            event = json.loads(data)
            choice = (event.get("choices") or [{}])[0]
            text, reason = str(choice.get("text") or ""), choice.get("finish_reason")
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise self._not_openai(line) from error
        if event.get("error") or event.get("object") == "error" or reason not in (None, "stop", "length"):
            raise SynthesisError(f"{self.name} failed while it generated: {_quote(data)}. See the server's log.")
        return text, reason

    @contextmanager
    def _request(self, method: str, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        with self._network_errors(), closing(self._connect(self._host, self._port, timeout=self._timeout)) as link:
            try:
                link.connect()
            except (OSError, UnicodeError) as error:
                raise CosyExportError(
                    f"{self.name} cannot be reached: {error}. Start the server, or correct the URL."
                ) from error
            link.request(method, self._root + path, None if body is None else json.dumps(body), self._headers)
            with link.getresponse() as response:
                yield response

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise SynthesisError(
                f"{self.name} sent nothing new for {self._timeout:g} s. Check its load, or raise the timeout."
            ) from error
        except (OSError, http.client.HTTPException) as error:
            raise SynthesisError(
                f"{self.name} broke the connection before the speech was finished ({error!r}). See the server's log."
            ) from error

    def _check_status(self, response: http.client.HTTPResponse, path: str) -> None:
        if response.status != http.client.OK:
            raise self._refusal(response, self._root + path)

    def _refusal(self, response: http.client.HTTPResponse, path: str) -> CosyExportError:
        said = f"{self.name} answered {path} with {response.status}: {_quote(response.read(MAX_ANSWER_BYTES))}."
        if response.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
            return CosyExportError(f"{said} Pass the server's API key.")
        if response.status in (http.client.TOO_MANY_REQUESTS, http.client.SERVICE_UNAVAILABLE):
            return BusyError(f"{said} Try again later.")
        if response.status >= http.client.INTERNAL_SERVER_ERROR:
            return SynthesisError(f"{said} See the server's log.")
        return CosyExportError(f"{said} Check the URL, and that the server serves this bundle's talker-hf.")

    def _not_openai(self, answer: bytes) -> CosyExportError:
        return CosyExportError(f"{self.name} does not speak OpenAI's API: it sent {_quote(answer)}. Check the URL.")


def _parse_url(url: str) -> tuple[type[http.client.HTTPConnection], str, int, str]:
    """The kind of connection, the host, the port and the path up to `/v1`. An endpoint's own URL will do too."""
    try:
        parts = urlsplit(url)
        connection, port = CONNECTIONS[parts.scheme], parts.port
        if not parts.hostname or parts.username or parts.query or " " in url or not url.isascii():
            raise ValueError(url)
    except (ValueError, KeyError) as error:
        raise CosyExportError(
            "The talker's URL must look like http://HOST:PORT or https://HOST/v1, with no password or query."
        ) from error
    root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return connection, parts.hostname, port or DEFAULT_PORTS[parts.scheme], f"{root}/v1"


def _quote(answer: bytes) -> str:
    return repr(" ".join(answer.decode("utf-8", "replace").split())[:QUOTED_CHARACTERS])
