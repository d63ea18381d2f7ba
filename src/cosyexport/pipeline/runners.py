"""Put runners together into the runtime's engine."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from cosyexport.engines.pytorch import TorchRunner
from cosyexport.engines.runner import Runner
from cosyexport.engines.scratch import Scratch
from cosyexport.engines.trt_run import TrtRunner
from cosyexport.models.as_graphs import FUNCTIONS
from cosyexport.models.reference import Reference
from cosyexport.pipeline.contents import Contents
from cosyexport.profiles.spec import GraphSpec
from cosyexport.runtime.engine import Engine
from cosyexport.runtime.lane import Embeddings, TalkerEngine
from cosyexport.runtime.remote import RemoteTalker
from cosyexport.runtime.sampling import Sampler, sample


def reference_engine(reference: Reference, specs: Mapping[str, GraphSpec], batch_invariant: bool = False) -> Engine:
    """The runtime on plain PyTorch."""
    runners = {
        name: TorchRunner(spec, partial(FUNCTIONS[name], reference), reference.device) for name, spec in specs.items()
    }
    tables = reference.talker.text_embedding.weight.cpu(), reference.talker.speech_embedding.weight
    talker = TalkerEngine(reference.dims.talker, runners["talker"], Embeddings(*tables, reference.device))
    return Engine(reference.dims, runners, talker, batch_invariant)


def bundle_engine(
    contents: Contents,
    runners: Mapping[str, Runner],
    batch_invariant: bool = False,
    remote: RemoteTalker | None = None,
    sampler: Sampler = sample,
    rows_are_alike: bool = True,
) -> Engine:
    shared = Scratch()  # all but the talker take turns on one stream
    for name, runner in runners.items():
        if isinstance(runner, TrtRunner):
            runner.replayed, runner.scratch = True, runner.scratch if name == "talker" else shared
    if remote is not None:
        return Engine(contents.dims, runners, remote, batch_invariant)
    embeddings = contents.embeddings(runners["talker"].device)
    talker = TalkerEngine(contents.dims.talker, runners["talker"], embeddings, sampler, rows_are_alike=rows_are_alike)
    return Engine(contents.dims, runners, talker, batch_invariant)
