"""From a bundle, on disk or on the Hub, to a pipeline that runs only what has passed parity on this machine."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from cosyexport.artifacts.assembly import bundle_pipeline
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.graph import open_graphs
from cosyexport.artifacts.kernels import WEIGHTS, FusedTalker, fused_name, fused_passes, fused_vocoder
from cosyexport.artifacts.ladder import ready_verdicts
from cosyexport.bundle.hub.pull import pull_bundle
from cosyexport.checkpoint.hub.ids import is_hub_id
from cosyexport.engines.backends import available_backends
from cosyexport.engines.runner import memory_errors
from cosyexport.errors import CosyExportError
from cosyexport.progress import log
from cosyexport.runtime.pipeline import Pipeline
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.runtime.talker.sampling import Sampler, sample
from cosyexport.runtime.voices.frontend import Frontend


@dataclass(frozen=True)
class Runtime:
    """What a Synthesizer runs on."""

    pipeline: Pipeline
    frontend: Frontend
    backend: str
    device: str
    precisions: dict[str, str]  # the rung that each graph runs on


@memory_errors()
def load_runtime(
    bundle: str | os.PathLike[str],
    backend: str = "auto",
    device: str | torch.device | None = None,
    *,
    revision: str | None = None,
    batch_invariant: bool = False,
    talker_url: str | None = None,
    talker_model: str | None = None,
    talker_api_key: str | None = None,
    talker_timeout: float = 30.0,
    cache_gb: float | None = None,
) -> Runtime:
    """The arguments are those of `Synthesizer.load`."""
    chosen = available_backends(backend, device)[0]
    contents = find_bundle(bundle, revision, [chosen.key])
    contents.require_runtime()
    contents.bundle.check_sizes()
    contents.bundle.check(["frontend", "graphs", "cases", f"engines/{chosen.key}"])  # the rest when it is read
    verdicts = ready_verdicts(contents, chosen)
    verdicts.require_pass(chosen)
    frontend = Frontend(contents.bundle.path("frontend"), contents.dims, chosen.device.index)
    remote = None
    if talker_url is not None:
        options = {"model": talker_model, "api_key": talker_api_key}
        remote = RemoteTalker(talker_url, contents.dims, frontend.tokenizer, **options, timeout=talker_timeout)
    records = {name: verdicts.records[name] for name in contents.specs if name != "talker" or remote is None}
    offered = [name for name in WEIGHTS if name in records and backend == "auto"]
    # A remote talker's server may hold the memory that the local one would take during a check.
    fused = [name for name in offered if fused_passes(contents, chosen, verdicts.records, name, remote is None)]
    runners = {"vocoder": fused_vocoder(contents, chosen.device)} if "vocoder" in fused else {}
    runners |= open_graphs(contents, chosen, {name: records[name] for name in records if name not in runners})
    sampler: Sampler = sample
    if "talker" in fused:
        runners["talker"] = talker = FusedTalker(contents, runners["talker"])
        sampler = talker.sampler
    precisions = {name: record.rung for name, record in records.items()}
    precisions |= {fused_name(name): runners[name].rung.name for name in fused}
    pipeline = bundle_pipeline(contents, runners, batch_invariant, remote, sampler, chosen.rows_are_alike, cache_gb)
    log.info("Running with %s: %s.", chosen, ", ".join(f"{name} {rung}" for name, rung in precisions.items()))
    return Runtime(pipeline, frontend, chosen.choice, str(chosen.device), precisions)


def find_bundle(name: str | os.PathLike[str], revision: str | None = None, keys: Collection[str] = ()) -> Contents:
    """A folder, or else a Hub id, pulled into the cache with the engines of `keys`."""
    if not isinstance(name, str | os.PathLike):
        raise CosyExportError(f"A bundle is a folder or a Hugging Face id, not {type(name).__name__}.")
    if is_hub_id(name, revision):
        return Contents(pull_bundle(str(name), revision=revision, engine_keys=keys, repair=False))
    return Contents.open(Path(name))
