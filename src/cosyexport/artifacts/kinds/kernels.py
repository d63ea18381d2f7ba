"""Fused kernels: one more candidate, faster than their graphs' engines and held to the same parity."""

from __future__ import annotations

import importlib.util
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from cosyexport.artifacts.contents import CONFIG, weights_file
from cosyexport.artifacts.fused import Fused, Kernels
from cosyexport.artifacts.kinds.pipeline import WholePipeline, open_pipeline
from cosyexport.artifacts.registry import REGISTRY
from cosyexport.artifacts.settle import OnBackend, Unavailable
from cosyexport.artifacts.verdict import Candidate, Fingerprint, Verdict, digest, source_digest
from cosyexport.engines.runner import EngineError, memory_errors, own_stream
from cosyexport.errors import CosyExportError, install_advice
from cosyexport.exporters.kernel_weights.packed_file import save_packed
from cosyexport.profiles.rungs import AMPERE, FP16_GUARDED
from cosyexport.progress import log, step
from cosyexport.validators.checks import Check, Outcome, Subject
from cosyexport.validators.compare.end_to_end import check_pipeline
from cosyexport.validators.compare.graphs import check_graph
from cosyexport.validators.compare.tokens import check_sampler

RUNG = FP16_GUARDED
KERNELS = "kernels"  # as `--require` calls them
KERNELS_BACKEND = "triton"  # as reports do
COMPILER_MODULES = "triton.compiler", "triton.runtime.build"


def why_no_kernels(device: torch.device) -> str | None:
    """Say why this machine cannot run fused kernels, whatever the model."""
    if not importlib.util.find_spec("triton"):
        return f"Triton is not installed. {install_advice('fused')}"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < AMPERE:
        return "They need an Ampere GPU or a later one."
    return None


def triton_version() -> str:
    """Triton's version, or "" on a machine without it, which may still carry another's verdicts into a new export."""
    if not importlib.util.find_spec("triton"):
        return ""
    import triton

    return triton.__version__


