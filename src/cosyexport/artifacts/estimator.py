"""The `estimator/` part: write the drop-in files, and verify each, stepping it down its ladder until it passes."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.ladder import own_stream, scores_gigabytes
from cosyexport.checkpoint.source import Checkpoint
from cosyexport.engines.backends import Backend, why_no_tensorrt
from cosyexport.engines.runner import EngineError
from cosyexport.exporters.estimator import TooLargeError, first_rung, largest_value, write_estimators
from cosyexport.files import disk_errors, sha256_of
from cosyexport.jobs import Job
from cosyexport.models.peaks import Peaks
from cosyexport.profiles.estimator import EstimatorFile, estimator_files, estimator_spec
from cosyexport.profiles.rungs import Rung
from cosyexport.progress import log, step
from cosyexport.validators.checks import Check, Subject
from cosyexport.validators.compare.estimator import check_estimator, stock_error
from cosyexport.validators.reports.report import describe, worst_of

STOCK_TOLERANCE = 2e-3  # above float32's noise on hot scores, and below what training changes


def _peaks(contents: Contents) -> Peaks:
    return contents.cases.peaks.within("flow.estimator")


def _record_file(file: EstimatorFile) -> str:
    """Holds the file's rung, why each faster one was left, and the hash of the file as it was written."""
    return file.path.removesuffix(".onnx") + ".json"


def _gigabytes(contents: Contents, precision: str) -> float:
    return contents.gigabytes("flow") * (3 if precision == "fp32" else 2)


def export_jobs(contents: Contents) -> list[Job]:
    files, jobs = estimator_files(contents.options.precision), []
    for precision in dict.fromkeys(file.precision for file in files):
        export = partial(_export, contents, [file for file in files if file.precision == precision])
        jobs.append(Job(f"The export of the {precision} estimator", export, _gigabytes(contents, precision)))
    return jobs


def _export(contents: Contents, files: Sequence[EstimatorFile]) -> None:
    rung, peak = first_rung(files[0], contents.dims, _peaks(contents)), largest_value(contents.dims, _peaks(contents))
    left = files[0].ladder[: files[0].ladder.index(rung)]
    if reasons := [f"{faster.name} cannot safely hold activations of {peak:.3g}" for faster in left]:
        log.warning("The %s estimator steps down to %s: %s.", files[0].precision, rung.name, "; ".join(reasons))
    _write(contents, files, rung, reasons)


def _write(contents: Contents, files: Sequence[EstimatorFile], rung: Rung, stepped_down: list[str]) -> None:
    with step(f"Exporting the {files[0].precision} estimator in {rung.name}"), contents.bundle.adding() as scratch:
        paths = {file: scratch / file.path for file in files}
        write_estimators(contents.reference().flow.estimator, contents.dims, rung, _peaks(contents), paths)
        for file, path in paths.items():
            record = {"rung": rung.name, "stepped_down": stepped_down, "sha256": sha256_of(path)}
            (scratch / _record_file(file)).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def verify_jobs(contents: Contents, backends: list[Backend]) -> list[Job]:
    return [
        Job(
            f"The job for {file.label}",
            partial(settle_estimator, contents, file, backends),
            _gigabytes(contents, file.precision)
            + scores_gigabytes(contents, estimator_spec(contents.dims, file), backends),
        )
        for file in estimator_files(contents.options.precision)
    ]


def settle_estimator(contents: Contents, file: EstimatorFile, backends: Sequence[Backend]) -> list[Check]:
    """One file serves every back end, so a failure on any of them replaces it, and all check it again."""
    while True:
        record = contents.bundle.read_json(_record_file(file))
        rung = estimator_spec(contents.dims, file).rung(record["rung"])
        checks = [check for backend in backends for check in _check(contents, file, rung, backend)]
        failures = [check for check in checks if check.status == "fail"]
        # If someone has changed the file, writing it again would hide that.
        untouched = record["sha256"] == contents.bundle.sha256(file.path)
        if not (failures and untouched and _step_down(contents, file, rung, failures, backends)):
            break
    if not any(backend.name == "tensorrt" for backend in backends):
        reason = why_no_tensorrt() or "Left out by --backend or --device."
        checks.append(Subject(file.label, "tensorrt", rung.name).not_run("all", reason))
    return checks


def _step_down(
    contents: Contents, file: EstimatorFile, rung: Rung, failures: list[Check], backends: Sequence[Backend]
) -> bool:
    rounding = {backend.name for backend in backends if backend.rounds_to_tf32}
    split_helps = all(failure.backend in rounding and failure.error is not None for failure in failures)
    safer = [below for below in file.ladder[file.ladder.index(rung) + 1 :] if split_helps or not below.split]
    if not safer:
        return False
    worst = worst_of(failures)
    reason = f"{rung.name} failed with {worst.backend} ({describe(worst)})"
    log.warning("%s steps down: %s.", file.name, reason)
    try:
        _write(contents, [file], safer[0], [*contents.bundle.read_json(_record_file(file))["stepped_down"], reason])
    except TooLargeError as error:
        log.warning("%s", error)
        return False
    return True


def _check(contents: Contents, file: EstimatorFile, rung: Rung, backend: Backend) -> list[Check]:
    """An engine is built only to be checked: each consumer builds its own."""
    spec, subject = estimator_spec(contents.dims, file), Subject(file.label, backend.name, rung.name)
    graph = contents.bundle.path(file.path)
    with step(f"Verifying {file.name} in {rung.name} with {backend}"), own_stream(backend.device):
        try:
            with disk_errors(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="cosyexport-") as folder:
                plan = Path(folder, "estimator.plan")
                runner = backend.open(spec, rung, backend.build(spec, graph, plan))
        except EngineError as error:
            return [subject.failed("load", str(error))]
        tf32 = backend.rounds_to_tf32
        return check_estimator(runner, file, subject, contents.cases, tf32=tf32, over_x=backend.runs_on_torch_streams)


def estimator_notes(contents: Contents) -> list[str]:
    """For the report: why a file is not on its fastest rung."""
    files = [file for file in estimator_files(contents.options.precision) if contents.bundle.has(_record_file(file))]
    records = {file: contents.bundle.read_json(_record_file(file)) for file in files}
    return [
        f"{file.label} stepped down to {record['rung']}: {'; '.join(record['stepped_down'])}."
        for file, record in records.items()
        if record["stepped_down"]
    ]


def warn_of_stock_estimator(checkpoint: Checkpoint, contents: Contents) -> None:
    """Training changes flow.pt and leaves the release's ONNX file beside it as it was."""
    if (stock := checkpoint.stock_estimator) is None:
        return
    remedy = "Replace it with `cosyexport install BUNDLE --into MODEL_DIR`."
    try:
        with step(f"Comparing {stock.name} with the flow's weights"):
            error = stock_error(stock, contents.reference().flow)
    except EngineError as failure:
        log.warning("%s could not be compared with the flow's weights. %s %s", stock, str(failure).strip(), remedy)
        return
    if error > STOCK_TOLERANCE:
        log.warning(
            "%s disagrees with %s (relative error %.2g): runtimes that load it would ignore the fine-tune. %s",
            *(stock, checkpoint.path("flow").name, error, remedy),
        )
