"""Open each set of fused kernels on a bundle's weights. Triton is imported only here, when it is needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cosyexport.artifacts.contents import Contents
from cosyexport.engines.runner import Runner
from cosyexport.exporters.kernel_weights.talker import pack_talker
from cosyexport.exporters.kernel_weights.vocoder import pack_vocoder
from cosyexport.runtime.talker.sampling import Sampler
from cosyexport.validators.cases.trials import Trial

# Opens a graph's engine, for kernels that leave some calls to it. An engine that nobody asks for takes no memory.
OpenEngine = Callable[[str], Runner]


@dataclass(frozen=True)
class Fused:
    runners: dict[str, Runner]  # by the name of the graph that each replaces
    sampler: Sampler | None = None


@dataclass(frozen=True)
class Kernels:
    """Hand-written kernels for one graph, or for several that share their packed weights."""

    name: str
    sources: tuple[str, ...]  # globs in this package: a change to those files ends the kernels' verdict
    open: Callable[[Contents, torch.device, OpenEngine], Fused]
    covers: Callable[[Trial], bool] | None = None  # the trials that reach the kernels, if not all do


SHARED_SOURCES = ("engines/kernels/*.py",)


def _open_talker(contents: Contents, device: torch.device, open_engine: OpenEngine) -> Fused:
    from cosyexport.engines.kernels.talker.decoder import FusedDecoder
    from cosyexport.engines.kernels.talker.sampler import sample

    weights = pack_talker(contents.reference().talker, contents.cases.peaks.within("talker"))
    decoder = FusedDecoder(contents.specs["talker"], contents.dims.talker, weights, device)
    return Fused({"talker": decoder}, sample)


def _open_vocoder(contents: Contents, device: torch.device, open_engine: OpenEngine) -> Fused:
    from cosyexport.engines.kernels.vocoder.decoder import FusedVocoder

    weights = pack_vocoder(contents.reference().hift.decoder)
    return Fused({"vocoder": FusedVocoder(contents.specs["vocoder"], contents.dims.vocoder, weights, device)})


TALKER_KERNELS = Kernels(
    "talker-fused",
    (*SHARED_SOURCES, "engines/kernels/talker/*.py", "exporters/kernel_weights/talker.py", "exporters/onnx/layers.py"),
    _open_talker,
)
VOCODER_KERNELS = Kernels(
    "vocoder-fused",
    (*SHARED_SOURCES, "engines/kernels/vocoder/*.py", "exporters/*/vocoder.py", "exporters/onnx/layers.py"),
    _open_vocoder,
)