def _arose_in_compiler(error: Exception) -> bool:
    """Whether Triton's compiler raised the error.

    Only the stack tells: it has no one error class, and also calls a C compiler.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(COMPILER_MODULES):
            return True
    return False


@contextmanager
def _crashes_caught() -> Iterator[None]:
    """Catch any crash of the kernels.

    The engine can run in the kernels' place, so no fault of theirs may end the program.
    """
    try:
        with memory_errors():
            yield
    except CosyExportError:
        raise
    except Exception as error:
        if _arose_in_compiler(error):
            raise Unavailable(f"The engine runs. The kernels do not compile here: {error!r:.500}") from error
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise EngineError(f"The kernels crashed in {place.name}, line {place.lineno}: {error!r:.500}") from error


class FusedKernels(OnBackend):
    """One set of fused kernels. With their packed weights, a server needs neither `weights/` nor `cases/`."""

    fallback = "The engine"

    def __init__(self, kernels: Kernels, pipeline: WholePipeline) -> None:
        super().__init__(pipeline.contents, pipeline.backend, kernels.name)
        self.backend_name = KERNELS_BACKEND
        self.kernels = kernels
        self.gigabytes = pipeline.gigabytes
        self.needs = pipeline.graphs
        self.graphs = [graph for graph in pipeline.graphs if REGISTRY[graph.name].kernels == kernels]
        self.spec = self.graphs[0].spec
        self._pipeline = pipeline
        self._weights = weights_file(self.spec.weights)
        self._packed = f"engines/{self.backend.key}/{self.name}.{RUNG.name}.safetensors"

    def required_by(self, check: Check) -> str | None:
        return KERNELS

    def why_not(self) -> str | None:
        reason = self.kernels.why_not(self.contents.dims) or self._pipeline.why_not()
        if reason:
            return reason
        # An engine's rung does not count: with their float32 sums, kernels may pass where an fp16 engine failed.
        precision = self.contents.options.precision
        if precision != RUNG.limits.label:
            return f"They are {RUNG.limits.label}, and the export is {precision}."
        return why_no_kernels(self.backend.device) or self._why_no_weights()

    def _why_no_weights(self) -> str | None:
        """Fetch the packed weights, or else those to pack, unless the kernels are known to fail."""
        verdict = self.current()
        if verdict and not verdict.passed:
            return None
        needed = self._packed
        if not self._is_packed():
            if not self.contents.bundle.writable:
                return "A read-only bundle cannot keep their weights. Run `cosyexport verify` on a copy, and use that."
            needed = self._weights
        try:
            self.contents.bundle.fetch([needed])
        except CosyExportError as error:  # a pulled bundle may be read-only or offline, and runs all the same
            log.warning("%s is not used, because it needs the weights. %s", self.name, error)
            return "They need the weights, which were not pulled."
        return None

    def _is_packed(self) -> bool:
        """Whether the bundle lists weights that were packed from this export, by this code."""
        earlier = self.recorded()
        if earlier is None or earlier.plan is None:
            return False
        now = self.fingerprint(earlier)
        return (earlier.graph_sha256, earlier.plan_sha256) == (now.graph_sha256, now.plan_sha256)

    def _engine_verdicts(self) -> list[Verdict]:
        recorded = [graph.recorded() for graph in self.graphs]
        return list(filter(None, recorded))

    def fingerprint(self, candidate: Candidate) -> Fingerprint:
        bundle = self.contents.bundle
        engines = self._engine_verdicts()
        packed_from = self.contents.digest([self._weights, CONFIG]), self.contents.options.limits.max_frames
        beside = [(engine.plan_sha256, engine.profile_sha256) for engine in engines]
        pipeline_cases = self._pipeline.fingerprint(candidate).cases_sha256
        plan = plan_sha256 = None
        if bundle.has(self._packed):
            plan, plan_sha256 = Path(self._packed).name, bundle.sha256(self._packed)
        return Fingerprint(
            device=self.backend.device_name,
            library=f"{self.backend.library}, Triton {triton_version()}, PyTorch {torch.__version__}",
            graph_sha256=digest(packed_from, source_digest(self.kernels.packing_files())),
            profile_sha256=digest(source_digest(self.kernels.source_files()), beside),
            plan=plan,
            plan_sha256=plan_sha256,
            cases_sha256=digest(pipeline_cases, *(engine.cases_sha256 for engine in engines)),
        )

    def candidates(self, failed: Verdict | None) -> list[Candidate]:
        return [] if failed else [Candidate(rung=RUNG.name)]

    def build(self, candidate: Candidate) -> None:
        bundle = self.contents.bundle
        if self._is_packed() and (bundle.is_deferred(self._packed) or bundle.is_intact(self._packed)):
            return
        with step(f"Packing the weights of {self.name}"), _crashes_caught(), bundle.adding() as scratch:
            save_packed(self.kernels.pack(self.contents), scratch / self._packed)
            self.write_as_built(candidate, scratch / self._packed)

    def files_to_run(self) -> list[str]:
        return [self._packed]

    def open(self) -> Fused:
        return self.kernels.open(self.contents, self.contents.bundle.path(self._packed), self.backend.device)

    def check(self, candidate: Candidate, is_last: bool) -> Outcome:
        doing = f"Verifying {self.name} on {self.backend.device_name}"
        with _crashes_caught(), step(doing), own_stream(self.backend.device):
            return Outcome(self._checks(self.subject(candidate.rung)))

    def _checks(self, subject: Subject) -> list[Check]:
        cases = self.contents.cases
        gate = self.graphs[0].gate
        fused = self.open()
        checks = []
        for graph in self.graphs:
            runner = fused.runners[graph.name]
            checks += check_graph(runner, subject, graph.trials(runner), gate.tolerances(runner))
        if fused.sampler:
            checks.append(check_sampler(fused.sampler, subject, cases, self.contents.dims.talker, self.backend.device))
        outputs = [output for graph in self.graphs for output in graph.spec.blamed_for]
        with closing(open_pipeline(self._pipeline.graphs, [fused])) as pipeline:
            return checks + check_pipeline(pipeline, cases, self.backend_name, gate, outputs).checks
