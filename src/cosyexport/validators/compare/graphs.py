"""Check one graph on one back end against the reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from cosyexport.engines.runner import EngineError, Runner
from cosyexport.profiles.graphs import ROWS
from cosyexport.profiles.spec import TensorSpec
from cosyexport.validators.cases.store import Cases
from cosyexport.validators.cases.trials import EVERY_SHAPE, Trial
from cosyexport.validators.checks import Check, Subject, Tolerance
from cosyexport.validators.tolerances import tolerance

# Given a failed trial and what the graph made of it, returns the command that replays it.
SaveFailure = Callable[[Trial, dict[str, Tensor]], str]


def graph_tolerance(runner: Runner, cases: Cases, tf32: bool, quantity: str | None = None) -> Tolerance:
    spec = runner.spec
    hot = cases.peaks.within(spec.network).hot
    return tolerance(quantity or spec.quantity, runner.rung, tf32=tf32, hot=hot, blocks=len(spec.blocks))


def check_graph(
    runner: Runner, subject: Subject, trials: Iterable[Trial], limit: Tolerance, save_failure: SaveFailure | None = None
) -> list[Check]:
    """One check for each trial and output; of the runtime's many shapes, the worst. The first failure is saved."""
    checks: dict[tuple[str, str, int], Check] = {}
    replay = ""
    try:
        for trial in trials:
            outputs = runner(trial.inputs)
            for tensor in runner.spec.outputs:
                error = worst_row(tensor, outputs[tensor.name], trial.expected[tensor.name])
                check = subject.judge(trial.name, tensor.name, error, limit, trial.length)
                if check.status == "fail" and save_failure and not replay:
                    check = replace(check, replay=(replay := save_failure(trial, outputs)))
                key = trial.name, tensor.name, 0 if trial.name == EVERY_SHAPE else trial.length
                checks[key] = max(checks.get(key, check), check, key=_badness)
    except EngineError as error:
        return [*checks.values(), subject.failed("run", str(error))]
    return list(checks.values())


def worst_row(tensor: TensorSpec, actual: Tensor, expected: Tensor) -> float:
    """Rows are judged apart, so that long ones cannot hide a short one's fault."""
    if actual.shape != expected.shape:
        return math.inf
    got, wanted = (t.to(actual.device).movedim(tensor.shape.index(ROWS), 0).flatten(1) for t in (actual, expected))
    known = ~wanted.isnan()
    distance, size = (torch.where(known, t, 0).norm(dim=1, dtype=torch.float64) for t in (got - wanted, wanted))
    return float((distance / size.clamp_min(1e-30)).nan_to_num(math.inf, math.inf).max())


def _badness(check: Check) -> tuple[bool, float]:
    return bool(check.replay), float("inf") if check.error is None else check.error
