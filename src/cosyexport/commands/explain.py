"""What a failure sounds like, and for `verify --explain` why each graph failed or left a faster rung."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np

from cosyexport.artifacts.assembly import bundle_pipeline
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.graph import Record, Slot, ladder_of, open_graphs
from cosyexport.artifacts.ladder import own_stream
from cosyexport.engines.backends import Backend
from cosyexport.engines.runner import EngineError, Runner
from cosyexport.files import disk_errors, without_paths
from cosyexport.profiles.rungs import FP16, Rung
from cosyexport.profiles.spec import GraphSpec
from cosyexport.progress import step
from cosyexport.validators.compare.end_to_end import check_pipeline
from cosyexport.validators.compare.graphs import graph_tolerance, graph_trials
from cosyexport.validators.diagnose.divergence import Finding, expose_blocks, first_fault, locate
from cosyexport.validators.reports.report import Explanation, Report

NO_BLOCKS = "This graph has no blocks to compare: the fault lies among its few layers."
NO_FAILING_CALL = "No single call fails now. Either its errors add up over the pipeline's steps, or the fault is rare."
NOT_A_GRAPH = "Only the runtime's graphs are compared block by block, and this is not one of them."


def audio_despite_failure(contents: Contents, backend: Backend, records: Mapping[str, Record]) -> np.ndarray | None:
    """The first scene, from graphs that ran and failed: the pipeline's own check is skipped for those."""
    graphs = [records[name] for name in contents.specs]
    if all(record.passed for record in graphs) or not all(c.tolerance for record in graphs for c in record.checks):
        return None
    contents.reload()
    with suppress(EngineError), own_stream(backend.device):
        runners = open_graphs(contents, backend, {record.graph: record for record in graphs})
        with closing(bundle_pipeline(contents, runners)) as engine:
            tf32 = backend.rounds_to_tf32
            return check_pipeline(engine, runners, contents.cases, backend.name, tf32, ["spectrum"]).audio
    return None


def explain_report(contents: Contents, backends: Sequence[Backend], report: Report) -> list[Explanation]:
    names = list(contents.specs) if "runtime" in contents.options.parts else []
    explanations = [found for name in names for found in _never_tried(contents, contents.specs[name])]
    for slot in (Slot(contents, backend, name) for backend in backends for name in names):
        if record := slot.recorded():
            explanations += [_explain(slot, record, rung) for rung in _failed_rungs(slot.spec, record)]
    others = {(c.graph, c.backend, c.precision): None for c in report.failures if c.graph not in names and c.tolerance}
    return explanations + [Explanation(*subject, NOT_A_GRAPH) for subject in others]


def _never_tried(contents: Contents, spec: GraphSpec) -> Iterator[Explanation]:
    """The rung that the measured activations ruled out. Peaks are kept in the order in which the layers ran."""
    if contents.options.precision == FP16.name and ladder_of(contents, spec)[0] != spec.ladder[0]:
        kinds = ("in", "out") if spec.fused_attention else ("in", "out", "scores")
        peaks = contents.cases.peaks.within(spec.network).values
        place = next(name for name, peak in peaks.items() if peak > FP16.safe_peak and name.rpartition(":")[2] in kinds)
        words = (
            f"Not tried: the reference reaches {peaks[place]:.3g} at {place}, and fp16 is safe to {FP16.safe_peak:.0f}."
        )
        block = next((block for block in spec.blocks if place.startswith(f"{block}.")), None)
        yield Explanation(spec.name, "any back end", spec.ladder[0].name, words, block)


def _failed_rungs(spec: GraphSpec, record: Record) -> list[Rung]:
    names = {why.partition(" ")[0] for why in record.stepped_down} | ({record.rung} if not record.passed else set())
    return [rung for rung in spec.ladder if rung.name in names]


def _explain(slot: Slot, record: Record, rung: Rung) -> Explanation:
    subject = slot.spec.name, slot.backend.name, rung.name
    if not slot.contents.graph_files(slot.spec, rung):
        return Explanation(*subject, "The bundle no longer holds this form of the graph.")
    try:
        with (
            step(f"Explaining the {slot.spec.name} graph in {rung.name} with {slot.backend}"),
            tempfile.TemporaryDirectory(prefix="cosyexport-") as folder,
            disk_errors(Path(folder)),
            own_stream(slot.backend.device),
        ):
            return Explanation(*subject, *_find(slot, record, rung, Path(folder)))
    except EngineError as error:
        return Explanation(*subject, f"Its blocks could not be compared. {without_paths(str(error))}")


def _find(slot: Slot, record: Record, rung: Rung, folder: Path) -> Finding:
    contents, backend, spec = slot.contents, slot.backend, slot.spec
    if not spec.blocks:
        return NO_BLOCKS, None, {}
    graph, has_plan = contents.graph(spec, rung), rung.name == record.rung and record.plan is not None
    runner = slot.open(record) if has_plan else _open(backend, rung, graph, folder / "plain.plan", spec)
    embeddings, limit = (
        partial(contents.embeddings, backend.device),
        graph_tolerance(runner, contents.cases, backend.rounds_to_tf32),
    )
    fault = first_fault(
        runner, graph_trials(runner, contents.cases, contents.dims, embeddings, backend.varies_by_shape), limit
    )
    del runner
    if fault is None:
        return NO_FAILING_CALL, None, {}
    exposed = partial(_open, backend, rung, expose_blocks(graph, spec, folder), folder / "exposed.plan")
    words, block, errors = locate(spec, fault, limit, contents.reference(), exposed)
    return f"Case: {fault.trial.name}, {fault.output.name}. {words}", block, errors


def _open(backend: Backend, rung: Rung, graph: Path, plan: Path, spec: GraphSpec) -> Runner:
    return backend.open(spec, rung, backend.build(spec, graph, plan))
