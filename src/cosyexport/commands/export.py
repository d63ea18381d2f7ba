"""From a checkpoint to a bundle. It is made beside its destination, and takes that place only when it is whole."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from cosyexport.artifacts.contents import CONFIG, EMBEDDINGS, Contents, Options, weights_file
from cosyexport.artifacts.estimator import warn_of_stock_estimator
from cosyexport.artifacts.graph import export_rung, ladder_of
from cosyexport.artifacts.ladder import NETWORK_FILES
from cosyexport.artifacts.reuse import carry_engines
from cosyexport.artifacts.talker_folders import TALKER_POSITIONS, consumer_parts
from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT, make_scenes, read_rows
from cosyexport.bundle.manifest import Source
from cosyexport.bundle.staging import stage_bundle
from cosyexport.bundle.store import Bundle
from cosyexport.bundle.versions import tool_versions
from cosyexport.checkpoint.config.dims_json import dims_to_json
from cosyexport.checkpoint.families import NETWORKS
from cosyexport.checkpoint.source import DEFAULT_MODEL, DEMO, HUGGING_FACE, Checkpoint, open_checkpoint
from cosyexport.engines.runner import memory_errors
from cosyexport.errors import CosyExportError
from cosyexport.files import real_folder
from cosyexport.jobs import Job, run_jobs
from cosyexport.models.talker import embedding_tables
from cosyexport.progress import step
from cosyexport.runtime.text.lists import Row
from cosyexport.runtime.voices.frontend import VOICES, Frontend, write_frontend
from cosyexport.runtime.voices.named import write_named_voices
from cosyexport.validators.cases.make import make_cases, make_network_cases
from cosyexport.validators.cases.store import SCENES, write_cases
from cosyexport.validators.compare.estimator import estimator_samples


@dataclass(frozen=True)
class Export:
    model: str = DEFAULT_MODEL
    destination: Path = Path("bundle")
    options: Options = field(default_factory=Options)
    revision: str | None = None
    swaps: dict[str, str] = field(default_factory=dict)  # a fine-tuned file for "llm", "flow" or "hift"
    cases: Path | None = None
    device: torch.device = torch.device("cpu")  # where the reference makes the cases  # noqa: RUF009
    source: str = HUGGING_FACE  # where an id is looked up


def export_bundle(export: Export) -> Contents:
    with exporting(export) as contents:
        return contents


@contextmanager
def exporting(export: Export) -> Iterator[Contents]:
    """Yields the exported bundle, which replaces the destination if the block succeeds."""
    rows = read_rows(export.cases)
    checkpoint = open_checkpoint(export.model, revision=export.revision, source=export.source, **export.swaps)
    _check_apart(checkpoint, export.destination)
    # With a swapped network it is no longer the Hub's model.
    source = Source(
        checkpoint.name, checkpoint.is_hub_id and not export.swaps, checkpoint.revision, checkpoint.hashes()
    )
    with stage_bundle(export.destination, source, export.options.to_json(), tool_versions()) as bundle:
        _copy_checkpoint(checkpoint, bundle, "runtime" in export.options.parts)
        contents = Contents(bundle)
        _write_cases(contents, rows, export.device)
        warn_of_stock_estimator(checkpoint, contents)
        run_jobs(_export_jobs(contents))
        contents.reload()
        carry_engines(export.destination, contents)
        yield contents


def _check_apart(checkpoint: Checkpoint, destination: Path) -> None:
    target, folder = real_folder(destination), checkpoint.folder.resolve()
    if target.is_relative_to(folder) or folder.is_relative_to(target):
        raise CosyExportError(
            f"The bundle {destination} and the checkpoint {checkpoint.folder} would lie one inside the other, "
            "and a bundle is never written into a checkpoint. Give -o a folder elsewhere."
        )


def _copy_checkpoint(checkpoint: Checkpoint, bundle: Bundle, with_embeddings: bool) -> None:
    with step("Reading the checkpoint"), bundle.adding() as scratch:
        (scratch / CONFIG).parent.mkdir()
        (scratch / CONFIG).write_text(json.dumps(dims_to_json(checkpoint.dims), indent=1) + "\n", encoding="utf-8")
        for network in NETWORKS:
            save_file(weights := checkpoint.weights(network), scratch / weights_file(network))
            if network == "llm" and with_embeddings:
                (scratch / EMBEDDINGS).parent.mkdir()
                save_file(embedding_tables(weights), scratch / EMBEDDINGS)
        write_frontend(checkpoint, scratch / "frontend")
        if checkpoint.name == DEMO and checkpoint.named_voices is None:
            voice = Frontend(scratch / "frontend", checkpoint.dims).voice(RECORDING, TRANSCRIPT)
            write_named_voices({DEMO: voice}, scratch / "frontend" / VOICES)


@memory_errors()
def _write_cases(contents: Contents, rows: list[Row], device: torch.device) -> None:
    with step("Making the parity cases"), contents.bundle.adding() as scratch:
        reference = contents.reference(device)
        scenes = make_scenes(rows, reference, contents.specs, Frontend(contents.bundle.path("frontend"), contents.dims))
        if "runtime" in contents.options.parts:
            samples, peaks = make_cases(reference, contents.specs, scenes)
        else:
            networks = sorted({part.network for part in consumer_parts(contents).values()})
            samples, peaks = make_network_cases(reference, contents.specs, scenes, networks, TALKER_POSITIONS)
        if "estimator" in contents.options.parts:
            samples["estimator"] = estimator_samples(reference.flow, samples[SCENES][0], peaks)
        write_cases(scratch / "cases", samples, peaks)
    del reference
    torch.cuda.empty_cache()


def _export_jobs(contents: Contents) -> list[Job]:
    jobs = []
    for name, spec in contents.specs.items() if "runtime" in contents.options.parts else ():
        gigabytes = contents.gigabytes(NETWORK_FILES[name]) if name in NETWORK_FILES else 0.1
        jobs.append(
            Job(
                f"The export of the {name} graph",
                partial(export_rung, contents, name, ladder_of(contents, spec)[0]),
                gigabytes,
            )
        )
    return jobs + [job for part in consumer_parts(contents).values() for job in part.export_jobs(contents)]
