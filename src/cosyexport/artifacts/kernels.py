"""The fused kernels of the talker and the vocoder: runners held to the same parity, with engines to fall back on."""

from __future__ import annotations

import hashlib
import importlib.util
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cosyexport.artifacts.assembly import bundle_pipeline
from cosyexport.artifacts.contents import Contents, weights_file
from cosyexport.artifacts.graph import Record, open_graphs, read_record
from cosyexport.artifacts.ladder import Verdicts, own_stream
from cosyexport.engines.backends import Backend
from cosyexport.engines.runner import Runner
from cosyexport.errors import CosyExportError
from cosyexport.exporters.kernel_weights.talker import pack_talker
from cosyexport.exporters.kernel_weights.vocoder import pack_vocoder
from cosyexport.profiles.rungs import FP16_GUARDED
from cosyexport.progress import log, step
from cosyexport.runtime.talker.sampling import Sampler
from cosyexport.validators.checks import Check, Subject
from cosyexport.validators.compare.end_to_end import BLAMED, check_pipeline
from cosyexport.validators.compare.graphs import check_graph, graph_tolerance, graph_trials
from cosyexport.validators.compare.sampler import check_sampler
from cosyexport.validators.reports.report import describe, worst_of

BACKEND = "triton"
WEIGHTS = {"talker": "llm", "vocoder": "hift"}  # of each graph that has such kernels
# The kernels, and what packs their weights.
SOURCES = "engines/kernels/**/*.py", "exporters/kernel_weights/*.py", "exporters/onnx/vocoder.py"
MIN_CAPABILITY = 8, 0


class FusedTalker:
    """Decodes with the fused kernels, and prefills with the engine. They share one fp16 cache."""

    def __init__(self, contents: Contents, prefill: Runner) -> None:
        from cosyexport.engines.kernels.talker.decoder import FusedDecoder
        from cosyexport.engines.kernels.talker.sampler import sample

        self.spec, self.device, self.capturable = prefill.spec, prefill.device, prefill.capturable
        weights = pack_talker(contents.reference().talker, contents.cases.peaks.within("talker"))
        self._prefill, self._decode = prefill, FusedDecoder(self.spec, contents.dims.talker, weights, self.device)
        self.rung = self._decode.rung
        self.sampler: Sampler = sample

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return (self._decode if inputs["embeddings"].shape[1] == 1 else self._prefill)(inputs)


def fused_vocoder(contents: Contents, device: torch.device) -> Runner:
    from cosyexport.engines.kernels.vocoder.decoder import FusedVocoder

    weights = pack_vocoder(contents.reference().hift.decoder)
    return FusedVocoder(contents.specs["vocoder"], contents.dims.vocoder, weights, device)


def fused_name(graph: str) -> str:
    return f"{graph}-fused"


def why_not_fused(contents: Contents, backend: Backend, engine: Record) -> str | None:
    if not backend.runs_on_torch_streams or not engine.passed:
        return "They need a TensorRT engine beside them."
    if contents.specs[engine.graph].rung(engine.rung).dtype != "float16":
        return f"They are fp16, and the {engine.graph} is {engine.rung}."
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. Install the extra `fused`."
    if backend.device.type == "cuda" and torch.cuda.get_device_capability(backend.device) < MIN_CAPABILITY:
        return "They need an Ampere GPU or a later one."
    return None


def _why_no_weights(contents: Contents, graph: str) -> str | None:
    """A pulled bundle fetches them now. It may be read-only or offline, and runs all the same."""
    try:
        contents.bundle.fetch([weights_file(WEIGHTS[graph])])
    except CosyExportError as error:
        log.warning("The %s runs on its engine: the fused kernels need the weights. %s", graph, error)
        return "They need the weights, which were not pulled."
    return None


def check_fused(contents: Contents, backend: Backend, graph: str, verdicts: Verdicts) -> list[Check]:
    """For the report: the kernels' checks, or why the engine runs in their place."""
    records = verdicts.records
    a_failure = None if all(record.passed for record in records.values()) else "A graph failed."
    reason = why_not_fused(contents, backend, records[graph]) or a_failure or _why_no_weights(contents, graph)
    if not reason:
        verdict = _judge(contents, backend, records, graph)
        if verdict.passed:
            return verdict.checks
        reason = f"The engine runs: {verdict.stepped_down[0]}."
    return [Subject(fused_name(graph), BACKEND, "-").not_run("all", reason)]


