"""`optimize`: search for the fastest flow within a budget, and make an ordinary, verified bundle of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from cosyexport.artifacts.cases import make_substitute_cases
from cosyexport.artifacts.contents import Contents, weights_file
from cosyexport.artifacts.verdict import digest
from cosyexport.bundle.manifest import SourceFile
from cosyexport.bundle.optimized import Optimized
from cosyexport.bundle.staging import check_destination
from cosyexport.commands.derive import Derivation
from cosyexport.commands.export import Export
from cosyexport.commands.previous import previous_source
from cosyexport.commands.verify import Target, export_and_verify
from cosyexport.engines.backend import Backend
from cosyexport.engines.memory import free_memory
from cosyexport.engines.runner import memory_errors
from cosyexport.errors import CosyExportError, MachineError
from cosyexport.files import real_folder, sha256_of, write_atomically
from cosyexport.models.flow import RENAMES
from cosyexport.models.layers import renamed
from cosyexport.models.quantization import round_talker
from cosyexport.optimization.material import Material, make_material
from cosyexport.optimization.rounding import QUANTIZATION, gains_from_rounding, rounding_divergence
from cosyexport.optimization.search import Search
from cosyexport.optimization.speakers import Speaker, read_speakers
from cosyexport.optimization.summary import Summary
from cosyexport.optimization.texts import Texts, choose_texts, read_own_texts
from cosyexport.optimization.trials import Trial
from cosyexport.optimization.workspace import Workspace, open_workspace
from cosyexport.preflight import Setup
from cosyexport.progress import log
from cosyexport.validators.reports.report import Report

PAGE = "optimize.html"
PAGE_IN_BUNDLE = f"reports/{PAGE}"
DISTILLED = "distilled"  # stands for the student in the list of a flow's source files
MORE_MATERIAL = 2  # a run with over this many times the minutes has the talker speak again


class BudgetError(CosyExportError):
    """No faster flow is near enough."""

    exit_status = 1


@dataclass(frozen=True)
class Optimization:
    destination: Path
    voices: Path
    texts: Path | None = None
    budget: float = 0.3
    minutes: float = 10.0
    exact_talker: bool = False
    replace: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.budget < math.inf:
            raise CosyExportError(f"--budget is {self.budget:g}. Give a share of a take above 0, such as 0.3.")
        if not 0 <= self.minutes < math.inf:
            raise CosyExportError(f"--minutes is {self.minutes:g}. Give 0 for no training, or more.")


def optimize(setup: Setup, target: Target, job: Optimization, show: Callable[[str], None]) -> tuple[Report, Path]:
    """Return the new bundle's report and place. `show` is given the table of all that was tried."""
    base = setup.contents
    _check_bundles(base, job)
    backend = target.backends()[0]
    own_texts = read_own_texts(job.texts, setup.frontend.tokenizer) if job.texts else []
    speakers = read_speakers(job.voices, setup.frontend)
    texts = choose_texts(own_texts, [speaker.voice.transcript or "" for speaker in speakers])
    inputs = {
        "bundle": base.bundle.content_digest(),
        "voices": digest([(speaker.sha256, speaker.voice.transcript) for speaker in speakers]),
        "texts": digest(asdict(texts)),
    }
    with open_workspace(real_folder(job.destination), inputs) as workspace:
        material = _material(setup, workspace, speakers, texts, 60 * job.minutes)
        del setup.frontend  # its encoders may be on the GPU
        free_memory()
        make_substitute_cases(base, backend.device)
        summary, student = _search(base, backend, material, workspace, job)
        free_memory()
        show(summary.table())
        write_atomically(workspace.root / PAGE, summary.page())
        if summary.chosen is None:
            raise BudgetError(_why_nothing(summary, workspace))
        derivation = _derivation(base, summary, summary.chosen, student, workspace)
        export = Export(destination=job.destination, options=derivation.options)
        report, place = export_and_verify(export, target, derivation.exporting)
        if not report.passed:
            remedy = " With --exact-talker, the talker stays as it is." if summary.rounds_talker else ""
            log.info("The work is kept in %s, so the next run need not train again.%s", workspace.root, remedy)
        elif any(trial.trained_seconds and trial.passes < summary.chosen.passes for trial in summary.trials):
            log.info("A faster student missed the budget. More --minutes go on with it, from %s.", workspace.root)
        else:
            workspace.delete()
    return report, place


