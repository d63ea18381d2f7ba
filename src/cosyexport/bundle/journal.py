"""Changes to a bundle that survive a kill.

A change is a folder with the new files and the new manifest. Renaming it to the journal commits it. What remains is
renames and deletions, which need no space and which the next holder of the lock can repeat. Libraries make one file's
write atomic, but not a change to several.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from cosyexport.bundle.manifest import MANIFEST, STATE, Entry, Manifest, check_relative, locate, read_manifest
from cosyexport.errors import CosyExportError
from cosyexport.files import files_in, flush_to_disk, in_threads, sha256_of, write_atomically

JOURNAL = f"{STATE}/journal"
FILES = "files"


def seal(folder: Path, relatives: Sequence[str]) -> dict[str, Entry]:
    """Flush new files to the disk, and hash them."""
    return in_threads(lambda relative: _seal(folder, relative), relatives)


def _seal(folder: Path, relative: str) -> Entry:
    check_relative(relative, "A new file")
    path = folder / relative
    if path.is_symlink():
        raise CosyExportError(f"{relative} is a symbolic link, and a bundle must stand alone. Add a copy instead.")
    if path.stat().st_nlink == 1:
        with suppress(OSError):  # safetensors writes files that only their owner can read
            path.chmod(folder.stat().st_mode & 0o666)
    flush_to_disk(path)
    return Entry(sha256_of(path), path.stat().st_size)


def commit(root: Path, change: Path, manifest: Manifest) -> None:
    """Make `manifest` and the files in `change / FILES` the bundle's. The caller holds the lock."""
    added = files_in(change / FILES)
    removed = read_manifest(root).files.keys() - manifest.files.keys()
    for relative in added:
        _check_room(root, relative, manifest)
    for folder in {locate(root, relative).parent for relative in (*added, *removed)}:
        if folder.exists() and not (os.access(folder, os.W_OK) and folder.stat().st_dev == root.stat().st_dev):
            raise CosyExportError(
                f"Cannot write to {folder}: it is read-only, or on another file system than its bundle. "
                "Change its permissions, or copy the bundle."
            )
    write_atomically(change / MANIFEST, manifest.to_json())
    change.rename(root / JOURNAL)
    flush_to_disk(root / STATE)
    finish(root)


def _check_room(root: Path, relative: str, manifest: Manifest) -> None:
    """Fail before the commit, not after it, if a file cannot be moved into place."""
    target = locate(root, relative)
    clashes = any(other != relative for other in manifest.listed(relative))
    if clashes or target.is_dir() or any(str(up) in manifest.files for up in PurePosixPath(relative).parents):
        raise CosyExportError(f"Cannot write {target}: a file and a folder would share a name. Choose another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise CosyExportError(f"Cannot write {target}: a file has the name of its folder. Move that file.") from None


def is_pending(root: Path) -> bool:
    return (root / JOURNAL / MANIFEST).exists()


def finish(root: Path) -> None:
    """Carry out the journal, if there is one. The caller holds the lock."""
    journal = root / JOURNAL
    if journal.is_symlink() or (journal / FILES).is_symlink():
        raise CosyExportError(f"{journal} leaves the bundle through a symbolic link. Delete it.")
    if is_pending(root):
        for relative in files_in(journal / FILES):
            target = locate(root, relative)
            target.parent.mkdir(parents=True, exist_ok=True)
            (journal / FILES / relative).replace(target)
        for relative in read_manifest(root).files.keys() - read_manifest(journal).files.keys():
            _delete(root, relative)
        (journal / MANIFEST).replace(root / MANIFEST)
        flush_to_disk(root)
    shutil.rmtree(journal, ignore_errors=True)


def _delete(root: Path, relative: str) -> None:
    locate(root, relative).unlink(missing_ok=True)
    with suppress(OSError):  # the first folder that is not empty ends the loop
        for folder in PurePosixPath(relative).parents[:-1]:
            (root / folder).rmdir()


def settled_manifest(root: Path) -> Manifest:
    """For a reader who cannot finish the journal: the manifest without the files that are in doubt."""
    manifest = read_manifest(root)
    if not is_pending(root):
        return manifest
    coming = read_manifest(root / JOURNAL).files
    return manifest.changed({}, [name for name, entry in manifest.files.items() if coming.get(name) != entry])
