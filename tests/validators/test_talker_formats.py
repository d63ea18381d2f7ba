import shutil
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from talker_samples import OFFSET, WRITERS, edit_json, exported, golden_case, source

from cosyexport.errors import MachineError
from cosyexport.models.reference import Reference
from cosyexport.profiles.rungs import FP32, RUNG_OF_DTYPE
from cosyexport.validators.compare.plain_qwen import PlainQwen
from cosyexport.validators.compare.reference_error import with_rounded_logits
from cosyexport.validators.compare.talker_folders import check_talker_hf, check_talker_trtllm, check_talker_vllm


def check(part, folder, model, golden, case=None):
    dims, weights, _ = source(model)
    cases = [case or golden_case(golden, dims)]
    rung = RUNG_OF_DTYPE.get(folder.name.rpartition(".")[2], FP32)  # a copy is in float32
    cases = with_rounded_logits(cases, Reference(dims, lambda _: weights), rung)
    if part == "talker-vllm":
        return check_talker_vllm(folder, dims, cases, weights["llm.model.model.embed_tokens.weight"])
    return {"talker-hf": check_talker_hf, "talker-trtllm": check_talker_trtllm}[part](folder, dims, cases)


def failures(checks):
    return {(row.backend, row.output or row.case) for row in checks if row.status == "fail"}


def copied(model, part, tmp_path):
    return shutil.copytree(exported(model, part), tmp_path / part)


def edit_tensors(folder, edit):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize("part", WRITERS)
def test_float32_passes(tiny_folder, golden, part):
    checks = check(part, exported(tiny_folder, part), tiny_folder, golden)
    assert {(row.graph, row.precision, row.status) for row in checks} == {(part, "fp32", "pass")}
    assert {row.tolerance.limit for row in checks if row.output == "logits"} == {1e-4}
    assert len(checks) == {"talker-hf": 6, "talker-trtllm": 2, "talker-vllm": 2}[part]


@pytest.mark.parametrize("part", WRITERS)
def test_bfloat16_passes_on_the_hot_talker(hot_folder, golden_hot, part):
    checks = check(part, exported(hot_folder, part, torch.bfloat16), hot_folder, golden_hot)
    assert {(row.precision, row.status) for row in checks} == {("bf16", "pass")}


def test_float16_passes_unless_the_talker_overflows(tiny_folder, hot_folder, golden, golden_hot, no_transformers):
    checks = check("talker-hf", exported(tiny_folder, "talker-hf", torch.float16), tiny_folder, golden)
    assert [(row.precision, row.status) for row in checks[:2]] == [("fp16", "pass")] * 2
    hot = check("talker-vllm", exported(hot_folder, "talker-vllm", torch.float16), hot_folder, golden_hot)[0]
    assert hot.status == "fail"
    assert "--talker-dtype bfloat16" in hot.reason


@pytest.mark.parametrize("part", ["talker-hf", "talker-vllm"])
def test_rope_theta_where_transformers_4_misses_it_fails(tiny_folder, golden, tmp_path, no_transformers, part):
    folder = copied(tiny_folder, part, tmp_path)
    edit_json(folder / "config.json", rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    checks = check(part, folder, tiny_folder, golden)
    assert failures(checks) == {("pytorch", "logits")}
    assert (checks[-1].backend, checks[-1].status) == ("transformers", "not run")
    assert "pip install '.[transformers]" in checks[-1].reason


def test_a_transformers_that_cannot_start_is_no_verdict(tiny_folder, golden, tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise ImportError('huggingface-hub<1.0 is required')", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    plain, loaded = check("talker-vllm", exported(tiny_folder, "talker-vllm"), tiny_folder, golden)
    assert (plain.status, loaded.status) == ("pass", "not run")
    assert "huggingface-hub<1.0 is required" in loaded.reason


def test_a_lack_of_memory_is_no_verdict(tiny_folder, golden, monkeypatch):
    monkeypatch.setattr(PlainQwen, "logits", lambda *_: bytearray(2**62))
    with pytest.raises(MachineError, match="Memory ran out"):
        check("talker-vllm", exported(tiny_folder, "talker-vllm"), tiny_folder, golden)


@pytest.mark.parametrize(
    "field",
    ["rotary_base", "hidden_act", "qwen_type", "seq_length", "position_embedding_type", "num_key_value_heads", "dtype"],
)
def test_a_lost_trtllm_field_fails(tiny_folder, golden, tmp_path, field):
    folder = copied(tiny_folder, "talker-trtllm", tmp_path)
    edit_json(folder / "config.json", **{field: None})
    assert failures(check("talker-trtllm", folder, tiny_folder, golden))
    shutil.rmtree(folder)


def test_swapped_fc_and_gate_fail(tiny_folder, golden, tmp_path):
    folder = copied(tiny_folder, "talker-trtllm", tmp_path)
    fc, gate = (f"transformer.layers.1.mlp.{name}.weight" for name in ("fc", "gate"))
    edit_tensors(folder, lambda tensors: tensors.update({fc: tensors[gate], gate: tensors[fc]}))
    assert failures(check("talker-trtllm", folder, tiny_folder, golden)) == {("pytorch", "logits")}


def test_a_head_bias_fails(tiny_folder, golden, tmp_path):
    folder = copied(tiny_folder, "talker-vllm", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.bias": torch.zeros(6761)}))
    checks = check("talker-vllm", folder, tiny_folder, golden)
    assert [(row.status, "lm_head.bias" in row.reason) for row in checks] == [("fail", True)] * 2


def test_text_rows_of_zeros_a_lost_stop_id_and_a_wrong_template_fail(tiny_folder, golden, tmp_path):
    folder = copied(tiny_folder, "talker-hf", tmp_path)
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][:OFFSET].zero_())
    edit_json(folder / "generation_config.json", eos_token_id=158486)
    edit_json(folder / "tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert failures(check("talker-hf", folder, tiny_folder, golden)) == {
        ("pytorch", "text leak"),
        *(("transformers", what) for what in ("text leak", "stop ids", "chat template")),
    }


def test_trtllm_reports_its_leak_without_top_k(tiny_folder, golden):
    leak = check("talker-trtllm", exported(tiny_folder, "talker-trtllm"), tiny_folder, golden)[1]
    assert leak.error == 0
    assert "top_k=25" in leak.reason
    assert 0.01 < float(leak.reason.split()[-1]) < 1


def test_a_case_with_an_id_that_no_token_has_is_not_run(tiny_folder, golden):
    case = golden_case(golden, source(tiny_folder)[0])
    case = replace(case, ids=case.ids.index_fill(0, torch.tensor(1), OFFSET))
    checks = check("talker-trtllm", exported(tiny_folder, "talker-trtllm"), tiny_folder, golden, case)
    assert [row.status for row in checks] == ["not run"]
