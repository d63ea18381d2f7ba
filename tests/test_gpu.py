"""The runtime on TensorRT, and on ONNX Runtime where that has CUDA. CI cannot run either.

Name a bundle in COSYEXPORT_TEST_GPU_BUNDLE. If it is of a stand-in with seed 0, name its golden file in
COSYEXPORT_TEST_GPU_GOLDEN too.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from talker_server import START_SECONDS, serving
from voices import TEXT, error, exactly, flow_voice, recorded_voice, streamed_mel

from cosyexport import Synthesizer
from cosyexport.artifacts.catalog import runtime_artifacts
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.kinds.kernels import FusedKernels
from cosyexport.checkpoint.standin.config import SIZES
from cosyexport.checkpoint.standin.weights import uniform
from cosyexport.engines.backends import available_backends
from cosyexport.engines.onnx_runtime import has_cuda
from cosyexport.engines.runner import bind
from cosyexport.runtime.acoustic.speed import MelStretcher
from cosyexport.runtime.acoustic.windows import WHOLE, Chunking
from cosyexport.runtime.cuda_graphs import CudaGraphs
from cosyexport.runtime.voices.frontend import Frontend
from cosyexport.validators.compare.end_to_end import forced_logits
from cosyexport.validators.compare.prompt_encoders import ON_EDGE

BUNDLE = os.environ.get("COSYEXPORT_TEST_GPU_BUNDLE")
pytestmark = pytest.mark.skipif(not (BUNDLE and torch.cuda.is_available()), reason="needs a GPU and a bundle")
BACKENDS = ["auto", "tensorrt", *(["onnxruntime"] if has_cuda() else [])]


@pytest.fixture(scope="module", params=BACKENDS)
def tts(request):
    with Synthesizer.load(BUNDLE, request.param) as synthesizer:
        assert synthesizer.backend == request.param.replace("auto", "tensorrt")
        assert synthesizer.device.startswith("cuda")
        yield synthesizer


def limit(tts):
    return 2e-3 if tts.precisions["flow"].startswith("fp32") else 1e-2


def at_once(work, count=16):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize("tts", ["auto"], indirect=True)
def test_no_fused_kernels_have_fallen_back(tts):
    """If they had, the other tests would pass on the engines."""
    artifacts = runtime_artifacts(Contents.open(BUNDLE), available_backends()[0])
    fitting = {kernels.name for kernels in artifacts if isinstance(kernels, FusedKernels) and not kernels.why_not()}
    print(tts.precisions)
    assert fitting == {name for name in tts.precisions if name.endswith("-fused")}


@pytest.mark.skipif("COSYEXPORT_TEST_GPU_GOLDEN" not in os.environ, reason="needs the golden file")
def test_the_stages_match_the_original(tts):
    golden, dims = load_file(os.environ["COSYEXPORT_TEST_GPU_GOLDEN"]), tts._dims.talker
    speech = [dims.text_vocab + token for token in (dims.sos, dims.task, *golden["talker.prompt_tokens"][0].tolist())]
    prompt = [speech[0], *golden["talker.prompt_text"][0].tolist(), *golden["talker.text"][0].tolist(), *speech[1:]]
    logits = forced_logits(tts._pipeline, prompt, golden["talker.greedy"][0].tolist())
    errors = {"logits": error(logits[[0, 1, 23]], golden["talker.logits"])}
    for key in ("mel", "mel_streaming"):
        mel = tts.mel(golden["flow.tokens"][0], flow_voice(golden), streaming=key != "mel")
        errors[key] = error(mel, golden[f"flow.{key}"][0])
    hits = tts.cache_stats().hits
    mel = streamed_mel(tts, flow_voice(golden), Chunking(0, 5, 25), golden["flow.tokens"][0].tolist())
    errors["mel_cached"] = error(mel, golden["flow.mel_streaming"][0])
    assert tts.cache_stats().hits > hits
    assert max(errors.values()) < limit(tts), errors
    if "hift.mel" in golden:
        noise = uniform("hift/source_noise", (1, 24000, 9), 0)[0]
        noise = noise if tts._dims.vocoder.causal else (noise - 0.5) * 12**0.5  # CosyVoice 2's has unit variance
        errors["audio"] = error(tts.vocode(golden["hift.mel"][0], noise), golden["hift.audio"][0])
        assert errors["audio"] < (1e-2 if tts.precisions["vocoder"].startswith("fp32") else 3e-2)
    print(errors)


def test_logits_and_mel_of_16_requests_are_what_each_gives_alone(tts, golden):
    def logits(n):
        return forced_logits(tts._pipeline, list(range(50 + 23 * n)), [97 * n + k for k in range(30 + 2 * n)])

    def mel(n):
        return tts.mel(np.arange(40 + 5 * n) * 31, flow_voice(golden, 20 + n), streaming=n % 2 == 1)

    for work in (logits, mel):
        errors = [error(batched, work(n)) for n, batched in enumerate(at_once(work))]
        print(work.__name__, max(errors))
        assert max(errors) < limit(tts)


def test_16_streams_that_share_the_cache_give_the_mel_of_none(tts, golden):
    def mel(n):
        return streamed_mel(tts, flow_voice(golden, 60 + 37 * (n % 4)), Chunking(0, 1 + 3 * n))

    uncached = (streamed_mel(tts, flow_voice(golden, 60 + 37 * n), WHOLE, cached=False) for n in range(4))
    errors = list(map(error, at_once(mel), list(uncached) * 4))
    assert max(errors) < limit(tts) and tts.cache_stats().held == 0


def test_a_capture_that_fails_leaves_plain_launches_and_later_captures_working():
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs, ones = CudaGraphs(True), torch.ones(4, device="cuda")
        for n in range(1, 4):
            assert graphs("reads on the host", lambda x: (x + float(x.sum()),), n * ones)[0].tolist() == [5 * n] * 4
            assert graphs("sound", lambda x: (x + 1,), n * ones)[0].tolist() == [n + 1] * 4
    torch.cuda.empty_cache()


def test_a_seed_gives_the_same_audio_every_time(tts, golden):
    voice, request = flow_voice(golden, 100), {"seed": 7, **exactly(150)}
    first = tts.speak(TEXT, voice, **request), np.concatenate(list(tts.stream(TEXT, voice, **request)))
    for _ in range(10):
        assert np.array_equal(tts.speak(TEXT, voice, **request), first[0])
        assert np.array_equal(np.concatenate(list(tts.stream(TEXT, voice, **request))), first[1])


def test_onnx_runtime_waits_for_inputs_that_a_busy_gpu_has_yet_to_write(tts, golden, monkeypatch):
    if tts.backend != "onnxruntime":
        pytest.skip("engines run on the stream that writes their inputs")

    def bind_late(runner, inputs):
        sizes, ready, outputs = bind(runner, inputs)
        late = {name: torch.zeros_like(tensor) for name, tensor in ready.items()}
        torch.cuda._sleep(10_000_000)  # cycles
        return sizes, {name: late[name].copy_(tensor) for name, tensor in ready.items()}, outputs

    def streamed():
        return np.concatenate(list(tts.stream(TEXT, flow_voice(golden, 100), seed=7, **exactly(60))))

    expected = streamed()
    monkeypatch.setattr("cosyexport.engines.onnx_runtime.bind", bind_late)
    assert np.array_equal(streamed(), expected)


def test_no_replay_reads_the_hosts_ordinary_memory(tts, golden):
    """An engine's copy from there would be replayed long after that memory had been reused."""
    if tts.backend != "tensorrt":
        pytest.skip("only engines are replayed")
    voice = flow_voice(golden, 100)
    tts.speak(TEXT, voice, seed=0, **exactly(30))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        tts.speak(TEXT, voice, seed=0, **exactly(30))
    copies = {event.key: event.count for event in profile.key_averages() if "HtoD" in event.key}
    assert copies and not any("Pageable" in kind for kind in copies), copies


