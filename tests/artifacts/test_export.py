"""An export makes a bundle that stands alone, and never harms what was there."""

import errno
import gc
import json
import re
import shutil
import signal
import sys
import weakref
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from user_commands import copy_bundle, refused, run, start

from cosyexport import CosyExportError, Synthesizer
from cosyexport.artifacts.cases import make_cases
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.kinds import talker_folders as parts
from cosyexport.artifacts.registry import export_graph
from cosyexport.artifacts.utterances import BUILT_IN
from cosyexport.bundle.store import Bundle
from cosyexport.commands import export
from cosyexport.engines.trtllm.program import TrtLlm
from cosyexport.errors import MachineError
from cosyexport.files import sha256_of
from cosyexport.validators.checks import Subject

QUICK = "--only", "talker-vllm", "--max-frames", 16, "--max-batch", 1, "--max-context", 128


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".cosyexport" not in path.parts)
    return {path.relative_to(folder): sha256_of(path) for path in files}


@pytest.fixture
def previous(fp32_bundle, tmp_path):
    bundle = copy_bundle(fp32_bundle, tmp_path / "bundle")
    before = snapshot(bundle)
    yield bundle
    assert snapshot(bundle) == before


def test_a_bundle_holds_no_pickle_no_code_and_no_path(fp16_bundle):
    places = [str(path).encode() for path in (fp16_bundle.parent, Path(export.__file__).parents[2], sys.prefix)]
    listed = Bundle.open(fp16_bundle).listed()
    assert {str(path) for path in snapshot(fp16_bundle) if path.name != "INDEX"} == {*listed, "manifest.json"}
    for path in (fp16_bundle / name for name in listed):
        assert path.suffix not in (".py", ".pt", ".pkl") and not zipfile.is_zipfile(path)
        assert not any(place in path.read_bytes() for place in places), path


def test_the_reference_leaves_the_device_before_any_engine_is_built(demo_bundle, tmp_path, monkeypatch, request):
    draft = Bundle.open(copy_bundle(demo_bundle, tmp_path / "bundle"), draft=True)
    draft.remove(["cases"])
    contents = Contents.open(draft.root, draft=True)
    references = [contents.reference()]
    left = weakref.ref(references[0])
    monkeypatch.setattr(Contents, "reference", lambda *_: references.pop())
    gc.disable()  # a collection that comes by chance must not do the work
    request.addfinalizer(gc.enable)
    make_cases(contents, BUILT_IN[:1], torch.device("cpu"), None, (), is_trained=False)
    assert not references and left() is None


def test_the_same_checkpoint_gives_the_same_graph(fp16_bundle, tmp_path):
    contents = Contents.open(fp16_bundle)
    spec = contents.specs["flow"]
    export_graph(contents.reference(), spec, spec.ladder[0], contents.cases.peaks, tmp_path / "graphs/flow.fp16.onnx")
    assert snapshot(tmp_path) == {
        Path(n): contents.bundle.sha256(n) for n in contents.graph_files(spec, spec.ladder[0])
    }


@pytest.mark.parametrize(("part", "network"), [("talker-vllm", "talker"), ("estimator", "flow")])
def test_a_part_alone_gets_the_same_cases_and_runs_no_other_network(
    part, network, fp16_bundle, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "run_jobs", lambda jobs: None)
    run("export", tiny_folder, "-o", tmp_path / "alone", "--only", part, "--max-frames", 500, "--max-context", 1024)
    alone, whole = Contents.open(tmp_path / "alone").cases, Contents.open(fp16_bundle).cases
    expected = {name: peak for name, peak in whole.peaks.values.items() if name.startswith(f"{network}.")}
    assert expected and alone.peaks.values == pytest.approx(expected, rel=1e-4)

    def tensors(cases):
        if part == "estimator":
            return [sample.tensors for sample in cases.samples(part)]
        return [(case.ids, case.steps, case.logits) for case in cases.talker_cases(parts.TALKER_POSITIONS)]

    assert len(tensors(alone)) > 3
    torch.testing.assert_close(tensors(alone), tensors(whole), rtol=1e-3, atol=1e-3)


