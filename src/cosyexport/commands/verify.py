"""`build`, `verify` and `all`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from cosyexport.artifacts import kernels as fused
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.estimator import estimator_notes
from cosyexport.artifacts.graph import Record, ladder_of
from cosyexport.artifacts.ladder import Verdicts, graph_jobs, settle_pipeline, weights_gigabytes
from cosyexport.artifacts.talker_folders import TALKER_POSITIONS, consumer_parts
from cosyexport.artifacts.trtllm import build_trtllm, verify_trtllm
from cosyexport.bundle.manifest import MANIFEST
from cosyexport.bundle.staging import stage_bundle
from cosyexport.commands.explain import audio_despite_failure, explain_report
from cosyexport.commands.export import Export, exporting
from cosyexport.commands.reports import write_reports
from cosyexport.engines.backends import CPU, Backend, available_backends, check_machine, why_no_tensorrt
from cosyexport.errors import CosyExportError
from cosyexport.files import real_folder
from cosyexport.jobs import Job, run_jobs
from cosyexport.progress import log
from cosyexport.validators.checks import Check, Subject
from cosyexport.validators.reports.report import Report

CPU_CAVEAT = (
    "Nothing ran on a GPU. ONNX Runtime computes most fp16 operators in float32 on the CPU, "
    "so this pass says nothing of fp16 overflow in an engine: engines are verified on their GPU before they first run."
)


@dataclass(frozen=True)
class Target:
    """Where to build and verify."""

    backend: str = "auto"
    device: str | None = None
    trtllm_build: str | None = None
    require: tuple[str, ...] = ()  # back ends whose "not run" is a failure
    explain: bool = False  # find the first block that diverges

    def backends(self) -> list[Backend]:
        check_machine(self.backend, self.device)
        return available_backends(self.backend, self.device)


def build_bundle(contents: Contents, target: Target) -> None:
    """Build the plans that are missing or stale."""
    backend = target.backends()[0]
    if "runtime" in contents.options.parts:
        with contents.settling():
            run_jobs(graph_jobs(contents, backend, list(contents.specs), verify=False))
        contents.reload()
        log.info("The engines for %s are up to date.", backend)
    _build_trtllm(contents, target)


def _build_trtllm(contents: Contents, target: Target) -> None:
    limits = contents.options.limits
    build_trtllm(
        contents.bundle, program=target.trtllm_build, max_batch=limits.max_batch, max_context=limits.max_context
    )


def verify_bundle(contents: Contents, target: Target) -> Report:
    """Check every artifact on every back end that can run here, and write the reports."""
    with contents.settling():
        return _verify(contents, target)


def _verify(contents: Contents, target: Target) -> Report:
    backends, report = target.backends(), Report()
    contents.bundle.check([name for name in contents.bundle.listed() if not name.startswith("reports/")])
    names = list(contents.specs) if "runtime" in contents.options.parts else []
    graphs = [(backend, graph_jobs(contents, backend, names, verify=True)) for backend in backends if names]
    wholes = [_pipeline_job(contents, *settling) for settling in graphs]
    fusing = _fused_jobs(contents, backends[0], wholes[0]) if names and backends[0].runs_on_torch_streams else []
    parts = _part_jobs(contents, backends, report)
    # Small jobs would otherwise keep a large one waiting for memory.
    largest_first = sorted((job for _, some in graphs for job in some), key=lambda job: -job.gigabytes)
    jobs = [*largest_first, *wholes, *fusing, *parts]
    results = dict(zip(jobs, run_jobs(jobs), strict=True))
    contents.reload()
    for backend, job in zip(backends, wholes, strict=False):
        _add_verdicts(report, contents, backend, results[job])
    report.notes += estimator_notes(contents)
    report.checks += [check for job in fusing for check in results[job]]
    report.checks += _tensorrt_not_run(contents, target, backends, names)
    report.checks += [check for job in parts for check in results[job]] + _check_trtllm(contents, target)
    report.checks = _required(report.checks, target.require)
    report.backends = [{"name": b.name, "library": b.library, "device": b.device_name} for b in backends]
    if all(backend.device == CPU for backend in backends):
        report.notes.append(CPU_CAVEAT)
    if target.explain:
        report.explanations = explain_report(contents, backends, report)
    write_reports(contents, report)
    return report


def _pipeline_job(contents: Contents, backend: Backend, graphs: list[Job]) -> Job:
    check = partial(_check_pipeline, contents, backend)
    return Job(f"The pipeline's check with {backend}", check, weights_gigabytes(contents, "talker"), graphs)


def _check_pipeline(contents: Contents, backend: Backend, *records: Record) -> Verdicts:
    return settle_pipeline(contents, backend, {record.graph: record for record in records})


def _fused_jobs(contents: Contents, backend: Backend, whole: Job) -> list[Job]:
    """They follow the pipeline's check, in which a graph may still step down."""
    check, memory = partial(fused.check_fused, contents, backend), weights_gigabytes(contents, "talker")
    return [Job(f"The check of the fused {name}", partial(check, name), memory, [whole]) for name in fused.WEIGHTS]