def test_long_speech_and_arriving_text(tts, golden):
    voice = flow_voice(golden)
    assert len(tts.speak(TEXT, voice, seed=0, **exactly(2000))) == 2000 * 960
    assert sum(map(len, tts.stream(iter(TEXT), voice, seed=0, trim_silence=False, **exactly(200)))) == 200 * 960


@pytest.mark.parametrize("speed", [0.8, 4])
def test_a_stream_at_another_speed(tts, golden, speed):
    mel, stretch = torch.randn(3, 120, generator=torch.Generator().manual_seed(0)), MelStretcher(speed)
    parts = [stretch(part, last=n == 2) for n, part in enumerate(mel.to(tts.device).split(40, dim=1))]
    whole = torch.nn.functional.interpolate(mel[None], round(120 / speed), mode="linear")[0]
    assert error(torch.cat(parts, dim=1).cpu(), whole) < 1e-4
    chunks = list(tts.stream(TEXT, flow_voice(golden), seed=0, speed=speed, trim_silence=False, **exactly(200)))
    assert len(chunks) > 1 and sum(map(len, chunks)) == round(200 * 960 / speed)
    assert 0 < np.abs(np.concatenate(chunks)).max() <= 1


def test_a_new_voice_is_the_originals(tts, golden):
    """The golden voice is of the tiny prompt encoders. Any others are compared with ONNX Runtime alone."""
    contents = Contents.open(BUNDLE)
    expected = recorded_voice(Frontend(contents.bundle.path("frontend"), contents.dims), golden)
    if contents.dims.talker.width == SIZES["tiny"].talker_width:
        assert expected.tokens.tolist() == golden["voice.tokens"][0].tolist()
        assert error(expected.speaker, golden["voice.speaker"][0]) < 1e-4
    voice = recorded_voice(tts, golden)
    on_engines = tts.backend == "tensorrt"
    assert ({"speaker_encoder", "speech_tokenizer"} <= tts.precisions.keys()) == on_engines
    assert np.mean(voice.tokens != expected.tokens) <= (ON_EDGE.limit if on_engines else 0)
    assert error(voice.speaker, expected.speaker) < (1e-2 if on_engines else 1e-4)
    assert error(voice.mel, expected.mel) < 1e-4


