"""One of the runtime's graphs on one back end. It steps down its ladder until a rung passes."""

from __future__ import annotations

import shutil
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from cosyexport.artifacts.contents import EMBEDDINGS, Contents, cases_file, graph_file, weights_file
from cosyexport.artifacts.registry import REGISTRY, export_graph, graph_trials
from cosyexport.artifacts.settle import OnBackend, Unavailable
from cosyexport.artifacts.verdict import Candidate, Fingerprint, Verdict
from cosyexport.engines.backend import CPU, PLAIN, Backend, BackendRunner, RunOptions
from cosyexport.engines.runner import Runner, own_stream
from cosyexport.errors import CosyExportError
from cosyexport.exporters.onnx.write import has_same_nodes
from cosyexport.jobs import Job
from cosyexport.profiles.rungs import Rung
from cosyexport.profiles.spec import GraphSpec
from cosyexport.progress import log, step
from cosyexport.validators.cases.trials import Trial
from cosyexport.validators.checks import Outcome, Tolerance
from cosyexport.validators.compare.graphs import check_graph, graph_tolerance
from cosyexport.validators.compare.reference_error import ReferenceErrors
from cosyexport.validators.diagnose.faults import find_fault, on_equal_inputs, shrink
from cosyexport.validators.diagnose.polygraphy_case import why_not_saved, write_case

FAILURES = "reports/failures"


def export_rung(contents: Contents, name: str, rung: Rung, earlier: Path | None = None) -> None:
    spec = contents.specs[name]
    if not contents.graph_files(spec, rung):
        with step(f"Exporting the {name} graph in {rung.name}"), contents.bundle.adding() as scratch:
            path = scratch / graph_file(spec, rung)
            export_graph(contents.reference(), spec, rung, contents.cases.peaks, path, earlier)


def graph_exports(contents: Contents) -> dict[str, Job]:
    jobs = {}
    for name, spec in contents.specs.items():
        if not contents.graph_files(spec, first := contents.ladder(spec)[0]):
            gigabytes = spec.memory.gigabytes(contents.gigabytes(spec.weights))
            earlier = contents.earlier.get(name)
            export = partial(export_rung, contents, name, first, earlier.graph if earlier else None)
            jobs[name] = Job(f"The export of the {name} graph", export, gigabytes)
    return jobs


