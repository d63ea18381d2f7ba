"""`talker-hf/`: a stock Qwen2ForCausalLM whose vocabulary holds the speech tokens too."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.errors import CosyExportError
from cosyexport.exporters.talker_folders import qwen
from cosyexport.exporters.talker_folders.text_guard import guarded_dims, guarded_tensors
from cosyexport.models.joint_vocab import EOS, SOS, TASK, JointVocab

MAX_NEW_TOKENS = 2048
# The user's turn is the text. The assistant's is the prompt's speech, left open so that the model continues it.
CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'user' %}" + SOS + "{{ turn.content }}" + TASK + "{% endif %}"
    "{% if turn.role == 'assistant' %}{{ turn.content }}{% endif %}"
    "{% endfor %}"
)


def write_talker_hf(
    folder: Path, dims: ModelDims, weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: torch.dtype
) -> None:
    vocab = qwen.joint_vocab(dims, tokenizer)
    joint_tokenizer = _with_speech_tokens(tokenizer, vocab)
    config = qwen.transformers_config(guarded_dims(dims.talker), vocab.rows, dtype) | {"eos_token_id": vocab.eos}
    qwen.write_model(folder / "model.safetensors", config, guarded_tensors(weights, vocab, dtype), dtype)
    joint_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    qwen.write_json(folder / "tokenizer_config.json", _tokenizer_config(dims))
    qwen.write_json(folder / "generation_config.json", _generation_config(vocab))
    qwen.write_metadata(folder, dims, tokenizer, dtype)


def _with_speech_tokens(tokenizer: Tokenizer, vocab: JointVocab) -> Tokenizer:
    """A copy that spells the speech tokens. They are not special: servers drop special tokens from their output."""
    joint = Tokenizer.from_str(tokenizer.to_str())
    names = vocab.names()
    joint.add_tokens([AddedToken(name, normalized=False, special=False) for name in names])
    if [joint.token_to_id(name) for name in names] != list(range(vocab.offset, vocab.offset + len(names))):
        raise CosyExportError(
            "The checkpoint's tokenizer has gaps in its ids, or speech tokens of its own, so talker-hf cannot append "
            "them. Restore the tokenizer that the model was trained with, or leave talker-hf out with --only."
        )
    return joint


def _tokenizer_config(dims: ModelDims) -> dict[str, Any]:
    """Only fields that transformers 4 and 5 read alike: `tokenizer.json` holds the added tokens."""
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": EOS,
        "pad_token": EOS,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": dims.talker.max_positions,
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }


def _generation_config(vocab: JointVocab) -> dict[str, Any]:
    """No repetition penalty here: transformers would apply it to greedy decoding too."""
    return {
        "do_sample": True,
        "temperature": 1.0,
        "top_k": vocab.talker.sampling.top_k,
        "top_p": vocab.talker.sampling.top_p,
        "max_new_tokens": MAX_NEW_TOKENS,
        "eos_token_id": vocab.stop_ids,
        "pad_token_id": vocab.eos,
    }
