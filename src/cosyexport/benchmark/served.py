"""The fixed workload's loads and the traffic's, on a server."""

from __future__ import annotations

import secrets
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT
from cosyexport.benchmark.clients import measure_load
from cosyexport.benchmark.fixed import (
    CONCURRENCIES,
    SPEECH_TOKENS,
    TEXT,
    TEXT_TOKENS,
    VOICE_SECONDS,
    check_rounds,
)
from cosyexport.benchmark.speech_api import SpeechApi, length_fields, recording_fields
from cosyexport.benchmark.traffic import (
    LOAD_SECONDS,
    LOADS,
    LoadSpec,
    Recording,
    Traffic,
    TrafficRequest,
    bundle_tokenizer,
    check_seconds,
    headline,
)
from cosyexport.errors import CosyExportError
from cosyexport.progress import bar, step
from cosyexport.runtime.voices.audio import read_audio

TEXT_WORDS = 33  # about TEXT_TOKENS with the released tokenizer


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


@dataclass(frozen=True)
class UrlTrafficBench:
    url: str
    bundle: str | None = None  # only for its tokenizer
    model: str | None = None
    loads: Sequence[str] = ()  # all that a server can be asked for, if none is named
    seconds: float = LOAD_SECONDS
    api_key: str | None = None


def run_url_bench(bench: UrlBench) -> dict[str, Any]:
    check_rounds(bench.rounds, bench.concurrency)
    lengths: list[float] = []

    def load(mode: str, count: int) -> dict[str, Any]:
        def request(seed: int) -> Iterator[float]:
            total = 0.0
            for seconds in server.speak(body | {"seed": seed}, mode == "streaming"):
                total += seconds
                yield seconds
            lengths.append(total)

        return asdict(measure_load(request, mode, count, bench.rounds))

    with closing(SpeechApi(bench.url, bench.api_key)) as server:
        body = _fixed_body(bench, bench.model or server.first_model())
        wanted = [(mode, count) for mode in ("streaming", "offline") for count in bench.concurrency]
        loads = [load(mode, count) for mode, count in bar(wanted, "Loads")]
    workload = {"text": body["input"], "voice": bench.voice, "speech_tokens": bench.tokens or None}
    workload |= {"audio_s": round(statistics.median(lengths), 3), "rounds": bench.rounds}
    return {"url": server.root, "model": body["model"], "workload": workload, "loads": loads}


def _fixed_body(bench: UrlBench, model: str) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model, "input": _fixed_text(bench.bundle)}
    if bench.tokens:
        body |= length_fields(bench.tokens)
    if bench.voice is not None:
        return body | {"voice": bench.voice}
    wave, rate = read_audio(RECORDING)
    return body | recording_fields(np.resize(wave.numpy(), VOICE_SECONDS * rate), rate, TRANSCRIPT)


def _fixed_text(bundle: str | None) -> str:
    if bundle is None:
        return " ".join(TEXT.split()[:TEXT_WORDS])
    tokenizer = bundle_tokenizer(bundle)
    return tokenizer.decode(tokenizer.encode(TEXT)[:TEXT_TOKENS])


class _Served:
    """A server as the target of traffic."""

    def __init__(self, server: SpeechApi, model: str) -> None:
        self._server = server
        self._model = model
        self._known: list[dict[str, str]] = []
        self.uploaded: list[str] = []

    def prepare(self, recording: Recording) -> None:
        """Upload a known voice. If the server takes none, each request brings the recording, which it has met."""
        name = f"bench-{secrets.token_hex(6)}"
        if self._server.upload_voice(name, recording.samples, recording.rate, recording.transcript):
            self.uploaded.append(name)
            self._known.append({"voice": name})
        else:
            self._known.append(_voice_fields(recording))
            first = TrafficRequest(recording.transcript, tokens=8, seed=0, voice=len(self._known) - 1)
            list(self.send(first, LOADS["known_1"]))

    def close(self) -> None:
        for name in self.uploaded:
            self._server.delete_voice(name)

    def send(self, request: TrafficRequest, load: LoadSpec) -> Iterator[float]:
        voice = self._known[request.voice] if isinstance(request.voice, int) else _voice_fields(request.voice)
        body = {"model": self._model, "input": request.text, "seed": request.seed, **length_fields(request.tokens)}
        return self._server.speak(body | voice, load.streaming)


def _voice_fields(recording: Recording) -> dict[str, str]:
    return recording_fields(recording.samples, recording.rate, recording.transcript)


def run_url_traffic(bench: UrlTrafficBench) -> dict[str, Any]:
    check_seconds(bench.seconds)
    if exact := [name for name in bench.loads if LOADS[name].exact]:
        raise CosyExportError(f"The speech API has no field for left_context. Run {exact[0]} without --url.")
    names = [name for name, spec in LOADS.items() if (name in bench.loads if bench.loads else not spec.exact)]
    loads = []
    with closing(SpeechApi(bench.url, bench.api_key)) as server:
        model = bench.model or server.first_model()
        traffic = Traffic(bench.bundle)
        with closing(_Served(server, model)) as target:
            for recording in traffic.known:
                target.prepare(recording)
            for name in names:
                with step(f"Load {name}"):
                    loads.append(traffic.measure(target, name, bench.seconds))
    return {
        "headline": headline(loads, {}),
        "url": server.root,
        "model": model,
        "workload": traffic.describe(bench.seconds) | {"known_voices_uploaded": bool(target.uploaded)},
        "loads": loads,
    }
