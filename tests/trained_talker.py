"""The tiny CosyVoice 3 stand-in, with a trained language model as its talker.

Seeded weights have none of a trained transformer's outliers, attention sinks or peaked softmaxes. SmolLM2-135M-Instruct
(by Hugging Face, Apache-2.0) is Qwen2 without biases, and its residual stream passes 20000 from its twelfth layer on.
Its commonest tokens serve as speech tokens.
"""

import json
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from cosyexport.checkpoint.standin.write import write_standin

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 13  # of 30
SETTINGS = "hidden_size intermediate_size num_attention_heads num_key_value_heads rms_norm_eps rope_theta"
TEXT_ROWS = 151936
SPEECH_ROWS = 6761
FIRST_WORD = 17  # the ids before it are control tokens


def download_language_model():
    """Its config, and the weights of its first LAYERS layers."""
    config = json.loads(Path(hf_hub_download(SOURCE, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(SOURCE, "model.safetensors"))
    layer_of = {name: int(match[1]) for name in weights if (match := re.search(r"layers\.(\d+)", name))}
    return config, {name: weight for name, weight in weights.items() if layer_of.get(name, 0) < LAYERS}


def write_trained_talker(folder, config, weights):
    write_standin(folder)
    body = {name: weight.float() for name, weight in weights.items()}
    for name in weights:
        if re.search(r"[qkv]_proj\.weight", name):
            body[name.replace("weight", "bias")] = torch.zeros(len(body[name]))
    table = body["model.embed_tokens.weight"]
    body["model.embed_tokens.weight"] = body["lm_head.weight"] = table[torch.arange(TEXT_ROWS) % len(table)]
    speech = table[FIRST_WORD : FIRST_WORD + SPEECH_ROWS]
    state = {f"llm.model.{name}": weight for name, weight in body.items()}
    state |= {"speech_embedding.weight": speech.clone(), "llm_decoder.weight": speech.clone()}
    torch.save(state, folder / "llm.pt")

    qwen = folder / "CosyVoice-BlankEN/config.json"
    changed = {key: config[key] for key in SETTINGS.split()} | {"num_hidden_layers": LAYERS}
    qwen.write_text(json.dumps(json.loads(qwen.read_bytes()) | changed), encoding="utf-8")
    yaml = folder / "cosyvoice3.yaml"
    widths = rf"\1: {config['hidden_size']}"
    yaml.write_text(re.sub(r"(llm_(?:in|out)put_size): \d+", widths, yaml.read_text("utf-8")), encoding="utf-8")
