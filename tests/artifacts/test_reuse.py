"""An export into an existing bundle redoes only what has changed."""

import json
import shutil

import pytest
import torch
from faulty import copy_of
from user_commands import run

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.kinds.graph import Graph
from cosyexport.artifacts.settle import settle
from cosyexport.artifacts.utterances import BUILT_IN, rows_digest
from cosyexport.commands import export
from cosyexport.commands.reuse import keep_exports, unchanged_networks
from cosyexport.engines.onnx_runtime import OnnxRuntime

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_trials")]
OPTIONS = "--only", "runtime", "--max-frames", 500, "--max-batch", 4, "--max-context", 1024, "--device", "cpu"
UTTERANCES = rows_digest(BUILT_IN)


def as_of_today(bundle, folder):
    """The session's bundle may have been kept from an earlier run, and so from another exporter."""
    contents = copy_of(bundle, folder)
    contents.bundle.remove(["estimator", "cases/estimator.safetensors"])
    index = contents.bundle.read_json("cases/index.json")
    contents.bundle.write_json("cases/index.json", index | {"utterances_sha256": UTTERANCES})
    manifest = json.loads((folder / "manifest.json").read_bytes())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"tools": export.exporter_versions()}))
    return Contents.open(folder)


@pytest.fixture
def old(fp16_bundle, tmp_path):
    return as_of_today(fp16_bundle, tmp_path / "bundle")


@pytest.fixture
def new(fp16_bundle, tmp_path):
    return as_of_today(fp16_bundle, tmp_path / "new")


def test_a_new_talker_leaves_the_flow_and_the_vocoder_alone(old, tiny_folder, tmp_path):
    for name in old.specs:  # the first release's verdicts depend on the talker's embeddings
        settle(Graph(old, OnnxRuntime(), name))
    tuned = {name: 1.02 * tensor for name, tensor in torch.load(tiny_folder / "llm.pt").items()}
    torch.save(tuned, tmp_path / "tuned.pt")
    command = "all", "demo", "-o", old.bundle.root, "--llm", tmp_path / "tuned.pt", *OPTIONS
    before = old.bundle.manifest.files
    others = [name for name in old.specs if name != "talker"]

    result = run(*command)
    assert f"kept with their cases: {', '.join(others)}" in result.stderr
    for name in others:
        assert f"the {name} graph" not in result.stderr and f"\n{name} " in result.stdout
    for work in "Exporting the talker graph", "Verifying the talker graph", "Verifying the whole pipeline":
        assert work in result.stderr
    after = Contents.open(old.bundle.root).bundle.manifest.files
    changed = {name.rpartition("/")[2].split(".")[0] for name in before if after.get(name) != before[name]}
    assert changed >= {"llm", "talker", "embeddings"} and not changed & set(others)

    again = run(*command)
    assert not any(work in again.stderr for work in ("Exporting", "Making the parity", "Verifying the talker"))
    assert again.stdout == result.stdout


def test_other_weights_utterances_or_exporter_are_a_change(old, new):
    assert unchanged_networks(old, new, UTTERANCES) == ["llm", "flow", "hift"]
    assert unchanged_networks(old, new, rows_digest(BUILT_IN[:2])) == []
    new.bundle.write_json("weights/flow.safetensors", "other weights")
    assert unchanged_networks(old, new, UTTERANCES) == ["llm", "hift"]
    new.bundle.manifest.tools["exporter"] = "another"
    assert unchanged_networks(old, new, UTTERANCES) == []


def test_a_damaged_graph_is_not_kept(old, new):
    new.bundle.remove("graphs")
    damaged = old.bundle.root / "graphs/pitch.fp32-split.onnx"
    content = damaged.read_bytes()
    damaged.unlink()  # it is a link to the session's file
    damaged.write_bytes(content[::-1])
    keep_exports(old, new, ["hift"])
    assert {name for name, spec in new.specs.items() if new.graph_files(spec, spec.ladder[0])} == {"source", "vocoder"}
    shutil.rmtree(old.bundle.root)
    new.bundle.check()
