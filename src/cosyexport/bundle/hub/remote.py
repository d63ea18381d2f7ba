"""A published bundle's files. They go straight to the caller's folder, never through the Hub cache's blobs."""

from __future__ import annotations

import tempfile
from pathlib import Path

from cosyexport.bundle.manifest import MANIFEST, Entry, Manifest, NotABundleError, parse_manifest
from cosyexport.checkpoint.hub.snapshot import Snapshot, download
from cosyexport.errors import CosyExportError
from cosyexport.files import flush_to_disk
from cosyexport.progress import step


def read_remote(snapshot: Snapshot, relative: str, entry: Entry | None = None) -> bytes:
    """A small file's content, checked if its entry is given."""
    with tempfile.TemporaryDirectory() as folder:
        return _download(snapshot.repo, snapshot.commit, relative, entry, Path(folder)).read_bytes()


def remote_manifest(snapshot: Snapshot) -> Manifest:
    if MANIFEST not in snapshot.sizes:
        raise NotABundleError(
            f"{snapshot.repo} is not a bundle: it has no {MANIFEST}. "
            f"If it is a checkpoint, export it with `cosyexport all {snapshot.repo}`."
        )
    return parse_manifest(read_remote(snapshot, MANIFEST), f"{MANIFEST} in {snapshot.repo}")


def download_checked(repo: str, commit: str, files: dict[str, Entry], folder: Path) -> None:
    """Fetch files of one commit into `folder`, under their own names."""
    megabytes = sum(entry.size for entry in files.values()) / 1e6
    with step(f"Downloading {len(files)} file(s), {megabytes:.1f} MB, from {repo}"):
        # Not in threads, which Ctrl-C would have to wait for.
        for relative, entry in files.items():
            _download(repo, commit, relative, entry, folder)


def _download(repo: str, commit: str, relative: str, entry: Entry | None, folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # the client adds files of its own
        path, _ = download(repo, commit, relative, scratch)
        if entry and entry.fault_of(path):
            path, _ = download(repo, commit, relative, scratch, force=True)
            if fault := entry.fault_of(path):
                raise CosyExportError(
                    f"{relative} in {repo} {fault}. Pull an earlier --revision, or have the bundle published again."
                )
        flush_to_disk(path)
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return path.replace(folder / relative)