class Engine(OnBackend):
    """An ONNX file as a back end builds and opens it. A subclass says where the file is, and how it is checked."""

    def __init__(self, contents: Contents, backend: Backend, spec: GraphSpec) -> None:
        super().__init__(contents, backend, spec.name)
        self.spec = spec
        self.gigabytes = spec.memory.gigabytes(self.weights_gb(), backend.device == CPU, compiling=backend.specializes)
        self._stem = f"engines/{backend.key}/{spec.name}"
        self._replaced = contents.earlier.get(spec.name)  # a job's own copy of `contents` has only what is on disk

    def weights_gb(self) -> float:
        return self.contents.gigabytes(self.spec.weights)

    @abstractmethod
    def files(self, rung: Rung) -> list[str]:
        """The ONNX file in the bundle, then those that it refers to; none if the rung has not been exported."""

    @abstractmethod
    def cases_sha256(self, candidate: Candidate) -> str: ...

    @abstractmethod
    def ladder(self) -> list[Rung]: ...

    def recorded(self) -> Verdict | None:
        verdict = super().recorded()
        if verdict is None or verdict.rung not in [rung.name for rung in self.spec.ladder]:
            return None
        here = self.name, self.backend.device_name, self.backend.library
        return verdict if (verdict.graph, verdict.device, verdict.library) == here else None

    def fingerprint(self, candidate: Candidate) -> Fingerprint:
        plan = self.plan_file(candidate)
        return Fingerprint(
            device=self.backend.device_name,
            library=self.backend.library,
            graph_sha256=self.contents.digest(self.files(self.spec.rung(candidate.rung))),
            profile_sha256=self.spec.profile_hash,
            plan=plan and Path(plan).name,
            plan_sha256=plan and self.contents.bundle.sha256(plan),
            cases_sha256=self.cases_sha256(candidate),
        )

    def plan_file(self, candidate: Candidate) -> str | None:
        plan = f"{self._stem}.{candidate.rung}.plan"
        return plan if self.contents.bundle.has(plan) else None

    def candidates(self, failed: Verdict | None) -> list[Candidate]:
        """It starts where it passed last time. Generic kernels need no build, so they come before the next rung."""
        kernels = (False, True) if self.spec.specialized and self.backend.specializes else (False,)
        every = [Candidate(rung=rung.name, generic_kernels=generic) for rung in self.ladder() for generic in kernels]
        earlier = failed or self.recorded()
        if earlier is None:
            return every
        form = Candidate(rung=earlier.rung, generic_kernels=earlier.generic_kernels)
        if form not in every:
            return [] if failed else every
        below = every[every.index(form) + 1 :]
        if failed:
            below = [other for other in below if not failed.edited and (failed.plan or other.rung != failed.rung)]
            return [replace(other, stepped_down=failed.reasons_to_leave()) for other in below]
        if earlier.edited or self._has_changed_since(earlier):
            return [replace(form, edited=True, stepped_down=earlier.stepped_down)]
        has_failed = earlier.checks and not earlier.passed
        return every if has_failed else [replace(form, stepped_down=earlier.stepped_down), *below]

    def _has_changed_since(self, earlier: Verdict) -> bool:
        files = self.files(self.spec.rung(earlier.rung))
        return bool(files) and self.contents.digest(files) != earlier.graph_sha256

    def build(self, candidate: Candidate) -> None:
        bundle = self.contents.bundle
        earlier = self.recorded()
        if earlier and earlier.rung == candidate.rung and self._plan_is_current(earlier):
            return
        timing_cache = f"{self._stem}.timing"
        own = {file for file in bundle.listed("engines") if file.startswith(f"{self._stem}.")}
        # First, so that an old plan can never be taken for this candidate's.
        if outdated := own - {self.verdict_file, timing_cache, self._kernels_file(candidate)}:
            bundle.remove(outdated)
        with self.onnx_to_build(self.spec.rung(candidate.rung)) as graph, bundle.adding() as scratch:
            plan = scratch / f"{self._stem}.{candidate.rung}.plan"
            plan.parent.mkdir(parents=True)
            if bundle.is_intact(timing_cache):
                shutil.copyfile(bundle.path(timing_cache), scratch / timing_cache)
            if self._refit(graph, plan) or self.backend.build(self.spec, graph, plan, scratch / timing_cache) == plan:
                self.write_as_built(candidate, plan)

    def _refit(self, graph: Path, plan: Path) -> bool:
        old = self._replaced
        if old is None or self.backend.key not in old.plans or not has_same_nodes(old.graph, graph):
            return False
        return self.backend.refit(self.spec, old.plans[self.backend.key], graph, plan)

    def _plan_is_current(self, earlier: Verdict) -> bool:
        bundle = self.contents.bundle
        plan = self.plan_file(earlier)
        if plan is None or not earlier.is_of(replace(self.fingerprint(earlier), cases_sha256=earlier.cases_sha256)):
            return False
        return bundle.is_deferred(plan) or bundle.is_intact(plan)

    def onnx_path(self, rung: Rung) -> Path:
        return self.contents.bundle.path(self.files(rung)[0])

    def onnx_to_build(self, rung: Rung) -> AbstractContextManager[Path]:
        return nullcontext(self.onnx_path(rung))

    def open(self, verdict: Verdict, options: RunOptions = PLAIN) -> BackendRunner:
        bundle = self.contents.bundle
        rung = self.spec.rung(verdict.rung)
        if verdict.plan is None:
            return self.backend.open(self.spec, rung, self.onnx_path(rung), options)
        plan = self.plan_file(verdict)
        if plan is None or bundle.sha256(plan) != verdict.plan_sha256:
            raise Unavailable(f"The {self.name} engine was built anew by another process meanwhile. Try again.")
        if bundle.has(kernels := self._kernels_file(verdict)):
            options = replace(options, kernel_cache=bundle.path(kernels))
        spec = replace(self.spec, specialized=self.spec.specialized and not verdict.generic_kernels)
        return self.backend.open(spec, rung, bundle.path(plan), options)

    def keep_compiled_kernels(self, candidate: Candidate, runner: BackendRunner) -> None:
        if kernels := runner.compiled_kernels():
            with self.contents.bundle.adding() as scratch:
                (scratch / self._stem).parent.mkdir(parents=True)
                (scratch / self._kernels_file(candidate)).write_bytes(kernels)

    def _kernels_file(self, candidate: Candidate) -> str:
        return f"{self._stem}.{candidate.rung}.kernels"


