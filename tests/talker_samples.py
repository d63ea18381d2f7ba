"""Talker folders written from a stand-in, and the golden run as a parity case."""

import json
from functools import cache

import torch

from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.exporters.talker_folders.hf import write_talker_hf
from cosyexport.exporters.talker_folders.trtllm import write_talker_trtllm
from cosyexport.exporters.talker_folders.vllm import write_talker_vllm
from cosyexport.models.tokenizer import build_tokenizer
from cosyexport.validators.cases.store import TalkerCase

WRITERS = {"talker-hf": write_talker_hf, "talker-trtllm": write_talker_trtllm, "talker-vllm": write_talker_vllm}
OFFSET, SOS, EOS, TASK, END = 151924, 158485, 158486, 158487, 158685  # the released model's ids


@cache
def source(model):
    """The dims, the talker's weights and the tokenizer."""
    checkpoint = open_checkpoint(model)
    return (
        checkpoint.dims,
        checkpoint.weights("llm"),
        build_tokenizer(checkpoint.tokenizer_folder, checkpoint.dims.family),
    )


@cache
def exported(model, part, dtype=torch.float32):
    """A folder that tests share: copy it before changing it."""
    folder = model.parent / "talkers" / f"{part}-{dtype}"
    WRITERS[part](folder, *source(model), dtype)
    return folder


def golden_text(golden):
    return [*golden["talker.prompt_text"][0].tolist(), *golden["talker.text"][0].tolist()]


def golden_prompt(golden):
    """In the ids of talker-hf."""
    return [SOS, *golden_text(golden), TASK, *(golden["talker.prompt_tokens"][0] + OFFSET).tolist()]


def golden_case(golden, dims):
    prompt = golden_prompt(golden)
    ids = torch.tensor([*prompt, *(golden["talker.greedy"][0, :-1] + OFFSET).tolist()])
    ids[ids >= OFFSET] += dims.talker.text_vocab - OFFSET
    return TalkerCase("golden", ids, len(prompt) - 1 + torch.tensor([0, 1, 23]), golden["talker.logits"])


def edit_json(path, **changes):
    """Set fields; None removes one."""
    content = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if v is not None}), encoding="utf-8")
