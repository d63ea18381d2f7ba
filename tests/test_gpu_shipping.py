"""Publishing, pulling, the gate and `eval` on a GPU, which CI cannot run.

Name a small fp16 bundle of the demo in COSYEXPORT_TEST_GPU_SMALL_BUNDLE. COSYEXPORT_TEST_ASR may name a Whisper folder,
and COSYEXPORT_TEST_GPU_BUNDLE a full-size bundle that has been verified here.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from faulty import change_graph, copy_of, scale_weight_before
from hub_server import local_hub
from user_commands import run

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT
from cosyexport.bundle.hub import withholding
from cosyexport.bundle.results import index_files
from cosyexport.engines.backends import available_backends
from cosyexport.engines.onnx_runtime import has_cuda

BUNDLE = os.environ.get("COSYEXPORT_TEST_GPU_SMALL_BUNDLE")
FULL_SIZE = os.environ.get("COSYEXPORT_TEST_GPU_BUNDLE")
SAY = "Hello from far away.", "--seed", 4, "--max-tokens", 20
BACKENDS = ["tensorrt", *(["onnxruntime"] if has_cuda() else [])]

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_small = pytest.mark.skipif(not BUNDLE, reason="needs a small bundle")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with local_hub(tmp_path / "home") as server:
        yield server


def plans(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("engines/*/*.plan")}


@needs_small
def test_published_engines_are_pulled_and_speak_the_same_audio(hub):
    run("publish", BUNDLE, "org/voice", "--license", "mit", "--base-model", "org/base")
    assert torch.cuda.get_device_name() in hub.repos["org/voice"].files["README.md"].decode()
    run("pull", "org/voice", "-o", "pulled")
    assert set() < plans("pulled").items() < plans(BUNDLE).items()  # fused kernels run in the others' place
    hub.stop()
    for bundle, audio in ("pulled", "pulled.wav"), (BUNDLE, "exported.wav"):
        assert "vocoder-fused" in run("speak", bundle, *SAY, "-o", audio).stderr
    assert Path("pulled.wav").read_bytes() == Path("exported.wav").read_bytes()
    assert not Path("pulled/frontend/speech_tokenizer.onnx").exists()
    assert "Verifying" not in run("speak", "pulled", *SAY, "--voice", RECORDING, "-o", "recorded.wav").stderr


@needs_small
def test_a_copy_without_its_cases_is_verified_on_the_built_in_speech(hub, monkeypatch):
    monkeypatch.setattr(withholding, "BUILT_IN_UTTERANCES", "")
    assert "withheld" in run("publish", BUNDLE, "org/voice").stdout
    assert "Verifying" not in run("pull", "org/voice", "-o", "pulled").stderr
    assert "Making parity cases" in run("verify", "pulled", "--require", "tensorrt").stderr


@pytest.mark.skipif(not FULL_SIZE, reason="needs a full-size bundle")
@pytest.mark.parametrize("backend", ["auto", "tensorrt"])
def test_a_pull_at_full_size_takes_at_most_3_gb(hub, backend):
    bundle = Contents.open(FULL_SIZE).bundle
    offered = bundle.under("weights/config.json", "frontend", "graphs/embeddings.safetensors", "engines")
    names = ["manifest.json", *offered, *index_files(bundle.under("engines"))]
    files = hub.add_repo("org/voice", {name: (bundle.root / name).read_bytes() for name in names}).files
    assert "Verifying" not in run("pull", "org/voice", "-o", "pulled", "--backend", backend).stderr
    gigabytes = sum(len(files[name]) for name in hub.downloads()) / 1e9
    print(f"A pull with --backend {backend} takes {gigabytes:.2f} GB.")
    assert gigabytes <= 3
    hub.stop()
    run("speak", "pulled", *SAY, "--voice", RECORDING, "--backend", backend, "-o", "pulled.wav")


@needs_small
@pytest.mark.parametrize("over_a_bundle", [False, True])
def test_pull_builds_and_verifies_engines_where_none_fits(hub, tmp_path, over_a_bundle):
    key = available_backends("tensorrt")[0].key
    theirs = copy_of(BUNDLE, tmp_path / "theirs").bundle
    theirs.remove(theirs.listed(f"engines/{key}"))
    hub.add_repo("org/voice", theirs.root)
    if over_a_bundle:
        shutil.copytree(theirs.root, "pulled")
    assert "passed parity with TensorRT" in run("pull", "org/voice", "-o", "pulled").stderr
    assert plans("pulled").keys() == plans(BUNDLE).keys()
    assert Contents.open("pulled").bundle.read_json(f"engines/{key}/pipeline.json")["passed"]
    assert "Verifying" not in run("speak", "pulled", *SAY, "--backend", "tensorrt", "-o", "pulled.wav").stderr


@needs_small
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failing_graph_is_explained_and_replayed_by_polygraphy(tmp_path, backend):
    broken, sound = (copy_of(BUNDLE, tmp_path / name) for name in ("broken", "sound"))
    faults = {"talker": "blocks.0", "flow": "blocks.1"}
    options = ["--backend", backend, "--device", "cuda", "--explain"]
    if backend == "tensorrt":
        faults["vocoder"] = "stages.1"  # on ONNX Runtime it steps down, past the graph with the fault
        options += ["--require", "tensorrt"]
    for graph, block in faults.items():
        change_graph(broken, graph, scale_weight_before(block, 1.5))
    run("verify", broken.bundle.root, *options, status=1)
    report = json.loads((broken.bundle.root / "reports/parity.json").read_bytes())
    assert {found["graph"]: found["block"] for found in report["explanations"]} == {"vocoder": None} | faults
    replays = {check["graph"]: check["replay"] for check in report["checks"] if check["replay"]}
    assert replays.keys() == faults.keys()
    shutil.copytree(broken.bundle.root / "reports/failures", sound.bundle.root / "reports/failures")
    for command in replays.values():
        for contents, passed in (broken, b"Passed: 0/1"), (sound, b"Passed: 1/1"):
            result = subprocess.run(command, shell=True, cwd=contents.bundle.root, capture_output=True)
            assert passed in result.stdout + result.stderr, (result.stdout + result.stderr).decode()
            assert result.returncode == (contents is broken)


@needs_small
@pytest.mark.parametrize("backend", ["auto", *BACKENDS[1:]])
def test_eval_hears_real_speech_and_the_demos(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    Path("meta.lst").write_text(f"rain|{TRANSCRIPT}|{RECORDING}|{TRANSCRIPT}|{RECORDING}\n", encoding="utf-8")
    command = "eval", BUNDLE, "meta.lst", "--asr", os.environ.get("COSYEXPORT_TEST_ASR", "openai/whisper-tiny")
    assert "WER 0.00%" in run(*command, "--ground-truth", "-o", "truth").stdout
    run(*command, "--backend", backend, "--device", "cuda", "--min-similarity", 1, status=1)
    (row,) = json.loads(Path("eval/result.json").read_bytes())["rows"]
    assert row["error_percent"] < 30 and 0.5 < row["campplus_similarity"] < 1
