"""Talkers in Hugging Face form, saved by the real transformers or by our own exporter."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from talker_samples import edit_json, exported, source
from trainable import converted, greedy_tokens, joint_tokenizer, write_json

from cosyexport.checkpoint.shapes import HEAD_BIAS, TEXT_EMBEDDING
from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.errors import CosyExportError
from cosyexport.models.tokenizer import checkpoint_tokenizer

pytestmark = pytest.mark.slow
SPARE = 5  # tokens before the speech tokens, so that the usual offset would be wrong
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def sharded(tiny_folder, tiny2_folder, tmp_path_factory):
    """Each family's conversion, by its checkpoint."""
    folders = {}
    for model in tiny_folder, tiny2_folder:
        folders[model] = folder = tmp_path_factory.mktemp("converted")
        tokenizer, offset = joint_tokenizer(model, SPARE)
        tokenizer.save_pretrained(folder)
        converted(model, offset).save_pretrained(folder, max_shard_size="50MB")
    return folders


@pytest.fixture(params=["tiny_folder", "tiny2_folder"])
def model(request):
    return request.getfixturevalue(request.param)


def linked_copy(folder, tmp_path):
    """Its JSON files may be edited."""

    def copy(file, target):
        return (shutil.copy if file.endswith(".json") else os.symlink)(file, target)

    return shutil.copytree(folder, tmp_path / "talker", copy_function=copy)


def assert_same_talker(weights, model, **tolerance):
    _, expected, tokenizer = source(model)
    spoken = [
        each | {TEXT_EMBEDDING: each[TEXT_EMBEDDING][: tokenizer.get_vocab_size()]} for each in (weights, expected)
    ]
    torch.testing.assert_close(*spoken, check_dtype=False, **tolerance)


def refusal(model, talker):
    with pytest.raises(CosyExportError) as caught:
        open_checkpoint(model, llm=talker).weights("llm")
    return str(caught.value)


def test_a_conversion_gives_the_talker_back(model, sharded):
    checkpoint = open_checkpoint(model, llm=sharded[model])
    assert_same_talker(checkpoint.weights("llm"), model, rtol=0, atol=0)
    assert len(checkpoint.tensor_files("llm")) > 1


def test_our_own_folder_gives_the_talker_back(model):
    dims, expected, _ = source(model)
    weights = open_checkpoint(model, llm=exported(model, "talker-hf")).weights("llm")
    assert_same_talker(weights, model, rtol=3e-7, atol=0)
    assert greedy_tokens(dims, weights) == greedy_tokens(dims, expected)


def test_our_own_folder_in_bfloat16_is_only_rounded(tiny2_folder):
    talker = exported(tiny2_folder, "talker-hf", torch.bfloat16) / "model.safetensors"
    assert_same_talker(open_checkpoint(tiny2_folder, llm=talker).weights("llm"), tiny2_folder, rtol=2**-8, atol=0)


def test_our_own_folder_is_refused_once_its_spare_channels_are_trained(tiny_folder, tmp_path):
    folder = linked_copy(exported(tiny_folder, "talker-hf"), tmp_path)
    state = load_file(folder / "model.safetensors")
    state["model.layers.1.mlp.down_proj.weight"] = state["model.layers.1.mlp.down_proj.weight"] + 1e-4
    (folder / "model.safetensors").unlink()
    save_file(state, folder / "model.safetensors")
    assert "spare channels are in use" in refusal(tiny_folder, folder)


