"""Carry the head's bias in the weights of a stock Qwen2, which has none.

A channel that is constant after the final norm would do: the head's column for it is the bias. The guard channel is
not, for the norm divides it by the stream's RMS, r. So one more layer writes r itself into the next spare channel, and
nothing else. Its norm turns the guard channel into 1 / r, and with z = g / r its MLP sums g * z * silu(-z) over gains g
at even steps of log g. That is the trapezoid rule for -r times the integral of z^2 / (1 + e^z), and for so smooth a
function it is exact to float32 wherever the gains span r.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cosyexport.checkpoint.finetunes.hf_talker import HEAD
from cosyexport.exporters.talker_folders import qwen
from cosyexport.models.joint_vocab import JointVocab

INTEGRAL = 1.5 * 1.2020569031595942  # of z^2 / (1 + e^z) from 0 up: 3/2 of Riemann's zeta at 3
UNITS = 128  # of the MLP: the error grows fast with fewer
SHARE_OF_RMS = 2.0**-7  # what the channel holds: too little to change the final norm
# Powers of two. They span an RMS from 64 times the first gain to a sixteenth of the last.
GAINS = {torch.float32: (-14, 26), torch.bfloat16: (-14, 26), torch.float16: (-8, 12)}


def add_head_bias(tensors: dict[str, Tensor], bias: Tensor, vocab: JointVocab, guard_value: float) -> None:
    """Append the layer to the widened model's `tensors`. Its guard channel is the first past the talker's width."""
    talker = vocab.talker
    guard = vocab.talker.width
    channel = vocab.talker.width + 1
    first = "model.layers.0."
    layer = {
        name.removeprefix(first): torch.zeros_like(tensor) for name, tensor in tensors.items() if name.startswith(first)
    }
    low, high = GAINS[tensors[HEAD].dtype]
    gains = torch.logspace(low, high, UNITS, base=2, dtype=torch.float64)
    step = math.log(2) * (high - low) / (UNITS - 1)
    layer["post_attention_layernorm.weight"][guard] = 1 / guard_value
    layer["mlp.gate_proj.weight"][:UNITS, guard] = -gains
    layer["mlp.up_proj.weight"][:UNITS, guard] = gains
    layer["mlp.down_proj.weight"][channel, :UNITS] = -gains * step / INTEGRAL * SHARE_OF_RMS
    tensors |= {f"model.layers.{talker.layers}.{name}": tensor for name, tensor in layer.items()}
    tensors[qwen.FINAL_NORM][channel] = 1 / SHARE_OF_RMS
    tensors[HEAD][:, channel] = bias[: talker.speech_tokens].float().mean()
    tensors[HEAD][vocab.offset : vocab.end, channel] = bias