def _part_jobs(contents: Contents, backends: list[Backend], report: Report) -> list[Job]:
    jobs = []
    for name, part in consumer_parts(contents).items():
        if any(map(contents.bundle.is_deferred, contents.bundle.listed(name))):
            report.notes.append(f"{name} was not pulled, and so not verified here. `pull --everything` fetches it.")
        else:
            jobs += part.verify_jobs(contents, backends)
    return jobs


def _add_verdicts(report: Report, contents: Contents, backend: Backend, verdicts: Verdicts) -> None:
    for name, record in verdicts.records.items():
        report.checks += record.checks
        if record.stepped_down:
            report.notes.append(
                f"{name} stepped down to {record.rung} with {backend}: {'; '.join(record.stepped_down)}."
            )
    for name, spec in contents.specs.items():
        first = ladder_of(contents, spec)[0]
        if contents.options.precision == "fp16" and first != spec.ladder[0]:
            peak = contents.cases.peaks.within(spec.network).largest("in", "out", "scores")
            note = f"{name} steps down from fp16 to {first.name}: its activations reach {peak:.3g}, too much for fp16."
            report.notes += [note] if note not in report.notes else []
    if verdicts.audio is not None:
        report.audio[backend.name] = verdicts.audio
    elif (audio := audio_despite_failure(contents, backend, verdicts.records)) is not None:
        report.audio[backend.name] = audio


def _tensorrt_not_run(contents: Contents, target: Target, backends: list[Backend], names: list[str]) -> list[Check]:
    if any(backend.name == "tensorrt" for backend in backends):
        return []
    reason = why_no_tensorrt() or f"Left out by {'--device' if target.device == 'cpu' else '--backend'}."
    rungs = {name: ladder_of(contents, contents.specs[name])[0].name for name in names}
    return [Subject(name, "tensorrt", rung).not_run("all", reason) for name, rung in rungs.items()]


def _check_trtllm(contents: Contents, target: Target) -> list[Check]:
    files = contents.bundle.listed("talker-trtllm")
    if not files or any(map(contents.bundle.is_deferred, files)):
        return []
    limits = asdict(contents.options.limits)
    del limits["max_frames"]
    cases = contents.cases.talker_cases(TALKER_POSITIONS)
    return verify_trtllm(contents.bundle, contents.dims, cases, program=target.trtllm_build, **limits)


def _required(checks: list[Check], backends: Sequence[str]) -> list[Check]:
    checks = [
        replace(check, status="fail", reason=f"Required, but not run. {check.reason}")
        if check.status == "not run" and check.backend in backends
        else check
        for check in checks
    ]
    absent = [name for name in backends if all(check.backend != name for check in checks)]
    return checks + [Subject("bundle", name, "-").failed("all", "Required, but nothing ran on it.") for name in absent]


class _KeepPrevious(Exception):
    pass


def export_and_verify(export: Export, target: Target) -> tuple[Report, Path]:
    """The report, and where the bundle is. One that fails never replaces an earlier one: it is put beside it."""
    export = replace(export, device=target.backends()[0].device)
    destination = real_folder(export.destination)
    replaces_one = (destination / MANIFEST).exists()
    try:
        with exporting(export) as contents:
            _build_trtllm(contents, target)
            report = verify_bundle(contents, target)
            if not report.passed and replaces_one:
                aside = _set_aside(contents, destination)
                raise _KeepPrevious
    except _KeepPrevious:
        log.warning("%s is left as it was. The bundle that failed is in %s.", export.destination, aside)
        return report, aside
    return report, export.destination


def _set_aside(contents: Contents, destination: Path) -> Path:
    aside, manifest = destination.with_name(destination.name + ".failed"), contents.bundle.manifest
    try:
        with stage_bundle(aside, manifest.source, manifest.options, manifest.tools) as copy:
            copy.link_from(contents.bundle, [""])
    except CosyExportError as error:
        log.warning("The bundle that failed could not be kept: %s", error)
    return aside
