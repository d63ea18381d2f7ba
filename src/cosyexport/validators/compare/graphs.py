"""Check one graph on one back end against the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor

from cosyexport.engines.runner import EngineError, Runner
from cosyexport.profiles.spec import TensorSpec
from cosyexport.validators.cases.store import Cases
from cosyexport.validators.cases.trials import EVERY_SHAPE, Trial
from cosyexport.validators.checks import Check, Subject, Tolerance, tolerance, worst_row

# Given a failed trial and what the graph made of it, returns the command that replays it.
SaveFailure = Callable[[Trial, dict[str, Tensor]], str]
# The reference's own error for a trial and an output. It is given only where there is no safer rung.
OwnError = Callable[[Trial, TensorSpec], float]


def graph_tolerance(runner: Runner, cases: Cases, tf32: bool, quantity: str | None = None) -> Tolerance:
    spec = runner.spec
    hot = cases.peaks.within(spec.network).hot
    return tolerance(quantity or spec.quantity, runner.rung, tf32=tf32, hot=hot, blocks=len(spec.blocks))


def check_graph(
    runner: Runner,
    subject: Subject,
    trials: Iterable[Trial],
    limit: Tolerance,
    save_failure: SaveFailure | None = None,
    own_error: OwnError | None = None,
) -> list[Check]:
    """One check for each trial and output; of the runtime's many shapes, the worst. The first failure is saved."""
    checks: dict[tuple[str, str, int], Check] = {}
    replay = ""
    try:
        for trial in trials:
            outputs = runner(trial.inputs)
            for tensor in trial.judged(runner.spec):
                error = worst_row(tensor, outputs[tensor.name], trial.expected[tensor.name])
                check = subject.judge(trial.name, tensor.name, error, limit, trial.length)
                if own_error and check.is_near_miss:
                    check = check.allowing_for(own_error(trial, tensor))
                if check.status == "fail" and save_failure and not replay:
                    check = replace(check, replay=(replay := save_failure(trial, outputs)))
                key = trial.name, tensor.name, 0 if trial.name == EVERY_SHAPE else trial.length
                checks[key] = max(checks.get(key, check), check, key=_badness)
    except EngineError as error:
        return [*checks.values(), subject.failed("run", str(error))]
    return list(checks.values())


def _badness(check: Check) -> tuple[bool, bool, float]:
    return bool(check.replay), check.status == "fail", float("inf") if check.error is None else check.error
