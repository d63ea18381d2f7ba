"""The one way in which anything is built, checked and recorded."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.verdict import Candidate, Fingerprint, Verdict, read_verdict
from cosyexport.engines.backend import Backend
from cosyexport.engines.runner import EngineError
from cosyexport.errors import CosyExportError, MachineError
from cosyexport.files import sha256_of, write_atomically
from cosyexport.jobs import Job, run_jobs
from cosyexport.progress import log
from cosyexport.validators.checks import Outcome, Subject


class Unavailable(CosyExportError):
    """A candidate cannot be made here. That says nothing of its numbers, so no verdict is recorded."""


class Artifact(Protocol):
    """Something of a bundle that must pass parity before it is used. It must pickle, to be settled in a job."""

    contents: Contents
    name: str
    backend_name: str  # of its rows in a report
    gigabytes: float  # of memory that building and checking it take, roughly
    needs: Sequence[Artifact] = ()  # those that are settled before it
    fallback: str = ""  # what runs in its place if it fails; without one, the bundle fails with it
    remembers_giving_up: bool = False  # whether its fallback is kept after a library gave up, until the next `verify`

    @property
    def verdict_file(self) -> str | None:
        """None for an artifact that is checked anew each time."""
        return None

    def why_not(self) -> str | None:
        """Why it cannot be checked on this machine, or as things stand."""
        return None

    def fingerprint(self, candidate: Candidate) -> Fingerprint:
        """Of the candidate as the bundle holds it now."""

    def candidates(self, failed: Verdict | None) -> Sequence[Candidate]:
        """From fast to safe: those to try at the start, or those that are left after a failure."""

    def build(self, candidate: Candidate) -> None:
        """Make whatever of the candidate is missing or stale."""
        return

    def check(self, candidate: Candidate, is_last: bool) -> Outcome: ...

    def recorded(self) -> Verdict | None:
        """The verdict in the bundle, whether or not it still holds."""
        return read_verdict(self.contents.bundle, self.verdict_file)

    def current(self) -> Verdict | None:
        """The verdict in the bundle, if it is final and of what would run now."""
        verdict = self.recorded()
        if verdict is None or not (verdict.is_final or (self.fallback and verdict.checks)):
            return None
        return verdict if verdict.is_of(self.fingerprint(verdict)) else None

    def unjudged(self, candidate: Candidate) -> Verdict:
        chosen = {part.name: getattr(candidate, part.name) for part in fields(Candidate)}
        return Verdict(graph=self.name, **chosen, **vars(self.fingerprint(candidate)))

    def subject(self, rung: str) -> Subject:
        return Subject(self.name, self.backend_name, rung)

    def write_as_built(self, candidate: Candidate, plan: Path) -> None:
        """Put a verdict with no checks beside a new plan, so that both join the bundle in one commit."""
        built = replace(self.unjudged(candidate), plan=plan.name, plan_sha256=sha256_of(plan))
        write_atomically(plan.with_name(f"{self.name}.json"), json.dumps(built.to_json(), indent=1) + "\n")


class OnBackend(Artifact):
    """An artifact whose verdict holds for one back end on one device."""

    def __init__(self, contents: Contents, backend: Backend, name: str) -> None:
        self.contents = contents
        self.backend = backend
        self.name = name
        self.backend_name = backend.name

    @property
    def verdict_file(self) -> str:
        return f"engines/{self.backend.key}/{self.name}.json"


def settle(artifact: Artifact, failed: Verdict | None = None, *, again: bool = True, check: bool = True) -> Verdict:
    """Try the candidates until one passes, and record the verdict. Without `check`, until one builds.

    `failed` starts below a candidate that has failed elsewhere: in the whole pipeline's check.
    Without `again`, a verdict that still holds is returned as it is.
    """
    artifact.contents.reload()
    if known := _known(artifact, again):
        return known
    verdict = failed
    while (verdict is None or verdict.failures) and (candidates := artifact.candidates(verdict)):
        if verdict and candidates[0].stepped_down:
            log.warning("%s steps down: %s.", artifact.name, candidates[0].stepped_down[-1])
        try:
            verdict = _attempt(artifact, candidates[0], check, is_last=len(candidates) == 1)
        except Unavailable as error:
            if not check:
                raise
            log.warning("%s: %s", artifact.name, error)
            if verdict is None:
                return _not_run(artifact, str(error))
            break
    assert verdict is not None
    if not check:
        return verdict
    if artifact.fallback and verdict.failures:  # that is slower, but no failure of the bundle
        reason = f"{artifact.fallback} runs in its place: {verdict.reasons_to_leave()[-1]}."
        log.warning("%s is not used. %s", artifact.name, reason)
        if verdict.gave_up and not artifact.remembers_giving_up:
            return _not_run(artifact, reason)
        verdict = replace(verdict, passed=None, checks=_not_run(artifact, reason).checks)
    if artifact.verdict_file and artifact.contents.bundle.writable:
        artifact.contents.bundle.write_json(artifact.verdict_file, verdict.to_json())
    elif artifact.verdict_file:
        log.warning("A read-only bundle cannot keep this verdict. Run `cosyexport verify` on a copy, and use that.")
    return verdict


def _known(artifact: Artifact, again: bool) -> Verdict | None:
    if reason := artifact.why_not():
        return _not_run(artifact, reason)
    return None if again else artifact.current()


def _attempt(artifact: Artifact, candidate: Candidate, check: bool, is_last: bool) -> Verdict:
    try:
        artifact.build(candidate)
        outcome = artifact.check(candidate, is_last) if check else Outcome([])
    except EngineError as error:
        if is_last and not check and not artifact.fallback:
            raise
        outcome = Outcome([artifact.subject(candidate.rung).failed("load", str(error))])
    statuses = {check.status for check in outcome.checks} - {"not run"}
    passed = statuses == {"pass"} if statuses else None
    verdict = replace(artifact.unjudged(candidate), passed=passed, checks=outcome.checks, audio=outcome.audio)
    return replace(verdict, edited=verdict.edited and not passed)


def _not_run(artifact: Artifact, reason: str) -> Verdict:
    row = artifact.subject("-").not_run("all", reason)
    return Verdict(graph=artifact.name, rung="-", device="", library="", graph_sha256="", checks=[row])


def known_verdicts(artifacts: Sequence[Artifact], unwritten: Collection[str] = ()) -> dict[Artifact, Verdict]:
    """Of the artifacts that need no work, and depend on none that does."""
    known: dict[Artifact, Verdict] = {}
    for artifact in artifacts:
        ready = artifact.name not in unwritten and all(needed in known for needed in artifact.needs)
        if ready and (verdict := _known(artifact, again=False)):
            known[artifact] = verdict
    return known


def settle_all(
    artifacts: Sequence[Artifact], *, again: bool, check: bool = True, exports: Mapping[str, Job] | None = None
) -> dict[Artifact, Verdict]:
    """`settle` each in a job of its own, as soon as it can start.

    `exports` has the jobs that have yet to write the artifacts' files, by the artifacts' names.
    """
    exports = exports or {}
    known = {} if again else known_verdicts(artifacts, exports)
    jobs: dict[Artifact, Job] = {}
    for artifact in (artifact for artifact in artifacts if artifact not in known):
        needs = [jobs[needed] for needed in artifact.needs if needed in jobs]
        needs += [exports[artifact.name]] if artifact.name in exports else []
        name = f"The job for {artifact.name} with {artifact.backend_name}"
        call = partial(_settle_after, artifact, again, check)
        jobs[artifact] = Job(name, call, artifact.gigabytes, needs, optional=bool(artifact.fallback))
    everything = [*dict.fromkeys(exports.values()), *jobs.values()]
    results = dict(zip(everything, run_jobs(everything), strict=True))
    for artifact, job in jobs.items():
        if isinstance(fault := results[job], MachineError):
            log.warning("%s is not used. %s runs in its place. %s", artifact.name, artifact.fallback, fault)
            results[job] = _not_run(artifact, str(fault))
    verdicts = {artifact: known.get(artifact) or results[jobs[artifact]] for artifact in artifacts}
    # The pipeline's check may have made a graph step down. What was checked beside that graph is checked again.
    moved = {artifact: later for artifact in artifacts if (later := _stepped_down_since(artifact, verdicts[artifact]))}
    affected = [artifact for artifact in artifacts if moved.keys() & artifact.needs]
    return verdicts | moved | (settle_all(affected, again=True) if affected else {})


def _stepped_down_since(artifact: Artifact, verdict: Verdict) -> Verdict | None:
    artifact.contents.reload()
    later = artifact.recorded() if verdict.passed else None
    return later if later and len(later.stepped_down) > len(verdict.stepped_down) else None


def _settle_after(artifact: Artifact, again: bool, check: bool, *_results: Any) -> Verdict:
    return settle(artifact, again=again, check=check)
