"""The vocoder's batches: which windows share one, and that each stream still gets its own audio."""

from functools import partial

import numpy as np
import pytest
import torch
from voices import error

from cosyexport.artifacts.registry import REGISTRY
from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.engines.pytorch import TorchRunner
from cosyexport.models.hift import noise_from_start
from cosyexport.models.reference import Reference
from cosyexport.profiles.graphs import runtime_graphs
from cosyexport.profiles.spec import Limits
from cosyexport.runtime.acoustic.vocoder import VocoderStream
from cosyexport.runtime.acoustic.vocoder_scheduler import VocoderScheduler


class SparingDecoder(TorchRunner):
    """Gives only the wanted audio, as the fused kernels do."""

    skips_padding = True

    def __call__(self, inputs):
        audio = super().__call__(inputs)["audio"].clone()
        for row, (start, end) in zip(audio, 480 * inputs["wanted"], strict=True):
            row[:start] = row[end:] = torch.nan
        return {"audio": audio}


def reference_of(folder):
    checkpoint = open_checkpoint(folder)
    return Reference(checkpoint.dims, checkpoint.weights)


def scheduler(reference, decoder=TorchRunner, pads=True, max_batch=16):
    specs = runtime_graphs(reference.dims, Limits(max_batch=max_batch))
    runners = {}
    for name, kind in ("pitch", TorchRunner), ("source", TorchRunner), ("vocoder", decoder):
        runners[name] = kind(specs[name], partial(REGISTRY[name].reference, reference), reference.device)
    made = VocoderScheduler(reference.dims, runners, batch_invariant=False, free_memory=lambda: None)
    made.vocoder._pads = pads
    return made


@pytest.mark.parametrize(("folder", "pads"), [("tiny_folder", True), ("tiny2_folder", True), ("tiny2_folder", False)])
def test_streams_that_share_batches_join_to_their_own_whole_audio(request, golden, folder, pads):
    reference = reference_of(request.getfixturevalue(folder))
    vocoder = scheduler(reference, SparingDecoder, pads).vocoder
    sizes = (50, 3, 30), (2, 1, 25), (25, 45, 1)  # of each stream's chunks, some too short to give audio
    mels = [golden["frontend.mel"][0, :, 5 * n :][:, : sum(own)] for n, own in enumerate(sizes)]
    audio = [[] for _ in mels]
    streams = [VocoderStream() for _ in mels]
    for turn in range(3):
        for stream, mel, own in zip(streams, mels, sizes, strict=True):
            stream.push(mel.split(own, dim=1)[turn], last=turn == 2)
        ready = [n for n, stream in enumerate(streams) if vocoder.frames(stream)]
        for n, chunk in zip(ready, vocoder([streams[n] for n in ready]), strict=True):
            audio[n].append(chunk)
    for mel, chunks in zip(mels, audio, strict=True):
        noise = noise_from_start(reference.dims.vocoder, mel.shape[1]).flatten(1, 2)
        assert error(np.concatenate(chunks), reference.hift(mel[None], noise)[0]) < 1e-3


@pytest.mark.parametrize(
    ("options", "lengths", "chosen"),
    [
        ({}, [70, 242, 142, 242, 98, 60], [70, 142, 98, 60]),  # the short one takes a row that would be empty
        ({}, [242] * 5, [242] * 4),
        ({}, [50] * 3, [50] * 3),
        ({}, [300, 300, 100], [300]),
        ({"max_batch": 64}, [242] * 40, [242] * 16),
        ({"max_batch": 1}, [50, 50], [50]),
        ({"pads": False}, [70, 242, 80], [70, 80]),
        ({"decoder": SparingDecoder}, [70, 300, 242, 142, 242, 60], [70, 142, 242, 242, 60]),
    ],
)
def test_a_batch_holds_the_most_urgent_window_and_little_padding(tiny_folder, options, lengths, chosen):
    batch = scheduler(reference_of(tiny_folder), **options)._batch(dict(enumerate(lengths)))
    assert batch[0] == 0 and sorted(lengths[job] for job in batch) == sorted(chosen)
