"""Time a bundle on a fixed workload, beside the PyTorch reference and the hardware's floors."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from cosyexport.artifacts.assembly import reference_pipeline
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.loading import Runtime, find_bundle, load_runtime
from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT
from cosyexport.benchmark import probes
from cosyexport.benchmark.clients import Load, measure_load
from cosyexport.benchmark.probes import ESTIMATOR_FRAMES, median_ms
from cosyexport.benchmark.roofline import Ceilings
from cosyexport.engines.backends import Backend, available_backends
from cosyexport.errors import CosyExportError
from cosyexport.progress import bar, step
from cosyexport.runtime.voices.audio import read_audio
from cosyexport.runtime.voices.frontend import Frontend
from cosyexport.runtime.voices.voice import Voice
from cosyexport.synthesizer import Synthesizer

VOICE_SECONDS = 4
TEXT_TOKENS = 40
SPEECH_TOKENS = 250
TEXT = "By morning the river had fallen, and the ferry ran again. " * 8
VOCODER_FRAMES = 500
CONCURRENCIES = 1, 4, 8, 16


@dataclass(frozen=True)
class Bench:
    bundle: str
    backend: str = "auto"
    device: str | None = None
    concurrency: Sequence[int] = CONCURRENCIES
    rounds: int = 5
    baseline: bool = True
    batch_invariant: bool = False


class _Workload:
    """A prepared voice, a fixed text, and an exact number of sampled tokens."""

    def __init__(self, tts: Synthesizer, runtime: Runtime) -> None:
        frontend = runtime.frontend
        self._runtime = runtime
        self.tts = tts
        wave, self._rate = read_audio(RECORDING)
        self._recording = np.resize(wave.numpy(), VOICE_SECONDS * self._rate)
        self.voice = self.new_voice(0)
        self.text = frontend.tokenizer.encode(TEXT)[:TEXT_TOKENS]
        self.count: dict[str, Any] = {"min_tokens": SPEECH_TOKENS, "max_tokens": SPEECH_TOKENS}

    def new_voice(self, number: int) -> Voice:
        """Each number is another recording, so that no cache answers."""
        return self.tts.voice((np.roll(self._recording, number), self._rate), TRANSCRIPT)

    def offline(self, seed: int) -> Iterator[float]:
        yield len(self.tts.speak(self.text, self.voice, seed=seed, **self.count)) / self.tts.sample_rate

    def streaming(self, seed: int) -> Iterator[float]:
        for chunk in self.tts.stream(self.text, self.voice, seed=seed, **self.count):
            yield len(chunk) / self.tts.sample_rate

    def stages(self, repeats: int, slow: bool = False) -> dict[str, float]:
        """Milliseconds, as a caller sees them: with sampling, and the copy to the host.

        A `slow` talker's 250 tokens take seconds and warm it up on the way, so they get no run beforehand.
        """
        tts = self.tts
        voice = self.voice
        talk = partial(tts.tokens, self.text, voice, seed=0)
        mel = tts.mel(tokens := np.resize(talk(min_tokens=10, max_tokens=10), SPEECH_TOKENS), voice)
        return probes.estimator_steps_ms(self._runtime, repeats) | {
            "flow": median_ms(lambda: tts.mel(tokens, voice), repeats),
            f"vocoder_{VOCODER_FRAMES}": median_ms(lambda: tts.vocode(mel), 4 * repeats),
            "talker_token": median_ms(lambda: talk(**self.count), repeats, not slow) / SPEECH_TOKENS,
            "utterance": median_ms(lambda: next(self.offline(0)), repeats, not slow),
        }


def check_rounds(rounds: int, concurrency: Sequence[int]) -> None:
    if rounds < 1 or not concurrency or min(concurrency) < 1:
        raise CosyExportError("--rounds and each --concurrency must be 1 or more.")


def run_bench(bench: Bench) -> dict[str, Any]:
    check_rounds(bench.rounds, bench.concurrency)
    backend = available_backends(bench.backend, bench.device)[0]
    contents = find_bundle(bench.bundle, keys=[backend.key])
    results = _time_bundle(bench, contents, backend)
    probes.release_memory(backend.device)
    baseline = _time_reference(contents, backend, bench.rounds) if bench.baseline else {}
    ceilings = Ceilings.measure(backend.device)
    floors = _floors(ceilings, contents, results["workload"]["voice_tokens"])
    results["stages"] = {
        name: {"ms": ms, "baseline_ms": baseline.get(name), "floor_ms": floors[name]}
        for name, ms in results["stages"].items()
    }
    machine = probes.describe_machine(backend) | asdict(ceilings)
    return {"headline": _headline(results), "machine": machine, **results}


def _time_bundle(bench: Bench, contents: Contents, backend: Backend) -> dict[str, Any]:
    start = time.perf_counter()
    runtime = load_runtime(contents.bundle.root, bench.backend, bench.device, batch_invariant=bench.batch_invariant)
    with Synthesizer(runtime, max(bench.concurrency)) as tts:
        loaded = time.perf_counter()
        tts.warm_up()
        seconds = {"load": loaded - start, "warm_up": time.perf_counter() - loaded}
        workload = _Workload(tts, runtime)
        wanted = [(mode, count) for mode in ("streaming", "offline") for count in bench.concurrency]
        loads = [
            measure_load(getattr(workload, mode), mode, count, bench.rounds) for mode, count in bar(wanted, "Loads")
        ]
        memory = {"gpu": probes.gpu_memory_gb(backend.device), "host": probes.host_memory_gb()}
        with step("Timing each stage"):
            stages = workload.stages(bench.rounds)
        numbers = iter(range(1, 2**31))
        return {
            "bundle": probes.describe_bundle(contents, runtime),
            "workload": {
                "voice_tokens": len(workload.voice.tokens),
                "text_tokens": len(workload.text),
                "speech_tokens": SPEECH_TOKENS,
                "rounds": bench.rounds,
                "batch_invariant": bench.batch_invariant,
            },
            "start_s": seconds,
            "stages": stages,
            "loads": [asdict(load) for load in loads],
            "memory_gb": memory,
            "new_voice": {
                "ms": median_ms(lambda: workload.new_voice(next(numbers)), bench.rounds),
                "representative": probes.has_released_size_encoders(contents),
            },
        }


def _time_reference(contents: Contents, backend: Backend, rounds: int) -> dict[str, float]:
    frontend = Frontend(contents.bundle.path("frontend"), contents.dims)
    pipeline = reference_pipeline(contents.reference(backend.device), contents.specs)
    runtime = Runtime(pipeline, frontend, "pytorch", str(backend.device), {})
    with step("Timing the PyTorch reference"), Synthesizer(runtime) as reference:
        return _Workload(reference, runtime).stages(max(1, rounds // 4), slow=True)


def _floors(ceilings: Ceilings, contents: Contents, voice_tokens: int) -> dict[str, float]:
    dims = contents.dims
    frames = (voice_tokens + SPEECH_TOKENS) * dims.flow.frames_per_token
    talker = ceilings.talker_ms(dims)
    vocoder = ceilings.vocoder_ms(dims, VOCODER_FRAMES)
    flow = dims.flow.steps * ceilings.estimator_ms(dims, frames)
    floors = {"talker_token": talker, "flow": flow, f"vocoder_{VOCODER_FRAMES}": vocoder}
    floors["utterance"] = SPEECH_TOKENS * talker + flow + vocoder
    return floors | {f"estimator_{frames}": ceilings.estimator_ms(dims, frames) for frames in ESTIMATOR_FRAMES}


def _headline(results: dict[str, Any]) -> dict[str, float | None]:
    """None for what this run did not measure."""

    def stage(name: str) -> float | None:
        return results["stages"].get(name, {}).get("ms")

    def load(mode: str, concurrency: int, field: str) -> float | None:
        loads = (Load(**load) for load in results["loads"])
        return next((getattr(one, field) for one in loads if (one.mode, one.concurrency) == (mode, concurrency)), None)

    return {
        "estimator_500_ms": stage("estimator_500"),
        "estimator_3000_ms": stage("estimator_3000"),
        "vocoder_500_ms": stage("vocoder_500"),
        "talker_ms_per_token": stage("talker_token"),
        "rtf": load("offline", 1, "rtf"),
        "first_audio_ms": load("streaming", 1, "first_audio_p50_ms"),
        "offline_16_x": load("offline", 16, "audio_per_s"),
        "streaming_16_x": load("streaming", 16, "audio_per_s"),
        "streaming_16_first_audio_p95_ms": load("streaming", 16, "first_audio_p95_ms"),
        "gpu_memory_gb": results["memory_gb"]["gpu"],
    }
