"""Reading a repository on the Hub. Files go straight to the caller's folder, never through the Hub cache's blobs."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cosyexport.bundle.manifest import MANIFEST, Entry, Manifest, NotABundleError, parse_manifest
from cosyexport.checkpoint.hub_errors import hub_errors, with_retries
from cosyexport.errors import CosyExportError
from cosyexport.files import flush_to_disk
from cosyexport.progress import step

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    names: frozenset[str]
    private: bool

    def read(self, relative: str, entry: Entry | None = None) -> bytes:
        """A small file's content, checked if its entry is given."""
        with tempfile.TemporaryDirectory() as folder:
            return _download(self.repo, self.commit, relative, entry, Path(folder)).read_bytes()

    def manifest(self) -> Manifest:
        if MANIFEST not in self.names:
            raise NotABundleError(
                f"{self.repo} is not a bundle: it has no {MANIFEST}. "
                f"If it is a checkpoint, export it with `cosyexport all {self.repo}`."
            )
        return parse_manifest(self.read(MANIFEST), f"{MANIFEST} in {self.repo}")


def check_repo_id(repo: str) -> None:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(repo)
        valid = "/" in repo and repo == repo.strip()
    except HFValidationError:
        valid = False
    if not valid:
        raise CosyExportError(f"{repo!r} is not a repository id. Write it as owner/name.")


def look_up(repo: str, revision: str | None = None) -> Snapshot:
    """What a revision holds now. Raises the client's errors: use it inside `hub_errors`."""
    from huggingface_hub import HfApi, constants

    info = with_retries(lambda: HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT))
    if not info.sha or not COMMIT.fullmatch(info.sha):
        raise CosyExportError(f"The Hub names no commit for {repo}. Check HF_ENDPOINT and any proxy.")
    return Snapshot(repo, info.sha, frozenset(file.rfilename for file in info.siblings or ()), bool(info.private))


def download_checked(repo: str, commit: str, files: dict[str, Entry], folder: Path) -> None:
    """Fetch files of one commit into `folder`, under their own names."""
    megabytes = sum(entry.size for entry in files.values()) / 1e6
    with step(f"Downloading {len(files)} file(s), {megabytes:.1f} MB, from {repo}"):
        # Not in threads, which Ctrl-C would have to wait for.
        for relative, entry in files.items():
            _download(repo, commit, relative, entry, folder)


def _download(repo: str, commit: str, relative: str, entry: Entry | None, folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # the client adds files of its own
        path = _transfer(repo, commit, relative, scratch, afresh=False)
        if entry and entry.fault_of(path):
            path = _transfer(repo, commit, relative, scratch, afresh=True)
            if fault := entry.fault_of(path):
                raise CosyExportError(
                    f"{relative} in {repo} {fault}. Pull an earlier --revision, or have the bundle published again."
                )
        flush_to_disk(path)
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return path.replace(folder / relative)


def _transfer(repo: str, commit: str, relative: str, folder: str, afresh: bool) -> Path:
    from huggingface_hub import hf_hub_download

    with hub_errors(repo, f"download {relative} from"):
        return Path(
            with_retries(
                lambda: hf_hub_download(repo, relative, revision=commit, local_dir=folder, force_download=afresh)
            )
        )
