"""A talker of one block and a few dozen ids, for tests of its scheduling."""

import math
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import torch

from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.models.quantization import round_weight
from cosyexport.models.reference import Reference
from cosyexport.models.talker import Talker
from cosyexport.runtime.talker.model import Embeddings, TalkerModel
from cosyexport.runtime.talker.sampling import Stops
from cosyexport.runtime.talker.scheduler import TalkerScheduler
from cosyexport.runtime.talker.sequence import Generation, Sequence

TEXT_IDS = 20
POISON = TEXT_IDS - 1  # a text id whose embedding is NaN
PREFIX = (21, 3, 4, 5, 6)


@cache
def small_talker(tiny_folder):
    """The model's dims, and the PyTorch reference."""
    dims = open_checkpoint(tiny_folder).dims
    sizes = {"width": 48, "layers": 1, "heads": 3, "kv_heads": 1, "head_dim": 16, "mlp_width": 40}
    ids = {"text_vocab": TEXT_IDS, "speech_tokens": 30, "head_size": 34, "sos": 30, "eos": 31, "task": 32, "fill": 33}
    dims = replace(dims, talker=replace(dims.talker, **sizes, **ids))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        talker = Talker(dims.talker).requires_grad_(False)
    talker.text_embedding.weight[POISON] = torch.nan
    return dims, talker


def quantized(dims, talker, quantization):
    """A reference whose talker is this one, rounded to 8 bits."""
    reference = Reference(replace(dims, talker=replace(dims.talker, quantization=quantization)), dict)
    reference.talker = Talker(reference.dims.talker).requires_grad_(False)
    reference.talker.load_state_dict(talker.state_dict())
    for layer in reference.talker.blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(round_weight(layer.weight, quantization))
    return reference


def forced(length, count, due=-math.inf):
    """A prompt of PREFIX and `length` more ids, text and speech mixed, and `count` given tokens."""
    ids = [(7 * n + length) % POISON + n % 2 * TEXT_IDS for n in range(length)]
    sequence = Sequence((0,), 0.0, 64, PREFIX)
    sequence.playback.dry_at = due
    return Generation(sequence, ids, count, count, Stops.NONE, [(5 * n + length) % 30 for n in range(count)])


def run(scheduler, *generations):
    scheduler.submit(*generations)
    return [generation.read(generation.max_tokens + 1) for generation in generations]


def reference_logits(talker, ids, count):
    return talker(torch.tensor(ids), torch.arange(len(ids) - count, len(ids)))


@contextmanager
def scheduling(talker, runner, *arguments):
    embeddings = Embeddings(talker.text_embedding.weight, talker.speech_embedding.weight, runner.device)
    with closing(TalkerScheduler(TalkerModel(talker.dims, runner, embeddings), *arguments)) as scheduler:
        scheduler.start()
        yield scheduler
