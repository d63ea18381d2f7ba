"""Keep a graph's failing case in its bundle, with the Polygraphy command that replays it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePosixPath

from torch import Tensor

from cosyexport.artifacts.contents import graph_file, weights_file
from cosyexport.artifacts.graph import Record, Slot
from cosyexport.bundle.store import Bundle
from cosyexport.engines.runner import Runner
from cosyexport.progress import log
from cosyexport.validators.cases.trials import Trial
from cosyexport.validators.checks import Check, Tolerance
from cosyexport.validators.diagnose.faults import find_fault, on_equal_inputs, shrink
from cosyexport.validators.diagnose.polygraphy_case import why_not_saved, write_case

FAILURES = "reports/failures"


def save_failure(
    slot: Slot, record: Record, runner: Runner, limit: Tolerance, trial: Trial, outputs: dict[str, Tensor]
) -> str:
    """The command, to be run in the bundle's folder; empty if this trial cannot be kept."""
    found = find_fault(slot.spec, trial, outputs, limit)
    assert found is not None
    fault = shrink(runner, found, limit)
    if reason := why_not_saved(runner, fault):
        log.info("The %s graph's failing case (%s) is not saved: %s.", record.graph, trial.name, reason)
        return ""
    if slot.spec.network == "talker" and not slot.contents.bundle.is_deferred(weights_file("llm")):
        fault = on_equal_inputs(runner, fault, limit, slot.contents.reference())
    with slot.contents.bundle.adding() as scratch:
        judging = write_case(scratch, f"{FAILURES}/{slot.backend.key}/{record.graph}", runner, fault, limit)
    return f"{_running(slot, record, slot.spec.profile_index(fault.trial.sizes))} {judging}"


def _running(slot: Slot, record: Record, profile: int) -> str:
    """The very plan that failed, where there is one: another build may choose other kernels."""
    graph = graph_file(slot.spec, slot.spec.rung(record.rung))
    file = f"engines/{slot.backend.key}/{record.plan}" if record.plan else graph
    return slot.backend.polygraphy_command(file, profile)


def remove_stale_failures(bundle: Bundle, checks: Iterable[Check]) -> None:
    """Remove each saved case that none of these checks replays."""
    commands = " ".join(check.replay for check in checks)
    if stale := [name for name in bundle.listed(FAILURES) if f" {PurePosixPath(name).parent}/" not in commands]:
        bundle.remove(stale)
