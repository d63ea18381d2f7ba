"""Check that a faster sampler chooses the tokens that the plain one chooses."""

from __future__ import annotations

import torch

from cosyexport.checkpoint.config.dims import TalkerDims
from cosyexport.runtime.talker.sampling import Sampler, Stops, sample
from cosyexport.validators.cases.store import PIPELINE, Cases
from cosyexport.validators.checks import Check, Subject, Tolerance

DRAWS = 2048
TOLERANCE = Tolerance("share of tokens", 2e-3)  # a draw may fall within rounding of a border


def check_sampler(sampler: Sampler, subject: Subject, cases: Cases, dims: TalkerDims, device: torch.device) -> Check:
    """On the reference's logits, in every mode; half of the rows have lately said their likeliest tokens."""
    random = torch.Generator().manual_seed(0)
    utterances = cases.samples(PIPELINE)
    logits = torch.cat([utterance.tensors["logits"] for utterance in utterances])
    row = torch.arange(DRAWS if device.type == "cuda" else 16)
    logits = logits[row % len(logits)]
    temperature = torch.tensor([1.0, 0.7, 1.5, 0.0])[row % 4]
    settings = torch.column_stack([row % len(Stops), temperature, torch.rand(len(row), 2, generator=random)])
    recent = torch.where((row // 4 % 2 == 0)[:, None], logits.topk(dims.sampling.repeat_window).indices, -1)
    inputs = [tensor.to(device) for tensor in (logits, settings, recent)]
    differing = sampler(inputs[0], inputs[1], inputs[2], dims) != sample(inputs[0], inputs[1], inputs[2], dims)
    return subject.judge("sampling", "tokens", float(differing.float().mean()), TOLERANCE)
