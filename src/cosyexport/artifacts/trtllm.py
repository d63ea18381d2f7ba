"""Build and verify the talker's TensorRT-LLM engine, where `trtllm-build` can be had."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from cosyexport.bundle.store import Bundle
from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import EngineError
from cosyexport.engines.trtllm.program import PLAN, PROGRAM, TrtLlm, build_arguments
from cosyexport.errors import CosyExportError
from cosyexport.files import sha256_of
from cosyexport.models.joint_vocab import JointVocab, metadata_name
from cosyexport.progress import log, step
from cosyexport.validators.cases.talker_run import TalkerCase
from cosyexport.validators.checks import Check, Subject
from cosyexport.validators.compare.joint_logits import PRECISIONS, check_joint, renumber

PART, BACKEND = "talker-trtllm", "tensorrt-llm"
RECORD = f"{PART}.json"


def trtllm_key(program: str | None) -> str | None:
    """The folder under `engines/` for this machine's GPU and TensorRT-LLM, if it has them."""
    trtllm = _find(program)
    return trtllm.key if isinstance(trtllm, TrtLlm) else None


def build_trtllm(bundle: Bundle, *, program: str | None, max_batch: int, max_context: int) -> None:
    """Build the engine unless it is up to date. An old engine stays until the new one is whole."""
    if not bundle.has(PART):
        return
    trtllm = _find(program)
    if isinstance(trtllm, str):
        log.info("%s engine: not run. %s", PART, _by_hand(bundle, trtllm, max_batch, max_context))
        return
    with bundle.locked():
        if _current_record(bundle, trtllm, max_batch, max_context):
            log.info("%s engine: up to date", PART)
            return
        with step(f"Building the {PART} engine for {trtllm.device}"):
            _build(bundle, trtllm, max_batch, max_context)


def verify_trtllm(
    bundle: Bundle,
    dims: ModelDims,
    cases: Sequence[TalkerCase],
    *,
    program: str | None,
    max_batch: int,
    max_context: int,
) -> list[Check]:
    """Check the engine's logits, and record the verdict beside it."""
    if not bundle.has(PART):
        return []
    subject, trtllm = Subject(PART, BACKEND, PRECISIONS[_dtype(bundle)]), _find(program)
    if isinstance(trtllm, str):
        return [subject.not_run("engine", _by_hand(bundle, trtllm, max_batch, max_context))]
    with bundle.locked():
        if (record := _current_record(bundle, trtllm, max_batch, max_context)) is None:
            return [subject.not_run("engine", f"No current engine for {trtllm.key}. Run cosyexport build.")]
        checks = _check_engine(subject, bundle, trtllm, dims, cases, max_context)
        statuses = {check.status for check in checks} - {"not run"}
        verdict = {"passed": statuses == {"pass"} if statuses else None, "checks": [asdict(check) for check in checks]}
        if bundle.writable:
            bundle.write_json(f"engines/{trtllm.key}/{RECORD}", record | verdict)
    return checks


def _find(program: str | None) -> TrtLlm | str:
    """TensorRT-LLM, or why it cannot run. A program that the user named must work."""
    try:
        return TrtLlm.find(program)
    except CosyExportError as error:
        if program is not None:
            raise
        return str(error)


def _by_hand(bundle: Bundle, reason: str, max_batch: int, max_context: int) -> str:
    # Not into the bundle, whose manifest would not list the engine.
    arguments = build_arguments(PART, f"../{PART}-engine", _dtype(bundle), max_batch, max_context)
    return f"{reason} To build by hand, run in the bundle's folder: {shlex.join([PROGRAM, *arguments])}"


def _dtype(bundle: Bundle) -> str:
    return str(bundle.read_json(f"{PART}/config.json")["dtype"])


def _built_from(bundle: Bundle, trtllm: TrtLlm, max_batch: int, max_context: int) -> dict[str, Any]:
    """Everything whose change makes an engine stale."""
    return {
        "graph": PART,
        "rung": PRECISIONS[_dtype(bundle)],
        "graph_sha256": bundle.sha256(f"{PART}/rank0.safetensors"),
        "config_sha256": bundle.sha256(f"{PART}/config.json"),
        "limits": {"max_batch": max_batch, "max_context": max_context},
        "device": trtllm.device,
        "library": trtllm.library,
    }


def _current_record(bundle: Bundle, trtllm: TrtLlm, max_batch: int, max_context: int) -> dict[str, Any] | None:
    """The engine's record, unless the engine is missing, damaged or stale."""
    folder, wanted = f"engines/{trtllm.key}", _built_from(bundle, trtllm, max_batch, max_context)
    try:
        record = bundle.read_json(f"{folder}/{RECORD}")
        wanted["plan_sha256"] = bundle.sha256(f"{folder}/{PLAN}")
        if any(record.get(field) != value for field, value in wanted.items()):
            return None
        bundle.path(folder)
    except CosyExportError:
        return None
    return dict(record)


def _build(bundle: Bundle, trtllm: TrtLlm, max_batch: int, max_context: int) -> None:
    with bundle.adding() as scratch:
        folder = scratch / "engines" / trtllm.key
        folder.mkdir(parents=True)
        trtllm.build(bundle.path(PART), folder, _dtype(bundle), max_batch, max_context)
        result: dict[str, Any] = {"plan": PLAN, "plan_sha256": sha256_of(folder / PLAN), "passed": None, "checks": []}
        record = _built_from(bundle, trtllm, max_batch, max_context) | result
        (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def _check_engine(
    subject: Subject, bundle: Bundle, trtllm: TrtLlm, dims: ModelDims, cases: Sequence[TalkerCase], max_context: int
) -> list[Check]:
    offset = bundle.read_json(f"{PART}/{metadata_name(dims.family)}")["speech_token_offset"]
    vocab = JointVocab(offset, dims.talker)
    # An engine leaves room for one new token, so the last position of a full context has no logits.
    cases = [_before(case, max_context - 1) for case in cases]
    skipped = [subject.not_run(case.name, "longer than the engine's context") for case in cases if not len(case.steps)]
    cases = [case for case in cases if len(case.steps)]
    inputs = [(ids, case.steps) for case in cases if (ids := renumber(case.ids, vocab)) is not None]
    prompts = [prompt for ids, steps in inputs for prompt in _prefixes(ids, steps)]
    engine = bundle.path(f"engines/{trtllm.key}")
    try:
        # One call for all cases: starting TensorRT-LLM takes far longer than running it.
        rows = dict(zip(prompts, trtllm.logits(engine, _dtype(bundle), prompts), strict=True)) if prompts else {}
    except EngineError as error:
        return [subject.failed("engine", str(error))]

    def forward(ids: Tensor, steps: Tensor) -> Tensor:
        return torch.stack([rows[prompt] for prompt in _prefixes(ids, steps)])

    return check_joint(subject, vocab, cases, forward, dims.talker.sampling.top_k) + skipped


def _before(case: TalkerCase, position: int) -> TalkerCase:
    kept = case.steps < position
    return TalkerCase(case.name, case.ids, case.steps[kept], case.logits[kept])


def _prefixes(ids: Tensor, steps: Tensor) -> list[tuple[int, ...]]:
    return [tuple(ids[: position + 1].tolist()) for position in steps.tolist()]
