"""Make a bundle's parity cases: at the export, for a graph that it lacks, or in place of ones that were withheld."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from cosyexport.artifacts.contents import Contents, cases_file
from cosyexport.artifacts.kinds.talker_folders import TALKER_POSITIONS, talker_parts
from cosyexport.artifacts.registry import REGISTRY, graph_samples
from cosyexport.artifacts.talker_symptoms import find_symptoms
from cosyexport.artifacts.utterances import BUILT_IN, CaseRow, make_utterances, rows_digest
from cosyexport.bundle.locks import state_folder, work_folder
from cosyexport.bundle.manifest import CASES
from cosyexport.bundle.store import SCRATCH_PREFIX
from cosyexport.engines.memory import free_memory
from cosyexport.engines.runner import memory_errors
from cosyexport.files import disk_errors, flush_to_disk
from cosyexport.models.peaks import Peaks
from cosyexport.models.reference import Reference, true_float32
from cosyexport.profiles.estimator import PART as ESTIMATOR
from cosyexport.progress import step
from cosyexport.runtime.voices.frontend import Frontend
from cosyexport.validators.cases import samples
from cosyexport.validators.cases.make import MODULES, Utterance, run_utterances
from cosyexport.validators.cases.store import PIPELINE, Sample, write_added_cases, write_cases
from cosyexport.validators.compare.estimator import estimator_samples


def networks_of_cases(contents: Contents) -> dict[str, str]:
    """The cases that the bundle's parts need beside the pipeline's, each with the network that they are of."""
    parts = contents.options.parts
    wanted = {}
    if "runtime" in parts:
        wanted = {name: spec.weights for name, spec in contents.declared.items()}
    if talker_parts(contents):
        wanted["talker"] = "llm"
    if ESTIMATOR in parts:
        wanted[ESTIMATOR] = "flow"
    return wanted


@memory_errors()
def make_cases(
    contents: Contents,
    rows: Sequence[CaseRow],
    device: torch.device,
    old: Contents | None,
    unchanged: Collection[str],
    is_trained: bool,
) -> list[str]:
    """Give a draft its cases. Returns the `unchanged` networks whose cases and peaks came from the `old` bundle.

    Only a talker that `is_trained` is expected to stop by itself.
    """
    wanted = networks_of_cases(contents)
    networks = _networks(contents)
    kept = []
    if old is not None:
        lacking = {network for name, network in wanted.items() if not old.bundle.is_intact(cases_file(name))}
        kept = [network for network in networks if network in unchanged and network not in lacking]
        if kept == networks and networks_of_cases(old) == wanted:
            contents.bundle.link_from(old.bundle, [CASES])
            return kept
    with step("Making the parity cases"), contents.bundle.adding() as scratch:
        reference = contents.reference(device)
        utterances, made, peaks = _run_reference(contents, reference, rows, kept)
        symptoms = []
        if old is not None and "llm" in kept:
            symptoms = old.cases.talker_symptoms
        elif is_trained and "llm" in networks:
            symptoms = find_symptoms(reference, contents.declared, utterances, made[PIPELINE])
        if old is not None and kept:
            for name, network in wanted.items():
                if network in kept:
                    made[name] = old.cases.samples(name)
            modules = tuple(f"{MODULES[network]}." for network in kept)
            for place, peak in old.cases.peaks.values.items():
                if place.startswith(modules):
                    peaks.values[place] = peak
        write_cases(scratch / CASES, made, peaks, rows_digest(rows), symptoms)
    del reference
    free_memory()
    return kept


@memory_errors()
def make_substitute_cases(contents: Contents, device: torch.device) -> None:
    """Make cases of the built-in speech, once, for a bundle that was published without its own."""
    folder = contents.substitute_cases
    if folder is None or folder.exists():
        return
    with step("Making parity cases in place of the publisher's own"), disk_errors(folder):
        with work_folder(state_folder(contents.bundle.root), SCRATCH_PREFIX) as work:
            _, made, _ = _run_reference(contents, contents.reference(device), BUILT_IN)
            for name, some in made.items():
                write_added_cases(work / cases_file(name), some)
                flush_to_disk(work / cases_file(name))
            with contents.bundle.locked():
                if not folder.exists():
                    (work / CASES).rename(folder)
        free_memory()


@memory_errors()
def add_cases(contents: Contents, graphs: Sequence[str], device: torch.device) -> None:
    """Give a draft the cases of more graphs, from the utterances that it has."""
    make_substitute_cases(contents, device)
    specs = {name: contents.declared[name] for name in graphs}
    with step(f"Making the cases of {', '.join(graphs)}"), contents.bundle.adding() as scratch:
        whole = [Sample(sample.on(device), sample.label) for sample in contents.cases.samples(PIPELINE)]
        for name, made in graph_samples(contents.reference(device), specs, whole).items():
            write_added_cases(scratch / cases_file(name), made)


def _networks(contents: Contents) -> list[str]:
    """The networks that the bundle's cases are of, in the order in which they run."""
    wanted = networks_of_cases(contents).values()
    return [network for network in MODULES if network in wanted]


def _run_reference(
    contents: Contents, reference: Reference, rows: Sequence[CaseRow], kept: Collection[str] = ()
) -> tuple[list[Utterance], dict[str, list[Sample]], Peaks]:
    """Speak the rows. Returns the utterances, and the samples and peaks of all but the `kept` networks."""
    frontend = Frontend(contents.bundle.path("frontend"), contents.dims)
    utterances = make_utterances(rows, reference, contents.declared, frontend)
    talker = contents.declared["talker"]
    whole, peaks = run_utterances(reference, utterances, talker.longest("context"), _networks(contents), measured=kept)
    needed = [name for name, network in networks_of_cases(contents).items() if network not in kept]
    made = {PIPELINE: whole}
    if "runtime" in contents.options.parts:
        specs = {name: spec for name, spec in contents.declared.items() if name in needed}
        made |= graph_samples(reference, specs, whole)
    elif "talker" in needed:  # on a CPU, its whole context takes many times as long
        maker = samples.SampleMaker(reference, talker, REGISTRY["talker"].reference, whole)
        with true_float32():
            made["talker"] = list(samples.talker(maker, TALKER_POSITIONS))
    if ESTIMATOR in needed:
        made[ESTIMATOR] = estimator_samples(reference.flow, whole[0], peaks)
    return utterances, made, peaks
