"""What parity found of one artifact, and exactly what it was found of. A bundle keeps it in `engines/<key>/`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cosyexport.bundle.store import Bundle
from cosyexport.validators.checks import Check
from cosyexport.validators.reports.report import describe, worst_of

PACKAGE = Path(__file__).parents[1]
# Written only when set: the first release verifies again where it meets a field that it does not know.
OPTIONAL_FIELDS = "audio", "edited", "fixed_limit", "reference_error"


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Everything whose change makes a verdict stale."""

    device: str
    library: str
    graph_sha256: str
    profile_sha256: str = ""
    plan: str | None = None
    plan_sha256: str | None = None
    cases_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One form in which an artifact can be tried."""

    rung: str
    generic_kernels: bool = False  # the plan runs without the kernels that are compiled for each shape
    edited: bool = False  # someone has changed the exported file, which a step down would hide
    stepped_down: list[str] = field(default_factory=list)  # for people to read: why each faster one was left


@dataclass(frozen=True, kw_only=True)
class Verdict(Fingerprint, Candidate):
    graph: str  # the artifact's name
    passed: bool | None = None  # None: only built, not run, or replaced by its fallback
    checks: list[Check] = field(default_factory=list)
    audio: np.ndarray | None = field(default=None, compare=False)  # for the report; the file does not keep it

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "fail"]

    @property
    def gave_up(self) -> bool:
        """Whether a library failed before there were numbers to compare. That may not happen again."""
        return any(check.tolerance is None for check in self.failures)

    @property
    def is_final(self) -> bool:
        return self.passed is not None and not self.gave_up

    def is_of(self, fingerprint: Fingerprint) -> bool:
        return all(getattr(self, part.name) == getattr(fingerprint, part.name) for part in fields(Fingerprint))

    def reasons_to_leave(self) -> list[str]:
        """The `stepped_down` of the candidate that follows this failed one."""
        worst = worst_of(self.failures)
        form = f"{self.rung} on generic kernels" if self.generic_kernels else self.rung
        return [*self.stepped_down, f"{form} failed with {worst.backend} ({describe(worst)})"]

    def to_json(self) -> dict[str, Any]:
        def written(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in items if name not in OPTIONAL_FIELDS or value}

        return {"graph": self.graph} | asdict(replace(self, audio=None), dict_factory=written)


def read_verdict(bundle: Bundle, file: str | None) -> Verdict | None:
    if file is None or not bundle.has(file):
        return None
    data = bundle.read_json(file)
    try:
        if "limits" in data:  # the first release wrote a TensorRT-LLM engine's profile out
            data["profile_sha256"] = digest(data["config_sha256"], data["limits"])
        return msgspec.convert(data, Verdict)
    except (msgspec.ValidationError, KeyError, TypeError):
        return None  # not ours to trust: the artifact is verified again


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def source_digest(patterns: Iterable[str]) -> str:
    """Of this package's source files that match the globs."""
    sources = hashlib.sha256()
    for pattern in patterns:
        if not (files := sorted(PACKAGE.glob(pattern))):
            raise FileNotFoundError(f"No source file matches {pattern}, so a change to that code would go unnoticed.")
        for file in files:
            sources.update(file.read_bytes())
    return sources.hexdigest()