def _check_bundles(base: Contents, job: Optimization) -> None:
    """Refuse before the training what would be refused after it."""
    root = base.bundle.root
    if base.bundle.manifest.source.optimized:
        raise CosyExportError(
            f"{root} is optimised already, and a budget counts from the original. Give the bundle that it came from."
        )
    if base.dims.flow.passes == 1:
        raise CosyExportError(f"The flow of {root} takes one pass, so none is faster. Give a bundle with more steps.")
    destination = real_folder(job.destination)
    if destination.is_relative_to(root) or root.is_relative_to(destination):
        raise CosyExportError(f"{job.destination} would overwrite {root}, or lie inside it. Give -o another folder.")
    check_destination(destination)
    old = previous_source(destination)
    if old is None or job.replace:
        return
    if old.optimized is None or old.optimized.base != base.bundle.content_digest():
        raise CosyExportError(
            f"{job.destination} holds a bundle that was not optimised from {root}. "
            "Give -o another folder, or pass --replace."
        )


def _material(setup: Setup, workspace: Workspace, speakers: list[Speaker], texts: Texts, seconds: float) -> Material:
    kept = workspace.material()
    if kept and seconds <= MORE_MATERIAL * kept.made_for_seconds:
        return kept
    held_out = kept.held_out if kept else None  # the students so far were judged on these
    material = make_material(setup, speakers, texts, seconds, held_out)
    workspace.save_material(material)
    return material


def _search(
    base: Contents, backend: Backend, material: Material, workspace: Workspace, job: Optimization
) -> tuple[Summary, dict[str, Tensor]]:
    """All that was tried, and the chosen estimator's weights if it is a student."""
    device = backend.device
    talker_kl = None
    with _own_memory_errors(device):
        if not job.exact_talker and gains_from_rounding(base, backend):
            talker_kl = rounding_divergence(base, device)
        search = Search(base, device, material, workspace, job.budget)
        search.try_without_training()
        search.distil(60 * job.minutes)
    yardstick = search.judge.take_distance_db, search.judge.utterances
    summary = Summary(search.trials, job.budget, base.dims.flow.passes, *yardstick, talker_kl)
    if summary.chosen and summary.chosen.trained_seconds:
        return summary, search.weights_of(summary.chosen)
    return summary, {}


@contextmanager
def _own_memory_errors(device: torch.device) -> Iterator[None]:
    """The usual remedy, smaller limits at the export, would not help here."""
    try:
        with memory_errors():
            yield
    except MachineError as error:
        raise MachineError(
            f"Memory ran out on {device}; training needs five times the size of the flow's weights. Free some and "
            "run the command again, which resumes. Or pass --minutes 0, to try only what needs no training."
        ) from error


def _why_nothing(summary: Summary, workspace: Workspace) -> str:
    nearest = min(summary.trials, key=lambda trial: trial.worst_share)
    return (
        f"No faster flow is within the budget of {summary.budget:g}, so no bundle was written. The nearest "
        f"({nearest.name}) is {nearest.fault(summary.budget)}, at a share of up to {nearest.worst_share:.3f}. "
        f"Raise --budget or --minutes: the work so far is kept in {workspace.root}, with a plot in {PAGE}."
    )


def _derivation(
    base: Contents, summary: Summary, chosen: Trial, student: Mapping[str, Tensor], workspace: Workspace
) -> Derivation:
    record = Optimized(
        base=base.bundle.content_digest(),
        method=chosen.name,
        is_distilled=bool(student),
        passes=(summary.base_passes, chosen.passes),
        distance_db=chosen.distance_db,
        take_distance_db=summary.take_distance_db,
        loudness_db=chosen.loudness_db or 0.0,
        budget=summary.budget,
        utterances=summary.utterances,
        talker_kl=summary.talker_kl if summary.rounds_talker else None,
    )
    source = replace(base.bundle.manifest.source, optimized=record)
    files = {PAGE_IN_BUNDLE: workspace.root / PAGE}
    if student:  # it counts as a fine-tune, so that `install` hands it on and no export drops it unasked
        file = workspace.save_network("flow", _flow_with(base, student))
        files[weights_file("flow")] = file
        sha256 = sha256_of(file)
        origins = [*source.networks.get("flow", []), SourceFile(DISTILLED, sha256, is_finetune=True)]
        hashes = source.hashes | {"flow.pt": sha256}
        source = replace(source, is_hub_id=False, hashes=hashes, networks=source.networks | {"flow": origins})
    options = replace(base.options, no_guidance=not chosen.settings.guidance)
    if summary.rounds_talker:
        options = replace(options, quantize=QUANTIZATION)
        files[weights_file("llm")] = workspace.save_network("llm", round_talker(base.weights("llm"), QUANTIZATION))
    dims = replace(base.dims, flow=chosen.settings.applied_to(base.dims.flow))
    return Derivation(base, source, options, options.applied_to(dims), files)


def _flow_with(base: Contents, student: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The whole flow under the original's names: the bundle's encoder, and the student as its estimator."""
    weights = base.weights("flow")
    for name in weights:
        module, _, inner = renamed(name, RENAMES).partition(".")
        if module == "estimator":
            weights[name] = student[inner]
    return weights
