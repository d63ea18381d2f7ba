"""When the fused kernels are used. They have their own tests: here the graphs stand in for them."""

import inspect
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fake_gpu import FakeGpu, Overflowing, Remembering
from faulty import copy_of

from cosyexport import CosyExportError, Synthesizer
from cosyexport.artifacts import loading as load
from cosyexport.artifacts.catalog import all_artifacts, runtime_artifacts
from cosyexport.artifacts.kinds import pipeline
from cosyexport.artifacts.verdict import Candidate, source_digest
from cosyexport.bundle.store import Bundle
from cosyexport.commands import verify
from cosyexport.engines.backends import CPU
from cosyexport.exporters.kernel_weights import talker as fused_weights
from cosyexport.exporters.kernel_weights import vocoder as fused_vocoder
from cosyexport.runtime.talker.sampling import sample
from cosyexport.validators.checks import Subject

pytest.importorskip("triton")
BOTH = {"talker-fused", "vocoder-fused"}
pytestmark = pytest.mark.usefixtures("few_trials", "traced_once")


@pytest.fixture
def contents(verified, tmp_path):
    return copy_of(verified.bundle.root, tmp_path / "bundle")


@pytest.fixture
def broken():
    """The graphs whose kernels give NaN."""
    return []


@pytest.fixture(autouse=True)
def gpu(contents, broken, monkeypatch):
    def stand_in(spec, *_):
        kind = Overflowing if spec.name in broken else Remembering
        return kind(spec, spec.ladder[1], contents.graph(spec, spec.ladder[0]), CPU)

    monkeypatch.setattr("cosyexport.engines.kernels.talker.decoder.FusedDecoder", stand_in)
    monkeypatch.setattr("cosyexport.engines.kernels.vocoder.decoder.FusedVocoder", stand_in)
    monkeypatch.setattr("cosyexport.engines.kernels.flow.runner.FusedFlow", stand_in)
    monkeypatch.setattr("cosyexport.engines.kernels.talker.sampler.sample", sample)
    gpu = FakeGpu()
    for module in (load, verify):
        monkeypatch.setattr(module, "available_backends", lambda *_: [gpu])
    return gpu


def in_use(contents):
    with Synthesizer.load(contents.bundle.root) as tts:
        return BOTH & tts.precisions.keys()


def statuses(report):
    return {check.graph: check.status for check in report.checks if check.graph in BOTH}


@pytest.mark.parametrize(("works", "fails"), [("talker", "vocoder"), ("vocoder", "talker")])
def test_auto_runs_them_only_once_they_pass(contents, broken, works, fails):
    broken.append(fails)
    with Synthesizer.load(contents.bundle.root) as auto, Synthesizer.load(contents.bundle.root, "tensorrt") as engine:
        assert auto.precisions == engine.precisions | dict.fromkeys([f"{works}-fused", "flow-fused"], "fp16-guarded")
        assert auto.precisions != engine.precisions
        first, second = (
            tts.speak("Hi.", tts.voice("demo"), seed=0, min_tokens=9, max_tokens=9) for tts in (auto, engine)
        )
        assert np.array_equal(first, second)


def test_the_flows_kernels_stand_or_fall_for_both_of_its_graphs(contents, broken):
    broken.append("flow_cached")
    with Synthesizer.load(contents.bundle.root) as tts:
        assert {name for name in tts.precisions if name.endswith("-fused")} == BOTH


def test_weights_that_cannot_be_fetched_stop_nothing_and_leave_no_verdict(contents, monkeypatch):
    def fetch(bundle, names):
        if {f"weights/{network}.safetensors" for network in ("llm", "flow", "hift")} & set(names):
            raise CosyExportError("It is read-only, or the Hub is down.")

    with monkeypatch.context() as patch:
        patch.setattr(Bundle, "fetch", fetch)
        report = verify.verify_bundle(contents, verify.Target())
        assert report.passed and statuses(report) == dict.fromkeys(BOTH, "not run") and not in_use(contents)
    assert in_use(contents) == BOTH


