"""Build and verify the runtime's graphs, stepping each down its ladder until it passes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from cosyexport.artifacts.assembly import bundle_pipeline
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.failures import save_failure
from cosyexport.artifacts.graph import Record, Slot, open_graphs, read_record
from cosyexport.engines.backends import CPU, Backend
from cosyexport.engines.runner import EngineError, memory_errors
from cosyexport.errors import ParityError
from cosyexport.jobs import Job, run_jobs
from cosyexport.profiles.rungs import Rung
from cosyexport.profiles.spec import GraphSpec
from cosyexport.progress import log, step
from cosyexport.validators.cases.store import SCENES
from cosyexport.validators.checks import Check, Subject
from cosyexport.validators.compare.end_to_end import BLAMED, check_pipeline
from cosyexport.validators.compare.graphs import check_graph, graph_tolerance, graph_trials
from cosyexport.validators.reports.report import describe, worst_of

NETWORK_FILES = {"talker": "llm", "flow": "flow"}  # the graphs that take much memory, and their weights
COMPILING_CONVOLUTIONS_GB = 6.0  # what TensorRT-RTX takes for the vocoder's shapes, whatever its size


@dataclass(frozen=True)
class Verdicts:
    """Of every graph and of the whole pipeline, on one back end."""

    records: dict[str, Record]
    audio: np.ndarray | None = None

    def require_pass(self, backend: Backend) -> None:
        for record in self.records.values():
            if not record.passed:
                raise ParityError(
                    f"The {record.graph} failed parity with {backend} ({describe(worst_of(record.checks))}), "
                    "so this bundle does not speak there. Run `cosyexport verify --explain`, or try another back end."
                )


def weights_gigabytes(contents: Contents, graph: str) -> float:
    return 1.5 * contents.gigabytes(NETWORK_FILES[graph]) if graph in NETWORK_FILES else 0.5


def scores_gigabytes(contents: Contents, spec: GraphSpec, backends: Sequence[Backend]) -> float:
    """A CPU holds an estimator's attention scores in float32, before and after the softmax."""
    if spec.network != "flow.estimator" or all(backend.device != CPU for backend in backends):
        return 0.0
    largest = (profile.corners()[-1] for profile in spec.profiles)
    scores = max(spec.inputs[0].sized(sizes)[0] * sizes["frames"] ** 2 for sizes in largest)
    return 2 * 4 * contents.dims.flow.estimator.heads * scores / 1e9


def graph_jobs(contents: Contents, backend: Backend, names: Sequence[str], verify: bool) -> list[Job]:
    def gigabytes(name: str) -> float:
        if name == "vocoder" and backend.specializes:
            return COMPILING_CONVOLUTIONS_GB
        return weights_gigabytes(contents, name) + scores_gigabytes(contents, contents.specs[name], [backend])

    settle = partial(settle_graph, contents, backend, verify=verify)
    return [Job(f"The job for the {name} graph", partial(settle, name), gigabytes(name)) for name in names]


def settle_graph(contents: Contents, backend: Backend, name: str, *, verify: bool = True, blame: str = "") -> Record:
    """Start at the recorded rung, or with `blame`, the reason for leaving it, at the next one."""
    slot = Slot(contents, backend, name)
    rungs, history = _rungs_to_try(slot, blame)
    for rung in rungs:
        try:
            record = slot.build(rung, history)
            if not verify:
                return record
            record = _verify(slot, record, is_last=rung == rungs[-1])
            if not record.passed and slot.spec.specialized and backend.specializes and not record.generic_kernels:
                record = _without_specializing(slot, record, is_last=rung == rungs[-1])
        except EngineError as error:
            if rung == rungs[-1] and not verify:
                raise
            failure = Subject(name, backend.name, rung.name).failed("load", str(error))
            built = slot.built()
            record = slot.judge(built if built and built.rung == rung.name else slot.unbuilt(rung, history), [failure])
        if record.passed or rung == rungs[-1]:
            break
        history = [*history, f"{rung.name} failed ({describe(worst_of(record.checks))})"]
        log.warning("The %s graph steps down with %s: %s.", name, backend, history[-1])
    return record


def _without_specializing(slot: Slot, failed: Record, is_last: bool) -> Record:
    """The same plan on slower kernels. That needs no export and no build, so it is tried before the next rung."""
    reason = f"{failed.rung} failed on kernels compiled for each shape ({describe(worst_of(failed.checks))})"
    log.warning("The %s graph is tried on generic kernels: %s.", failed.graph, reason)
    return _verify(slot, replace(failed, generic_kernels=True, stepped_down=[*failed.stepped_down, reason]), is_last)