def test_the_three_steps_with_a_fine_tune_and_the_users_cases(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "模型 folder")
    tuned = {f"module.{name}": (1.01 * tensor).half() for name, tensor in torch.load(model / "llm.pt").items()}
    torch.save({**tuned, "epoch": 3, "step": 9}, tmp_path / "epoch_3.pt")
    recording = Path(__file__).parents[1] / "golden" / "prompt.wav"
    (tmp_path / "meta.lst").write_text(f"mine|The rain stopped.|{recording}|Say this.\r\n", encoding="utf-8-sig")
    before, bundle = snapshot(model), tmp_path / "out"
    run("export", model, "-o", bundle, *QUICK, "--llm", tmp_path / "epoch_3.pt", "--cases", tmp_path / "meta.lst")
    assert snapshot(model) == before
    shutil.rmtree(model)
    moved = bundle.rename(tmp_path / "moved")
    run("build", moved)
    run("verify", moved)
    report = json.loads((moved / "reports/parity.json").read_bytes())
    assert report["verdict"] == "pass" and any("mine" in check["case"] for check in report["checks"])
    assert load_file(moved / "weights/llm.safetensors")["llm_decoder.weight"].equal(tuned["module.llm_decoder.weight"])
    assert not (moved / "graphs").exists() and not (moved / "talker-hf").exists()
    with pytest.raises(CosyExportError, match="no runtime part"):
        Synthesizer.load(moved)


def test_a_killed_export_leaves_the_previous_bundle_whole(tiny_folder, previous):
    with start("all", tiny_folder, "-o", previous) as process:
        next(line for line in process.stderr if b"Making the parity cases" in line)
        process.send_signal(signal.SIGKILL)
    Bundle.open(previous).check()


def test_a_full_disk_leaves_it_whole_and_nothing_behind(tiny_folder, previous, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("cosyexport.artifacts.cases.write_cases", full)
    assert "the disk is full" in refused("all", tiny_folder, "-o", previous, "--replace", *QUICK)
    assert [path.name for path in previous.parent.iterdir()] == ["bundle"]


def check_vllm_with(monkeypatch, check):
    monkeypatch.setitem(parts.FORMATS, "talker-vllm", parts.FORMATS["talker-vllm"]._replace(check=check))


def test_a_bundle_that_fails_parity_is_put_beside_it(tiny_folder, previous, monkeypatch):
    check_vllm_with(monkeypatch, lambda *_: [Subject("talker-vllm", "test", "bf16").failed("a", "b")])
    assert "bundle.failed/reports" in refused("all", tiny_folder, "-o", previous, "--replace", *QUICK, status=1)
    assert Bundle.open(previous.with_name("bundle.failed")).read_json("reports/parity.json")["verdict"] == "fail"


def test_a_folder_that_is_no_bundle_is_left_alone(tiny_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not" in refused("all", tiny_folder, "-o", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert "never written into a checkpoint" in refused("all", tiny_folder, "-o", tiny_folder / "bundle")


@pytest.mark.parametrize(
    ("option", "value"), [("--only", "runtime,nope"), ("--only", ","), ("--max-frames", 3), ("--max-batch", 0)]
)
def test_bad_options(option, value, tmp_path):
    assert option in refused("all", "demo", "-o", tmp_path / "bundle", option, value)


@pytest.mark.slow
def test_a_fault_of_the_machine_does_not_cost_the_export(tiny_folder, tmp_path, monkeypatch):
    def full(*_):
        raise MachineError("Memory ran out.")

    with monkeypatch.context() as patch:
        check_vllm_with(patch, full)
        assert "Memory ran out. The export is kept" in refused("all", tiny_folder, "-o", tmp_path / "bundle", *QUICK)
    assert "Parity: pass" in run("verify", tmp_path / "bundle").stdout


@pytest.mark.slow
def test_a_trtllm_build_on_the_path_that_fails_is_reported_and_the_bundle_kept(tiny_folder, tmp_path, monkeypatch):
    (program := tmp_path / "trtllm-build").write_text("#!/bin/sh\necho no kernel image; exit 1\n")
    program.chmod(0o755)
    monkeypatch.setattr(TrtLlm, "find", lambda _: TrtLlm(program, Path(sys.executable), "A GPU", "1.2.1"))
    result = run("all", tiny_folder, "-o", tmp_path / "bundle", *QUICK, "--only", "talker-trtllm")
    assert re.search("Not run .*tensorrt-llm.*no kernel image", result.stdout, re.DOTALL)
    assert Bundle.open(tmp_path / "bundle").has("talker-trtllm")
