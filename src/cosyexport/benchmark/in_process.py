"""The traffic's loads on a Synthesizer in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cosyexport.artifacts.loading import Runtime, find_bundle, load_runtime
from cosyexport.benchmark import probes
from cosyexport.benchmark.traffic import (
    LOAD_SECONDS,
    LOADS,
    LoadSpec,
    Recording,
    Traffic,
    TrafficRequest,
    check_seconds,
    headline,
)
from cosyexport.engines.backends import available_backends
from cosyexport.progress import step
from cosyexport.runtime.voices.voice import Voice
from cosyexport.synthesizer import Synthesizer

ESTIMATOR_REPEATS = 5


@dataclass(frozen=True)
class TrafficBench:
    bundle: str
    backend: str = "auto"
    device: str | None = None
    batch_invariant: bool = False
    loads: Sequence[str] = ()  # all of them, if none is named
    seconds: float = LOAD_SECONDS


class InProcess:
    """A warm Synthesizer as the target of traffic."""

    def __init__(self, tts: Synthesizer, traffic: Traffic) -> None:
        self._tts = tts
        self._traffic = traffic
        self._known = [self._voice(recording) for recording in traffic.known]

    def measure(self, load: str, seconds: float = LOAD_SECONDS) -> dict[str, Any]:
        """Run one of `LOADS`. Its memory is the peak so far, so it includes what earlier loads left in the cache."""
        with step(f"Load {load}"):
            measured = self._traffic.measure(self, load, seconds)
        return measured | {"gpu_gb": probes.gpu_memory_gb(torch.device(self._tts.device))}

    def send(self, request: TrafficRequest, load: LoadSpec) -> Iterator[float]:
        tts = self._tts
        voice = self._known[request.voice] if isinstance(request.voice, int) else self._voice(request.voice)
        options: dict[str, Any] = {"seed": request.seed, "min_tokens": request.tokens, "max_tokens": request.tokens}
        if load.exact:
            options["left_context"] = 0
        if load.streaming:
            for chunk in tts.stream(request.text, voice, **options):
                yield len(chunk) / tts.sample_rate
        else:
            yield len(tts.speak(request.text, voice, **options)) / tts.sample_rate

    def _voice(self, recording: Recording) -> Voice:
        return self._tts.voice((recording.samples, recording.rate), recording.transcript)


def run_traffic(bench: TrafficBench) -> dict[str, Any]:
    check_seconds(bench.seconds)
    names = [name for name in LOADS if name in bench.loads or not bench.loads]
    backend = available_backends(bench.backend, bench.device)[0]
    contents = find_bundle(bench.bundle, keys=[backend.key])
    root = contents.bundle.root
    traffic = Traffic(str(root))

    def load(**options: Any) -> Runtime:
        return load_runtime(root, bench.backend, bench.device, batch_invariant=bench.batch_invariant, **options)

    # It goes first, while the card holds nothing of an earlier runtime.
    uncached = []
    if "known_16" in names and backend.device.type == "cuda":
        with Synthesizer(load(cache_gb=0)) as tts:
            tts.warm_up()
            uncached.append(InProcess(tts, traffic).measure("known_16", bench.seconds) | {"name": "uncached_16"})
        del tts
        probes.release_memory(backend.device)

    runtime = load()
    with Synthesizer(runtime) as tts:
        tts.warm_up()
        target = InProcess(tts, traffic)
        loads = [target.measure(name, bench.seconds) for name in names] + uncached
        steps_ms = probes.estimator_steps_ms(runtime, ESTIMATOR_REPEATS)
    workload = {
        "batch_invariant": bench.batch_invariant,
        "released_size_encoders": probes.has_released_size_encoders(contents),
    }
    return {
        "headline": headline(loads, steps_ms),
        "machine": probes.describe_machine(backend),
        "bundle": probes.describe_bundle(contents, runtime),
        "workload": traffic.describe(bench.seconds) | workload,
        "loads": loads,
    }