def _rungs_to_try(slot: Slot, blame: str) -> tuple[list[Rung], list[str]]:
    ladder, record = slot.ladder(), slot.recorded()
    if record is None or (rung := slot.spec.rung(record.rung)) not in ladder:
        return ladder, []
    files = slot.contents.graph_files(slot.spec, rung)
    if files and slot.contents.digest(files) != record.graph_sha256:
        return [rung], record.stepped_down  # someone has changed the graph: a lower rung would hide that
    if rung != ladder[-1] and any(check.replay for check in record.checks):
        return [rung], record.stepped_down  # that changed graph failed for good, and a second run must say so too
    if blame:
        return ladder[ladder.index(rung) + 1 :], [*record.stepped_down, f"{rung.name} failed ({blame})"]
    return (ladder[ladder.index(rung) :], record.stepped_down) if record.passed is not False else (ladder, [])


def _verify(slot: Slot, record: Record, is_last: bool) -> Record:
    contents, backend = slot.contents, slot.backend
    with step(f"Verifying the {record.graph} graph in {record.rung} with {backend}"), own_stream(backend.device):
        runner = slot.open(record)
        embeddings = partial(contents.embeddings, backend.device)
        trials = graph_trials(runner, contents.cases, contents.dims, embeddings, backend.varies_by_shape)
        limit = graph_tolerance(runner, contents.cases, backend.rounds_to_tf32)
        save = partial(save_failure, slot, record, runner, limit) if is_last else None
        checks = check_graph(runner, Subject(record.graph, backend.name, record.rung), trials, limit, save)
    return slot.judge(record, checks, runner.compiled_kernels())


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """TensorRT synchronises the whole device when it is given the default stream."""
    with memory_errors():
        if device.type != "cuda":
            yield
            return
        with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream(device)):
            yield
            stream.synchronize()


def settle_pipeline(contents: Contents, backend: Backend, records: Mapping[str, Record]) -> Verdicts:
    """Check the graphs together. Errors that add up over the steps make the graph to blame step down."""
    records = dict(records)
    while all(record.passed for record in records.values()):
        contents.reload()
        with step(f"Verifying the whole pipeline with {backend}"), own_stream(backend.device):
            runners = open_graphs(contents, backend, records)
            with closing(bundle_pipeline(contents, runners)) as engine:
                outcome = check_pipeline(engine, runners, contents.cases, backend.name, backend.rounds_to_tf32)
        del engine, runners
        failures = [check for check in outcome.checks if check.status == "fail"]
        if not failures or not _step_down(contents, backend, records, failures[0]):
            whole = replace(_whole_record(contents, backend, records), passed=not failures, checks=outcome.checks)
            contents.bundle.write_json(_whole_file(backend), whole.to_json())
            return Verdicts(records | {SCENES: whole}, outcome.audio)
    skipped = Subject(SCENES, backend.name, "-").not_run("whole", "A graph failed.")
    return Verdicts(records | {SCENES: replace(_whole_record(contents, backend, records), checks=[skipped])})


def _step_down(contents: Contents, backend: Backend, records: dict[str, Record], failure: Check) -> bool:
    name, blame = BLAMED[failure.output], f"whole pipeline, {describe(failure)}"
    if records[name].rung == Slot(contents, backend, name).ladder()[-1].name:
        return False
    log.warning("The %s graph steps down with %s: %s failed (%s).", name, backend, records[name].rung, blame)
    records[name] = settle_graph(contents, backend, name, blame=blame)
    return True


def _whole_file(backend: Backend) -> str:
    return f"engines/{backend.key}/{SCENES}.json"


def _whole_record(contents: Contents, backend: Backend, records: Mapping[str, Record]) -> Record:
    parts = json.dumps(
        {name: (record.graph_sha256, record.plan_sha256) for name, record in records.items()}, sort_keys=True
    )
    record = Record(
        SCENES,
        contents.options.precision,
        backend.device_name,
        backend.library,
        hashlib.sha256(parts.encode()).hexdigest(),
    )
    return replace(record, cases_sha256=contents.bundle.sha256(f"cases/{SCENES}.safetensors"))


def ready_verdicts(contents: Contents, backend: Backend) -> Verdicts:
    """The verdicts for this machine. Whatever has none is built and verified first."""
    with contents.settling():
        return _ready_verdicts(contents, backend)


def _ready_verdicts(contents: Contents, backend: Backend) -> Verdicts:
    found = {name: Slot(contents, backend, name).verdict() for name in contents.specs}
    records = {name: record for name, record in found.items() if record}
    if any(not record.passed for record in records.values()):
        return Verdicts(records)
    if missing := [name for name in found if name not in records]:
        log.warning("%s has not been verified with %s. Doing that now, once.", contents.bundle.root, backend)
        records |= dict(zip(missing, run_jobs(graph_jobs(contents, backend, missing, verify=True)), strict=True))
        contents.reload()
    whole, wanted = read_record(contents, _whole_file(backend)), _whole_record(contents, backend, records)
    if whole and whole.passed is not None and replace(whole, passed=None, checks=[]) == wanted:
        return Verdicts(records | {SCENES: whole})
    return settle_pipeline(contents, backend, records)
