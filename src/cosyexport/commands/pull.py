"""`pull`: fetch what this machine needs of a published bundle, and make it ready to run here."""

from __future__ import annotations

from pathlib import Path

from cosyexport.artifacts.catalog import ready_verdicts, runtime_artifacts
from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.kinds.trtllm import TrtLlmEngine, trtllm_key
from cosyexport.bundle.hub.pull import pull_bundle
from cosyexport.bundle.hub.remote import read_origin
from cosyexport.bundle.manifest import MANIFEST
from cosyexport.bundle.store import Bundle
from cosyexport.commands.verify import Target
from cosyexport.errors import CosyExportError, ParityError
from cosyexport.progress import log


def check_not_another_bundle(destination: Path, repo: str) -> None:
    """For a destination that the user did not choose."""
    origin = read_origin(destination)
    if (destination / MANIFEST).exists() and (origin is None or origin.repo != repo):
        raise CosyExportError(
            f"{destination} holds a bundle that is not from {repo}. "
            f"Choose another folder with -o, or replace it with `-o {destination}`."
        )


def pull_and_prepare(repo: str, destination: Path, target: Target, revision: str | None, everything: bool) -> None:
    """Engines that came without a verdict for this machine, or did not come, are built and verified."""
    backends = target.backends()
    trtllm = trtllm_key(target.trtllm_build)

    def prepare(contents: Contents) -> None:
        artifacts = runtime_artifacts(contents, backends[0], fused=False)
        if trtllm and contents.bundle.has(TrtLlmEngine.name):
            artifacts.append(TrtLlmEngine(contents, target.trtllm_build, needs=list(artifacts)))
        if artifacts:
            ready_verdicts(artifacts)

    def check(bundle: Bundle) -> None:
        try:
            prepare(Contents(bundle))
        except ParityError as error:
            raise ParityError(f"{destination} is left as it was: pull into a new folder to look. {error}") from error

    # The slower back ends have verdicts and no plans. With those here, `verify` needs no network.
    keys = [key for key in (*(backend.key for backend in backends), trtllm) if key]
    bundle = pull_bundle(repo, destination, revision=revision, engine_keys=keys, everything=everything, check=check)
    prepare(contents := Contents(bundle))
    if "runtime" in contents.options.parts:
        log.info("It has passed parity with %s.", backends[0])
    if left := list(filter(contents.is_deferred, contents.options.parts)):
        log.info("Not fetched: %s. `pull --everything` fetches them.", ", ".join(left))
