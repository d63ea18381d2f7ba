"""The two calls of OpenAI's API that a remote talker needs: listing the models, and streaming a completion."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from cosyexport.errors import BusyError, CosyExportError, SynthesisError
from cosyexport.http_client import direct_client

QUOTED_CHARACTERS = 300


class OpenAIClient:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._root = _api_root(url)
        if not 0 < timeout < math.inf:
            raise CosyExportError(f"The talker's timeout must be a positive number of seconds, not {timeout}.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise CosyExportError("The talker's API key has a line break or a character outside ASCII. Copy it again.")
        self.name = f"The talker at {url}"
        self._timeout = timeout
        self._client = direct_client(api_key, timeout)

    def models(self) -> list[dict[str, Any]]:
        with self._request("GET", "/models") as response:
            if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
                return []  # transformers 5.17 fails here while its download cache does not exist
            self._check_status(response)
            response.read()
        try:
            return [{**card, "id": str(card["id"])} for card in response.json()["data"]]
        except (ValueError, KeyError, TypeError) as error:
            raise self._not_openai(response.text) from error

    def complete(self, request: dict[str, Any]) -> Generator[tuple[str, str | None], None, None]:
        """The text as it arrives, its last piece with the finish reason. A stream that has none was cut short."""
        with self._request("POST", "/completions", request | {"stream": True}) as response:
            self._check_status(response)
            deadline = time.monotonic() + self._timeout
            for line in response.iter_lines():
                text, reason = self._parse_event(line)
                if text or reason:
                    yield text, reason
                    deadline = time.monotonic() + self._timeout
                if reason:
                    return
                if time.monotonic() > deadline:  # keep-alive lines hold off the socket's own timeout
                    raise httpx.ReadTimeout("no token")
        raise self._cut_short()

    def _parse_event(self, line: str) -> tuple[str, str | None]:
        field, _, data = (part.strip() for part in line.partition(":"))
        if field in ("", "event", "id", "retry") or data == "[DONE]":
            return "", None
        if field == "data" and not data.endswith("}"):
            raise self._cut_short()
        try:
            event = json.loads(data)
            choice = (event.get("choices") or [{}])[0]
            text = str(choice.get("text") or "")
            reason = choice.get("finish_reason")
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise self._not_openai(line) from error
        if event.get("error") or event.get("object") == "error" or reason not in (None, "stop", "length"):
            raise SynthesisError(f"{self.name} failed while it generated: {_quote(data)}. See the server's log.")
        return text, reason

    @contextmanager
    def _request(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        try:
            with self._client.stream(method, self._root + path, json=body) as response:
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, UnicodeError) as error:
            raise CosyExportError(
                f"{self.name} cannot be reached: {error}. Start the server, or correct the URL."
            ) from error
        except httpx.TimeoutException as error:
            raise SynthesisError(
                f"{self.name} sent nothing new for {self._timeout:g} s. Check its load, or raise the timeout."
            ) from error
        except httpx.HTTPError as error:
            raise SynthesisError(
                f"{self.name} broke the connection before the speech was finished ({error!r}). See the server's log."
            ) from error

    def _check_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        response.read()
        said = f"{self.name} answered {response.url.path} with {response.status_code}: {_quote(response.text)}."
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise CosyExportError(f"{said} Pass the server's API key.")
        if response.status_code in (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE):
            raise BusyError(f"{said} Try again later.")
        if response.is_server_error:
            raise SynthesisError(f"{said} See the server's log.")
        raise CosyExportError(f"{said} Check the URL, and that the server serves this bundle's talker-hf.")

    def _cut_short(self) -> SynthesisError:
        return SynthesisError(f"{self.name} ended its stream before the speech was finished. See the server's log.")

    def _not_openai(self, answer: str) -> CosyExportError:
        return CosyExportError(f"{self.name} does not speak OpenAI's API: it sent {_quote(answer)}. Check the URL.")


def _api_root(url: str) -> str:
    """The URL up to `/v1`. An endpoint's own URL will do too."""
    refusal = "The talker's URL must look like http://HOST:PORT or https://HOST/v1, with no password or query."
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise CosyExportError(refusal) from error
    is_plain = url.isascii() and " " not in url and not (parts.userinfo or parts.query)
    if not is_plain or parts.scheme not in ("http", "https") or not parts.host or (parts.port or 0) >= 2**16:
        raise CosyExportError(refusal)
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return str(parts.copy_with(path=f"{path}/v1", fragment=None))


def _quote(answer: str) -> str:
    return repr(" ".join(answer.split())[:QUOTED_CHARACTERS])
