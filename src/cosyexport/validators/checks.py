"""One comparison with the reference, and the tolerances that judge it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cosyexport.files import without_paths

Status = Literal["pass", "fail", "not run"]


@dataclass(frozen=True)
class Tolerance:
    """The largest relative L2 error that passes, and the name under which reports show it."""

    name: str
    limit: float


@dataclass(frozen=True)
class Check:
    graph: str  # a runtime graph, "pipeline", or an artifact such as "talker-hf"
    backend: str
    precision: str
    case: str
    status: Status
    output: str = ""
    error: float | None = None  # None where nothing finite was measured
    tolerance: Tolerance | None = None
    length: int | None = None  # frames or tokens
    reason: str = ""  # why it was not run, or failed without an error to show
    replay: str = ""  # the command that replays a failing case

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", without_paths(self.reason))  # libraries name this machine's folders


@dataclass
class Outcome:
    checks: list[Check]
    audio: np.ndarray | None = None  # of the first utterance, from its tokens on, at the reference's phase


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖; infinite for a wrong shape or a value that is not finite."""
    if actual.shape != expected.shape or not bool(torch.isfinite(actual).all()):
        return math.inf
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


@dataclass(frozen=True)
class Subject:
    """What a series of checks is about."""

    graph: str
    backend: str
    precision: str

    def judge(self, case: str, output: str, error: float, tolerance: Tolerance, length: int | None = None) -> Check:
        about = (self.graph, self.backend, self.precision, case)
        if not math.isfinite(error):
            return Check(*about, "fail", output, None, tolerance, length, "NaN, infinity or a wrong shape")
        return Check(*about, "pass" if error <= tolerance.limit else "fail", output, error, tolerance, length)

    def failed(self, case: str, reason: str) -> Check:
        return Check(self.graph, self.backend, self.precision, case, "fail", reason=reason)

    def not_run(self, case: str, reason: str) -> Check:
        return Check(self.graph, self.backend, self.precision, case, "not run", reason=reason)