def test_a_grpo_talker_has_a_head_bias_of_zero(tiny2_folder, sharded, tmp_path):
    folder = linked_copy(sharded[tiny2_folder], tmp_path)
    state = {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    del state["lm_head.bias"]
    (folder / INDEX).unlink()
    torch.save(state, folder / "pytorch_model.bin")
    weights = open_checkpoint(tiny2_folder, llm=folder).weights("llm")
    assert not weights[HEAD_BIAS].any()
    assert_same_talker(weights | {HEAD_BIAS: source(tiny2_folder)[1][HEAD_BIAS]}, tiny2_folder)


def test_the_offset_comes_from_the_tokenizer_or_the_metadata_and_is_never_guessed(tiny_folder, sharded, tmp_path):
    folder = linked_copy(sharded[tiny_folder], tmp_path)
    metadata = folder / "cosyvoice3_metadata.json"
    write_json(metadata, {"speech_token_offset": 151924})
    assert "disagree on the offset" in refusal(tiny_folder, folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    write_json(metadata, {"speech_token_offset": 151924 + SPARE})
    assert_same_talker(open_checkpoint(tiny_folder, llm=folder).weights("llm"), tiny_folder)
    write_json(metadata, {"speech_token_offset": 160000})
    assert "too few rows" in refusal(tiny_folder, folder)
    metadata.unlink()
    assert "does not tell the offset" in refusal(tiny_folder, folder)


def test_qwens_own_weights_are_not_a_talker(tiny_folder):
    assert "does not tell the offset" in refusal(tiny_folder, "CosyVoice-BlankEN")


def test_the_folder_for_vllm_is_not_a_whole_talker(tiny_folder):
    assert "only the speech tokens" in refusal(tiny_folder, exported(tiny_folder, "talker-vllm"))


def test_the_other_family_is_named(tiny_folder, tiny2_folder, sharded):
    assert "belongs to CosyVoice 2" in refusal(tiny_folder, sharded[tiny2_folder])
    assert "belongs to CosyVoice 3" in refusal(tiny2_folder, sharded[tiny_folder])
    assert "belongs to CosyVoice 3" in refusal(tiny2_folder, exported(tiny_folder, "talker-hf"))


def test_a_missing_shard_or_index_is_named(tiny_folder, sharded, tmp_path):
    folder = linked_copy(sharded[tiny_folder], tmp_path)
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    assert f"the shard {shard.name} is missing" in refusal(tiny_folder, folder)
    edit_json(folder / INDEX, weight_map={"lm_head.weight": "../elsewhere.safetensors"})
    assert "files of its own folder" in refusal(tiny_folder, folder)
    (folder / INDEX).unlink()
    assert "index.json is missing" in refusal(tiny_folder, folder)


def test_a_setting_that_the_shapes_do_not_show_must_be_the_checkpoints(tiny_folder, sharded, tmp_path):
    folder = linked_copy(sharded[tiny_folder], tmp_path)
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 500.0})
    assert "rope_theta 500" in refusal(tiny_folder, folder)


def test_the_talkers_tags_must_have_the_checkpoints_ids(tiny_folder, linked, rewrite, sharded, caplog):
    checkpoint = open_checkpoint(tiny_folder, llm=sharded[tiny_folder])
    checkpoint_tokenizer(checkpoint)
    assert "trained with <spare0>, <spare1>, <spare2> and 2 more" in caplog.text
    rewrite("CosyVoice-BlankEN/tokenizer_config.json", lambda _: _with_tag(tiny_folder))
    with pytest.raises(CosyExportError, match=r"gives <\|endofprompt\|> the id 151646, but .* 151647"):
        checkpoint_tokenizer(replace(checkpoint, folder=linked))


def test_metadata_alone_shows_a_talker_with_fewer_tags_than_the_checkpoint(tiny_folder, sharded, tmp_path, caplog):
    folder = linked_copy(sharded[tiny_folder], tmp_path)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    write_json(folder / "cosyvoice3_metadata.json", {"speech_token_offset": 151923})
    checkpoint_tokenizer(open_checkpoint(tiny_folder, llm=folder))
    assert "has 151923 text tokens" in caplog.text


def _with_tag(model):
    config = (model / "CosyVoice-BlankEN/tokenizer_config.json").read_bytes()
    return config.replace(b'"additional_special_tokens": [', b'"additional_special_tokens": ["<whisper>",')