def fused_passes(contents: Contents, backend: Backend, records: Mapping[str, Record], graph: str, judge: bool) -> bool:
    """Kernels with no verdict for this machine get one now, if `judge` allows: that opens every engine."""
    if why_not_fused(contents, backend, records[graph]):
        return False
    found, wanted = read_record(contents, _verdict_file(backend, graph)), _unjudged(contents, backend, records[graph])
    if found and replace(found, passed=None, checks=[], stepped_down=[]) == wanted:
        return bool(found.passed) and not _why_no_weights(contents, graph)
    if not judge:
        log.warning("The %s runs on its engine until `cosyexport verify` has checked its fused kernels here.", graph)
        return False
    return not _why_no_weights(contents, graph) and bool(_judge(contents, backend, records, graph).passed)


def _verdict_file(backend: Backend, graph: str) -> str:
    return f"engines/{backend.key}/{fused_name(graph)}.json"


def _judge(contents: Contents, backend: Backend, records: Mapping[str, Record], graph: str) -> Record:
    """`passed` is true, or None where the engine must run instead: that is slower, but no failure of the bundle."""
    wanted = _unjudged(contents, backend, records[graph])
    subject = Subject(wanted.graph, BACKEND, wanted.rung)
    try:
        with step(f"Verifying the {graph}'s fused kernels on {backend.device_name}"), own_stream(backend.device):
            runners = open_graphs(contents, backend, {name: records[name] for name in contents.specs})
            checks = (_check_talker if graph == "talker" else _check_vocoder)(contents, runners, subject)
    except CosyExportError:
        raise  # a fault of the machine, the bundle or an engine says nothing of the kernels
    except Exception as error:  # Triton's compiler has no one error class, and needs a C compiler
        checks = [subject.failed("compile", f"{type(error).__name__}: {error}"[:500])]
    record = replace(wanted, passed=True, checks=checks)
    if any(check.status != "pass" for check in checks):
        reason = f"the fused kernels failed ({describe(worst_of(checks))})"
        log.warning("The %s runs on its engine: %s.", graph, reason)
        record = replace(wanted, stepped_down=[reason])
    if contents.bundle.writable:
        contents.bundle.write_json(_verdict_file(backend, graph), record.to_json())
    else:
        log.warning("A read-only bundle cannot keep this verdict. Run `cosyexport verify` on a copy, and use that.")
    return record


def _unjudged(contents: Contents, backend: Backend, engine: Record) -> Record:
    """The verdict holds for these weights, this engine, this Triton and this source of the kernels."""
    import triton

    weights = contents.bundle.sha256(weights_file(WEIGHTS[engine.graph]))
    digest = hashlib.sha256(f"{weights} {engine.plan_sha256}".encode())
    for source in sorted(file for pattern in SOURCES for file in Path(__file__).parents[1].glob(pattern)):
        digest.update(source.read_bytes())
    place = backend.device_name, f"{backend.library}, Triton {triton.__version__}"
    record = Record(fused_name(engine.graph), FP16_GUARDED.name, *place, digest.hexdigest(), engine.profile_sha256)
    return replace(record, cases_sha256=engine.cases_sha256)


def _check_talker(contents: Contents, runners: dict[str, Runner], subject: Subject) -> list[Check]:
    runners["talker"] = talker = FusedTalker(contents, runners["talker"])
    cases, dims = contents.cases, contents.dims
    trials = graph_trials(talker, cases, dims, partial(contents.embeddings, talker.device), every_shape=True)
    decoding = (trial for trial in trials if trial.sizes["new"] == 1)
    checks = check_graph(talker, subject, decoding, graph_tolerance(talker, cases, tf32=False))
    checks.append(check_sampler(talker.sampler, subject, cases, dims.talker, talker.device))
    with closing(bundle_pipeline(contents, runners, sampler=talker.sampler)) as engine:
        return checks + check_pipeline(engine, runners, cases, BACKEND, tf32=False, outputs=["logits"]).checks


def _check_vocoder(contents: Contents, runners: dict[str, Runner], subject: Subject) -> list[Check]:
    runners["vocoder"] = vocoder = fused_vocoder(contents, runners["vocoder"].device)
    cases, outputs = contents.cases, [output for output, graph in BLAMED.items() if graph == "vocoder"]
    trials = graph_trials(vocoder, cases, contents.dims, partial(contents.embeddings, vocoder.device), every_shape=True)
    checks = check_graph(vocoder, subject, trials, graph_tolerance(vocoder, cases, tf32=False))
    with closing(bundle_pipeline(contents, runners)) as engine:
        return checks + check_pipeline(engine, runners, cases, BACKEND, tf32=False, outputs=outputs).checks
