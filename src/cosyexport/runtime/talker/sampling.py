"""The talker's choice of its next token: a pure function, so that it runs on the GPU inside a CUDA graph."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import TalkerDims

NOT_FINITE = -1  # stands for a token where the logits hold NaN or infinity


class Stops(IntEnum):
    """Which of the ids from `speech_tokens` up may be chosen."""

    NONE = 0
    FILL = 1
    ALL = 2


class Sampler(Protocol):
    def __call__(self, logits: Tensor, settings: Tensor, recent: Tensor, dims: TalkerDims) -> Tensor: ...


def sample(logits: Tensor, settings: Tensor, recent: Tensor, dims: TalkerDims) -> Tensor:
    """Nucleus sampling with the repetition rule; (rows,) int64.

    logits: (rows, head_size) float32. recent: (rows, repeat_window) int64, the last tokens, or -1.
    settings: (rows, 4) float32 with any row stride: `Stops`, the temperature, and two uniform draws in [0, 1).
    A temperature of 0 is plain argmax.
    """
    stops, temperature, first_draw, second_draw = settings.split(1, dim=1)
    ids = torch.arange(dims.head_size, device=logits.device)
    allowed = (ids < dims.speech_tokens) | (stops == Stops.ALL) | ((stops == Stops.FILL) & (ids == dims.fill))
    finite = logits.isfinite().all(dim=1, keepdim=True)
    scores = torch.where(allowed, logits.nan_to_num(0.0, 0.0, 0.0), -math.inf)
    best, greedy = scores.max(dim=1, keepdim=True)
    scores = (scores - best) / temperature.clamp_min(1e-6)

    top, top_ids = scores.softmax(dim=1).topk(min(dims.sampling.top_k, dims.head_size), dim=1)
    in_nucleus = top.cumsum(dim=1) - top < dims.sampling.top_p
    choice = top_ids.gather(1, _draw(top * in_nucleus, first_draw))

    repeats = (recent == choice).sum(dim=1, keepdim=True) >= dims.sampling.repeat_window * dims.sampling.repeat_ratio
    other = _draw(scores.scatter(1, choice, -math.inf).softmax(dim=1), second_draw)
    token = torch.where(temperature == 0, greedy, torch.where(repeats, other, choice))
    return torch.where(finite, token, NOT_FINITE)[:, 0]


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """The index (rows, 1) at which the running sum passes its share. Integers add up alike in any order."""
    sums = (weights * 2.0**38).long().cumsum(dim=1)
    return (sums <= (sums[:, -1:] * (uniform * 2**24).long()) >> 24).sum(dim=1, keepdim=True)
