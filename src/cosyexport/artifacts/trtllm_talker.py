"""The talker in a TensorRT-LLM server of our own, which speaks only once it has decoded as the reference does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from cosyexport.artifacts.catalog import ready_verdicts
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.kinds.trtllm import TrtLlmEngine
from cosyexport.engines.trtllm.program import PROGRAM, TrtLlm
from cosyexport.engines.trtllm.server import SERVER_PROGRAM, find_server, runs_engines, serve_arguments, serving
from cosyexport.errors import CosyExportError, ParityError
from cosyexport.profiles.rungs import RUNG_OF_DTYPE
from cosyexport.progress import step
from cosyexport.runtime.talker.remote import RemoteTalker
from cosyexport.runtime.voices.frontend import Frontend
from cosyexport.validators.cases.store import PIPELINE
from cosyexport.validators.checks import Subject
from cosyexport.validators.compare.tokens import check_decoded_run
from cosyexport.validators.reports.report import describe

HF_FOLDER = "talker-hf"
CHECKED_TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away into the dark forest."
CHECKED_PROMPT_TOKENS = 8  # of speech: so few that the talker is far from its end


@contextmanager
def trtllm_talker(
    contents: Contents, frontend: Frontend, device: torch.device, timeout: float
) -> Iterator[RemoteTalker]:
    trtllm = find_server()
    _require_part(contents, HF_FOLDER)  # an engine needs its tokenizer
    tokenizer = contents.bundle.path(HF_FOLDER).absolute()
    model = _verified_engine(contents, trtllm) if runs_engines(trtllm.version) else tokenizer
    limits = contents.options.limits
    arguments = serve_arguments(trtllm.version, model, tokenizer, limits.max_batch, limits.max_context)
    with ExitStack() as stack:
        with step(f"Starting {SERVER_PROGRAM} {trtllm.version}"):
            url = stack.enter_context(serving(trtllm, arguments, contents.options.talker_dtype, device))
        remote = RemoteTalker(url, contents.dims, frontend.tokenizer, timeout=timeout, context=limits.max_context)
        _require_parity(contents, frontend, remote, trtllm)
        yield remote


def _require_part(contents: Contents, part: str) -> None:
    if part not in contents.options.parts:
        raise CosyExportError(f"TensorRT-LLM needs {part}/, which this bundle lacks. Export it again without --only.")


def _verified_engine(contents: Contents, server: TrtLlm) -> Path:
    """Its folder. An engine that has no pass on this machine is built and verified first."""
    _require_part(contents, TrtLlmEngine.name)
    builder = replace(server, program=server.program.resolve().with_name(PROGRAM))
    engine = TrtLlmEngine(contents, str(builder.program))
    engine.trtllm = builder  # asking for its version again would import TensorRT-LLM once more
    verdict = ready_verdicts([engine])[engine]
    if not verdict.passed:
        raise CosyExportError(f"There is no verified TensorRT-LLM engine to serve. {verdict.checks[0].reason}")
    return contents.bundle.path(engine.folder).absolute()


def _require_parity(contents: Contents, frontend: Frontend, remote: RemoteTalker, trtllm: TrtLlm) -> None:
    rung = RUNG_OF_DTYPE[contents.options.talker_dtype]
    subject = Subject("talker", TrtLlmEngine.backend_name, rung.name)
    text = frontend.tokenizer.encode(frontend.vocabulary.prefix + CHECKED_TEXT)
    speech = contents.cases.samples(PIPELINE)[0].tensors["tokens"][:CHECKED_PROMPT_TOKENS].tolist()
    with step(f"Checking what {SERVER_PROGRAM} decodes"):
        check = check_decoded_run(subject, rung, remote, contents.reference().talker, text, speech)
    if check.status != "pass":
        raise ParityError(
            f"{trtllm.library} decodes other tokens than PyTorch on {trtllm.device} ({describe(check)}). "
            "Export with another --talker-dtype, or leave out --talker trtllm."
        )