def test_voices_are_encoded_while_new_shapes_are_recorded(tts, golden):
    wave = golden["frontend.pcm_24k"].numpy() / 32768

    def speak(n):
        voice = tts.voice((np.resize(wave, 24000 + 7000 * n), 24000), "The rain.")
        return sum(map(len, tts.stream(TEXT, voice, seed=n, trim_silence=False, **exactly(30 + n))))

    assert at_once(speak) == [(30 + n) * 960 for n in range(16)]


@pytest.fixture(scope="module")
def talker_url(tmp_path_factory):
    if not (folder := Path(BUNDLE, "talker-hf").absolute()).exists():
        pytest.skip("the bundle has no talker-hf/")
    with serving(folder, tmp_path_factory.mktemp("served")) as url:
        yield url


def test_a_remote_talkers_tokens_are_spoken_on_the_gpu(tts, talker_url, golden):
    backend = "auto" if "vocoder-fused" in tts.precisions else tts.backend
    voice, request = flow_voice(golden), {"temperature": 0, **exactly(40)}
    with Synthesizer.load(BUNDLE, backend, talker_url=talker_url, talker_timeout=START_SECONDS) as far:
        assert far.precisions == {name: rung for name, rung in tts.precisions.items() if "talker" not in name}
        tokens = far.tokens(TEXT, voice, **request)
        assert np.array_equal(far.speak(TEXT, voice, **request), tts.vocode(tts.mel(tokens, voice)))
        streams = at_once(lambda _: np.concatenate(list(far.stream(TEXT, voice, **request))), 3)
    assert all(len(audio) == 40 * 960 and 0 < np.abs(audio).max() <= 1 for audio in streams)


@pytest.mark.parametrize("backend", BACKENDS)
def test_batch_invariant_audio_is_equal_bit_for_bit(golden, backend):
    with Synthesizer.load(BUNDLE, backend, batch_invariant=True) as tts:

        def speak(n):
            return tts.speak(TEXT * (1 + n % 2), flow_voice(golden, 5 * n), seed=n, **exactly(30 + 4 * n))

        assert all(np.array_equal(batched, speak(n)) for n, batched in enumerate(at_once(speak)))


FIRST_REQUESTS = """
import sys
from cosyexport import Synthesizer
from cosyexport.artifacts.utterances import RECORDING

with Synthesizer.load(*sys.argv[1:]) as tts:
    tts.warm_up()
    voice = tts.voice(RECORDING)
    warm = set(sys.modules)
    options = {"min_tokens": 100, "max_tokens": 100, "normalize": False}
    list(tts.stream("Hello there.", voice, **options))
    tts.speak("Hello there.", voice, **options)
    print(*set(sys.modules) - warm)
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_first_requests_after_a_warm_up_wait_for_no_large_import(backend):
    command = [sys.executable, "-c", FIRST_REQUESTS, BUNDLE, backend]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert len(done.stdout.split()) < 20, done.stdout