def test_they_are_judged_beside_a_graph_that_stepped_down_in_the_pipeline(contents, gpu, monkeypatch):
    check = pipeline.check_pipeline

    def blame_the_flow(engine, *rest):
        outcome = check(engine, *rest)
        failure = Subject("pipeline", "tensorrt", "fp16").failed("alone", "Off.")
        return (
            replace(outcome, checks=[replace(failure, output="mel")])
            if engine.runners["flow"].rung.name == "fp16"
            else outcome
        )

    monkeypatch.setattr(pipeline, "check_pipeline", blame_the_flow)
    assert statuses(verify.verify_bundle(contents, verify.Target())) == dict.fromkeys(BOTH, "pass")
    assert "flow.fp16-guarded" in gpu.built


def test_a_remote_talker_never_opens_the_local_one(contents, gpu, monkeypatch):
    def with_a_remote_talker():
        gpu.opened.clear()
        with Synthesizer.load(contents.bundle.root, talker_url="unused") as tts:
            assert "talker.fp16" not in gpu.opened
            return BOTH & tts.precisions.keys()

    monkeypatch.setattr(load, "RemoteTalker", lambda *_, **__: object())
    assert not with_a_remote_talker()
    assert in_use(contents) == BOTH
    assert with_a_remote_talker() == {"vocoder-fused"}


@pytest.mark.parametrize(("name", "packing"), [("talker-fused", fused_weights), ("vocoder-fused", fused_vocoder)])
def test_a_verdict_ends_with_a_change_to_its_own_code_alone(contents, gpu, monkeypatch, name, packing):
    used = (inspect.getmodule(value) for value in vars(packing).values())
    files = {Path(module.__file__) for module in used if module and module.__name__.startswith("cosyexport.exporters")}
    (kernels,) = (artifact for artifact in runtime_artifacts(contents, gpu) if artifact.name == name)
    before = kernels.fingerprint(candidate := Candidate(rung="fp16-guarded"))
    read = Path.read_bytes
    sources = set((Path(packing.__file__).parents[2] / "engines" / "kernels").glob("*/decoder.py"))
    own = {file for file in sources if name.startswith(file.parent.name)}
    assert files and own and sources - own
    for file in files | sources:
        monkeypatch.setattr(Path, "read_bytes", lambda path, changed=file: read(path) + b"#" * (path == changed))
        assert (kernels.fingerprint(candidate) != before) == (file in files | own), file


def test_every_artifact_can_be_sent_to_a_job(contents, gpu):
    artifacts = all_artifacts(contents, [gpu], None)
    assert {"flow-fused", *BOTH} <= {artifact.name for artifact in artifacts}
    assert [pickle.loads(pickle.dumps(artifact)).name for artifact in artifacts] == [each.name for each in artifacts]


def test_a_glob_that_matches_no_source_is_an_error():
    with pytest.raises(FileNotFoundError, match="moved/"):
        source_digest(["engines/*.py", "moved/*.py"])


def test_kernels_that_do_not_compile_here_leave_no_verdict(contents, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    with monkeypatch.context() as patch:
        patch.setattr("cosyexport.engines.kernels.vocoder.decoder.FusedVocoder", no_compiler)
        assert in_use(contents) == {"talker-fused"}
    assert in_use(contents) == BOTH


def test_an_engine_that_the_kernels_replace_is_not_opened(contents, gpu):
    assert in_use(contents) == BOTH
    gpu.opened.clear()
    assert in_use(contents) == BOTH and "vocoder.fp16" not in gpu.opened and "pitch.fp32-split" in gpu.opened


def test_a_lack_of_memory_in_their_check_leaves_the_engine_and_no_verdict(contents, gpu, monkeypatch):
    def full(*_):
        raise MemoryError

    monkeypatch.setattr("cosyexport.engines.kernels.vocoder.decoder.FusedVocoder", full)
    assert "vocoder-fused" not in in_use(contents)
    assert not Bundle.open(contents.bundle.root).has(f"engines/{gpu.key}/vocoder-fused.json")
