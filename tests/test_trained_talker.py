"""The main job on trained weights, whose outliers no seeded stand-in has."""

import json

import pytest
from trained_talker import download_language_model, write_trained_talker
from user_commands import run

from cosyexport.artifacts.contents import PARTS, Contents
from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("traced_once")
def test_a_trained_talker_passes_parity_with_every_part(tmp_path):
    model = tmp_path / "model"
    bundle = tmp_path / "bundle"
    write_trained_talker(model, *download_language_model())
    limits = "--max-frames", "100", "--max-batch", "1", "--max-context", "128"
    # The text is short because this talker never stops by itself, and the export waits for twenty tokens a letter.
    cases = tmp_path / "cases.jsonl"
    cases.write_text(json.dumps({"text": "Hello.", "voice": RECORDING, "voice_text": TRANSCRIPT}), encoding="utf-8")
    output = run("all", model, "-o", bundle, "--fp16", "--cases", cases, *limits).stdout

    contents = Contents.open(bundle)
    assert contents.options.parts == PARTS
    assert contents.cases.peaks.within("talker").largest("stream") > 20000
    checks = json.loads((bundle / "reports/parity.json").read_bytes())["checks"]
    passed = {(check["graph"], check["precision"]) for check in checks if check["status"] == "pass"}
    folders = {(part, "bf16") for part in PARTS if part.startswith("talker-")}
    assert passed >= {("talker", "fp16-guarded"), ("flow", "fp16"), ("estimator.fp16", "fp16"), *folders}
    logits = [check for check in checks if check["precision"] == "bf16" and check["output"] == "logits"]
    assert all(0 < check["error"] < 2 * check["tolerance"]["reference_error"] for check in logits)
    assert "PyTorch's own error" in output
