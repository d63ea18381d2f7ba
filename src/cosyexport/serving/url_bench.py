"""The benchmark's loads, on any server that speaks `POST /v1/audio/speech`."""

from __future__ import annotations

import base64
import http.client
import json
import statistics
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cosyexport.artifacts.loading import find_bundle
from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT
from cosyexport.benchmark.clients import measure_load
from cosyexport.benchmark.fixed import CONCURRENCIES, SPEECH_TOKENS, TEXT, TEXT_TOKENS, VOICE_SECONDS
from cosyexport.errors import CosyExportError
from cosyexport.models.tokenizer import TextTokenizer
from cosyexport.progress import bar
from cosyexport.runtime.voices.audio import read_audio
from cosyexport.runtime.voices.frontend import TOKENIZER
from cosyexport.serving.encoding import encode_whole
from cosyexport.serving.settings import check_api_key

PCM_RATE = 24000  # Hz, as OpenAI defines `pcm`
TEXT_WORDS = 33  # about TEXT_TOKENS with the released tokenizer
TIMEOUT_S = 300
READ_BYTES = 1 << 20
REMEDIES = {401: "Set COSYEXPORT_API_KEY.", 429: "Lower --concurrency.", 503: "Wait until it is ready."}


@dataclass(frozen=True)
class UrlBench:
    url: str
    bundle: str | None = None  # only for its tokenizer
    concurrency: Sequence[int] = CONCURRENCIES
    rounds: int = 5
    voice: str | None = None
    model: str | None = None
    tokens: int = SPEECH_TOKENS
    api_key: str | None = None


class _Server:
    """Spoken to directly: no proxy, and no redirect that would take the key elsewhere."""

    def __init__(self, url: str, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise CosyExportError(f"--url is {url}. Give one like http://127.0.0.1:8000.")
        check_api_key(api_key)
        self.root = url.rstrip("/").removesuffix("/audio/speech").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    @contextmanager
    def _ask(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        url, data = self.root + path, None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(urllib.request.Request(url, data, self._headers), timeout=TIMEOUT_S) as response:
                if response.status != http.client.OK:
                    said = response.read(500).decode("utf-8", "replace")
                    remedy = REMEDIES.get(response.status, "Check --url, --model, --voice and --tokens.")
                    raise CosyExportError(f"{url} answered {response.status}: {said!r}. {remedy}")
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or repr(error)
            raise CosyExportError(f"{url} gave no complete answer ({cause}). Check the URL and the server.") from error

    def first_model(self) -> str:
        with self._ask("/models") as response:
            try:
                return str(json.load(response)["data"][0]["id"])
            except (ValueError, LookupError, TypeError) as error:
                raise CosyExportError(f"{self.root}/models lists no model. Name it with --model.") from error

    def speak(self, body: dict[str, Any]) -> Iterator[float]:
        """The seconds of audio in each block that arrives."""
        with self._ask("/audio/speech", body) as response:
            rate, kind = int(response.headers.get("X-Sample-Rate", PCM_RATE)), response.headers.get_content_type()
            block = response.read1(READ_BYTES) if "stream_format" in body else response.read()
            if not block or block.startswith((b"RIFF", b"event:", b"data:")) or kind.endswith(("json", "html", "mpeg")):
                raise CosyExportError(f"{self.root} did not answer with raw PCM ({kind}). Check that it offers `pcm`.")
            while block:
                yield len(block) / (2 * rate)
                block = response.read1(READ_BYTES)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)


def run_url_bench(bench: UrlBench) -> dict[str, Any]:
    if min(bench.rounds, *bench.concurrency) < 1:
        raise CosyExportError("--rounds and each --concurrency must be 1 or more.")
    server = _Server(bench.url, bench.api_key)
    body = _body(bench, bench.model or server.first_model())
    lengths: list[float] = []

    def load(mode: str, count: int) -> dict[str, Any]:
        def request(seed: int) -> Iterator[float]:
            total = 0.0
            for seconds in server.speak(body | {"seed": seed} | extra):
                total += seconds
                yield seconds
            lengths.append(total)

        extra = {"stream_format": "audio"} if mode == "streaming" else {}
        return asdict(measure_load(request, mode, count, bench.rounds))

    plans = [(mode, count) for mode in ("streaming", "offline") for count in bench.concurrency]
    loads = [load(*plan) for plan in bar(plans, "Loads")]
    workload = {"text": body["input"], "voice": bench.voice, "speech_tokens": bench.tokens or None}
    workload |= {"audio_s": round(statistics.median(lengths), 3), "rounds": bench.rounds}
    return {"url": server.root, "model": body["model"], "workload": workload, "loads": loads}


def _body(bench: UrlBench, model: str) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model, "input": _text(bench.bundle), "response_format": "pcm"}
    if bench.tokens:
        body |= {"min_tokens": bench.tokens, "max_new_tokens": bench.tokens}
    if bench.voice is not None:
        return body | {"voice": bench.voice}
    wave, rate = read_audio(RECORDING)
    recording = base64.b64encode(encode_whole([np.resize(wave.numpy(), VOICE_SECONDS * rate)], "wav", rate))
    return body | {"ref_audio": f"data:audio/wav;base64,{recording.decode('ascii')}", "ref_text": TRANSCRIPT}


def _text(bundle: str | None) -> str:
    if bundle is None:
        return " ".join(TEXT.split()[:TEXT_WORDS])
    contents = find_bundle(bundle)
    contents.require_runtime()
    tokenizer = TextTokenizer.load(contents.bundle.path("frontend") / TOKENIZER)
    return tokenizer.decode(tokenizer.encode(TEXT)[:TEXT_TOKENS])