class Graph(Engine):
    def __init__(self, contents: Contents, backend: Backend, name: str) -> None:
        super().__init__(contents, backend, contents.specs[name])

    def files(self, rung: Rung) -> list[str]:
        return self.contents.graph_files(self.spec, rung)

    def onnx_path(self, rung: Rung) -> Path:
        return self.contents.graph(self.spec, rung)

    def cases_sha256(self, candidate: Candidate) -> str:
        cases = cases_file(self.name)
        with_embeddings = self.contents.digest([cases, EMBEDDINGS])
        # The first release counted the talker's embeddings among every graph's cases.
        if self.spec.stage == "talker" or getattr(candidate, "cases_sha256", None) == with_embeddings:
            return with_embeddings
        return self.contents.digest([cases])

    def ladder(self) -> list[Rung]:
        usable = self.contents.ladder(self.spec)
        return [rung for rung in usable if self.backend.offers(rung)] or [usable[0]]

    def build(self, candidate: Candidate) -> None:
        export_rung(self.contents, self.name, self.spec.rung(candidate.rung))
        super().build(candidate)

    def trials(self, runner: Runner) -> Iterator[Trial]:
        embeddings = partial(self.contents.embeddings, self.backend.device)
        return graph_trials(runner, self.contents.cases, self.contents.dims, embeddings, self.backend.varies_by_shape)

    def tolerance(self, runner: Runner) -> Tolerance:
        return graph_tolerance(runner, self.contents.cases, self.backend.rounds_to_tf32)

    def reference_errors(self, rung: Rung) -> ReferenceErrors | None:
        """They count only on the ladder's last rung."""
        if rung != self.ladder()[-1]:
            return None
        return ReferenceErrors(partial(self.contents.reference, self.backend.device), rung, self.backend.rounds_to_tf32)

    def check(self, candidate: Candidate, is_last: bool) -> Outcome:
        if not self.contents.bundle.writable:  # the pipeline's check would find no verdict, and would not run
            raise CosyExportError(
                f"{self.contents.bundle.root} is read-only, and its {self.name} graph has to be verified here. "
                "Run `cosyexport verify` on a writable copy, and use that."
            )
        doing = f"Verifying the {self.name} graph in {candidate.rung} with {self.backend}"
        with step(doing), own_stream(self.backend.device):
            runner = self.open(self.unjudged(candidate))
            subject = self.subject(candidate.rung)
            save = partial(self._save_failure, candidate, runner) if is_last else None
            errors = self.reference_errors(runner.rung)
            own_error = partial(errors.of_trial, REGISTRY[self.name].reference) if errors else None
            checks = check_graph(runner, subject, self.trials(runner), self.tolerance(runner), save, own_error)
        if all(check.status == "pass" for check in checks):
            self.keep_compiled_kernels(candidate, runner)
        return Outcome(checks)

    def _save_failure(self, candidate: Candidate, runner: Runner, trial: Trial, outputs: dict[str, Tensor]) -> str:
        """The Polygraphy command that runs the trial again, in the bundle's folder; empty if it cannot be kept."""
        bundle = self.contents.bundle
        limit = self.tolerance(runner)
        found = find_fault(self.spec, trial, outputs, limit)
        assert found is not None
        fault = shrink(runner, found, limit)
        if reason := why_not_saved(runner, fault):
            log.info("The %s graph's failing case (%s) is not saved: %s.", self.name, trial.name, reason)
            return ""
        if self.spec.stage == "talker" and not bundle.is_deferred(weights_file(self.spec.weights)):
            fault = on_equal_inputs(runner, fault, limit, self.contents.reference(), REGISTRY[self.name].reference)
        with bundle.adding() as scratch:
            judging = write_case(scratch, f"{FAILURES}/{self.backend.key}/{self.name}", runner, fault, limit)
        # The very plan that failed, where there is one: another build may choose other kernels.
        file = self.plan_file(candidate) or graph_file(self.spec, runner.rung)
        return f"{self.backend.polygraphy_command(file, self.spec.profile_index(fault.trial.sizes))} {judging}"
