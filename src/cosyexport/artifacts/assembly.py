"""Put runners together into the runtime's engine."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.registry import REGISTRY
from cosyexport.engines.pytorch import TorchRunner
from cosyexport.engines.runner import Runner
from cosyexport.models.reference import Reference
from cosyexport.profiles.spec import GraphSpec
from cosyexport.runtime.pipeline import Pipeline
from cosyexport.runtime.talker.model import Embeddings, TalkerModel
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.runtime.talker.sampling import Sampler, sample


def reference_pipeline(reference: Reference, specs: Mapping[str, GraphSpec], batch_invariant: bool = False) -> Pipeline:
    """The runtime on plain PyTorch."""
    runners = {
        name: TorchRunner(spec, partial(REGISTRY[name].reference, reference), reference.device)
        for name, spec in specs.items()
        if not REGISTRY[name].reads_own_cache
    }
    tables = reference.talker.text_embedding.weight.cpu(), reference.talker.speech_embedding.weight
    talker = TalkerModel(reference.dims.talker, runners["talker"], Embeddings(*tables, reference.device))
    return Pipeline(reference.dims, runners, talker, batch_invariant)


def bundle_pipeline(
    contents: Contents,
    runners: Mapping[str, Runner],
    batch_invariant: bool = False,
    remote: RemoteTalker | None = None,
    sampler: Sampler = sample,
    rows_are_alike: bool = True,
    cache_gb: float | None = None,
) -> Pipeline:
    if remote is not None:
        return Pipeline(contents.dims, runners, remote, batch_invariant, cache_gb)
    embeddings = contents.embeddings(runners["talker"].device)
    talker = TalkerModel(contents.dims.talker, runners["talker"], embeddings, sampler, rows_are_alike=rows_are_alike)
    return Pipeline(contents.dims, runners, talker, batch_invariant, cache_gb)
