"""Give a stock Qwen2 the one thing that keeps it from ever sampling text: a logit that is always far below zero.

Qwen2 has no head bias, and no row of a linear head is low for every hidden state. So the residual stream gets a guard
channel: every embedding puts the same small positive value there, and no layer reads or writes it. It is still
positive after the final norm, and the head's text and padding rows weigh it by a large negative number.

vLLM and others take the head size to be width / heads, so the stream grows by whole heads: as a rule, an idle one
for each key-value head. The norms are rescaled for the new width, which leaves the speech logits as they were.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.checkpoint.finetunes.hf_talker import EMBEDDING, HEAD
from cosyexport.checkpoint.shapes import HEAD_BIAS
from cosyexport.exporters.talker_folders import qwen
from cosyexport.exporters.talker_folders.head_bias import UNITS, add_head_bias
from cosyexport.models.joint_vocab import JointVocab

SPARE_CHANNELS = 2  # the guard, and the one that carries a head bias
GUARD_GAIN = 2.0**12  # the final norm's weight on the guard channel
# A text logit lies this far below the mean speech logit, divided by the RMS of the last residual stream.
DEPTH = {torch.float32: 2.0**30, torch.bfloat16: 2.0**30, torch.float16: 2.0**15}


def guard_value(talker: TalkerDims) -> float:
    """A power of two whose square fits within what the norms' epsilon adds to the sum of squares."""
    return 2.0 ** math.floor(math.log2(talker.width * talker.norm_eps / 4) / 2)


def guarded_dims(talker: TalkerDims) -> TalkerDims:
    group = math.ceil((talker.width + SPARE_CHANNELS) / (talker.kv_heads * talker.head_dim))
    heads = max(talker.heads, group * talker.kv_heads)
    width = heads * talker.head_dim
    norm_eps = (talker.width * talker.norm_eps - guard_value(talker) ** 2) / width
    wide = replace(talker, width=width, heads=heads, norm_eps=norm_eps)
    if talker.head_bias:  # one more layer carries it
        return replace(wide, layers=talker.layers + 1, mlp_width=max(talker.mlp_width, UNITS))
    return wide


def guarded_tensors(weights: dict[str, Tensor], vocab: JointVocab, dtype: torch.dtype) -> dict[str, Tensor]:
    """Every tensor of the model that `guarded_dims` describes, under its transformers name."""
    talker = vocab.talker
    wide = guarded_dims(vocab.talker)
    tensors = {name: _widen(name, tensor, talker, wide, dtype) for name, tensor in qwen.body(weights).items()}
    tensors |= qwen.joint_tables(weights, vocab, wide.width, dtype)
    guard = talker.width
    value = guard_value(talker)
    tensors[EMBEDDING][:, guard] = value
    tensors[qwen.FINAL_NORM][guard] = GUARD_GAIN
    tensors[HEAD][:, guard] = -DEPTH[dtype] / (GUARD_GAIN * value)
    tensors[HEAD][vocab.offset : vocab.end, guard] = 0
    if talker.head_bias:
        add_head_bias(tensors, weights[HEAD_BIAS], vocab, value)
    return tensors


def _widen(name: str, tensor: Tensor, talker: TalkerDims, wide: TalkerDims, dtype: torch.dtype) -> Tensor:
    channels = wide.width - talker.width
    units = wide.mlp_width - talker.mlp_width
    if name.endswith("norm.weight"):
        return F.pad(tensor.float() * math.sqrt(talker.width / wide.width), (0, channels)).to(dtype)
    tensor = tensor.to(dtype)
    if ".q_proj." in name:
        tensor = _add_idle_heads(tensor, 0, wide)
    if ".o_proj." in name:
        tensor = _add_idle_heads(tensor, 1, wide)
    if name.endswith(".bias"):
        return tensor
    inner = units if ".mlp." in name else 0
    writes_stream = ".o_proj." in name or ".down_proj." in name
    return F.pad(tensor, (0, inner, 0, channels) if writes_stream else (0, channels, 0, inner))


def _add_idle_heads(tensor: Tensor, axis: int, wide: TalkerDims) -> Tensor:
    """Fill each group of query heads along `axis` with heads of zeros."""
    groups = tensor.movedim(axis, -1).unflatten(-1, (wide.kv_heads, -1))
    groups = F.pad(groups, (0, wide.width // wide.kv_heads - groups.shape[-1]))
    return groups.flatten(-2).movedim(-1, axis)
