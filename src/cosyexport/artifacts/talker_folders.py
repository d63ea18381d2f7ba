"""The folders for other runtimes: how each is written and checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from tokenizers import Tokenizer

from cosyexport.artifacts import estimator
from cosyexport.artifacts.contents import Contents
from cosyexport.checkpoint.shapes import MARKER_EMBEDDING, TEXT_EMBEDDING
from cosyexport.engines.backends import Backend
from cosyexport.exporters.talker_folders.hf import write_talker_hf
from cosyexport.exporters.talker_folders.trtllm import write_talker_trtllm
from cosyexport.exporters.talker_folders.vllm import write_talker_vllm
from cosyexport.jobs import Job
from cosyexport.progress import step
from cosyexport.runtime.voices.frontend import TOKENIZER
from cosyexport.validators.checks import Check
from cosyexport.validators.compare.talker_folders import check_talker_hf, check_talker_trtllm, check_talker_vllm

TALKER_POSITIONS = 520  # these folders are checked on the CPU, and their consumers bring their own attention


@dataclass(frozen=True)
class Part:
    network: str  # of the reference
    export_jobs: Callable[[Contents], list[Job]]
    verify_jobs: Callable[[Contents, list[Backend]], list[Job]]  # each returns a list of checks


_WRITERS = {"talker-hf": write_talker_hf, "talker-trtllm": write_talker_trtllm, "talker-vllm": write_talker_vllm}


def _write_talker(contents: Contents, part: str) -> None:
    tokenizer = Tokenizer.from_file(str(contents.bundle.path(f"frontend/{TOKENIZER}")))
    with step(f"Writing {part}"), contents.bundle.adding() as scratch:
        dtype = getattr(torch, contents.options.talker_dtype)
        _WRITERS[part](scratch / part, contents.dims, contents.weights("llm"), tokenizer, dtype)


def _check_talker(contents: Contents, part: str) -> list[Check]:
    arguments = contents.bundle.path(part), contents.dims, contents.cases.talker_cases(TALKER_POSITIONS)
    with step(f"Verifying {part}"):
        if part == "talker-vllm":
            weights = contents.weights("llm")
            return check_talker_vllm(*arguments, weights[TEXT_EMBEDDING], weights.get(MARKER_EMBEDDING))
        return check_talker_hf(*arguments) if part == "talker-hf" else check_talker_trtllm(*arguments)


def _talker_part(part: str) -> Part:
    def jobs(work: Callable[[Contents, str], object], contents: Contents) -> list[Job]:
        return [Job(f"The job for {part}", partial(work, contents, part), 1.2 * contents.gigabytes("llm"))]

    return Part("talker", partial(jobs, _write_talker), lambda contents, backends: jobs(_check_talker, contents))


CONSUMER_PARTS = {
    "estimator": Part("flow", estimator.export_jobs, estimator.verify_jobs),
    **{part: _talker_part(part) for part in _WRITERS},
}


def consumer_parts(contents: Contents) -> dict[str, Part]:
    return {name: part for name, part in CONSUMER_PARTS.items() if name in contents.options.parts}
