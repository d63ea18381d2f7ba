"""A bundle on disk: files are checked when they are read, and committed with the manifest when they are written."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cosyexport.bundle import journal
from cosyexport.bundle.hub.remote import read_origin
from cosyexport.bundle.locks import folder_id, lock_of, restore_previous, state_folder, work_folder
from cosyexport.bundle.manifest import (
    MACHINE_FOLDERS,
    STATE,
    Entry,
    Manifest,
    check_relative,
    is_under,
    locate,
    read_manifest,
)
from cosyexport.errors import CosyExportError
from cosyexport.files import disk_errors, files_in, in_threads, link_or_copy, real_folder
from cosyexport.progress import log

SCRATCH_PREFIX = "scratch-"


class Bundle:
    """Paths are relative to `root`, with forward slashes. A prefix is a file, a folder, or "" for everything."""

    def __init__(self, root: Path, shown_as: Path | None = None) -> None:
        self._checked: dict[str, Entry] = {}
        self.moved_to(root, shown_as)

    def moved_to(self, root: Path, shown_as: Path | None = None) -> None:
        """Follow the folder to its new name."""
        self.root = root
        self._shown_as = shown_as or root
        self._id = folder_id(root)
        self.manifest = read_manifest(root)
        self.origin = read_origin(root)
        self._lock = lock_of(root)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        """Read the manifest, and finish or undo what a killed process left. Files are checked by `path`."""
        root = real_folder(path)
        restore_previous(root)
        bundle = cls(root)
        bundle._refresh()
        for relative in bundle.manifest.files:
            locate(root, relative)
        return bundle

    @property
    def writable(self) -> bool:
        return all(os.access(folder, os.W_OK) for folder in (self.root, self.root / STATE) if folder.exists())

    def listed(self, prefix: str = "") -> list[str]:
        return self.manifest.listed(prefix)

    def has(self, relative: str) -> bool:
        """Whether the manifest lists this file, or files in this folder. They may still have to be fetched."""
        return relative in self.manifest.files or bool(self.listed(relative))

    def is_deferred(self, relative: str) -> bool:
        """Whether the bundle was pulled without this file, and has not needed it since."""
        return self.is_as_pulled(relative) and not locate(self.root, relative).exists()

    def is_as_pulled(self, relative: str) -> bool:
        """Whether the commit that the bundle came from holds this version of the file."""
        return self.origin is not None and self.origin.manifest.files.get(relative) == self._entry(relative)

    def is_intact(self, relative: str) -> bool:
        """Whether the file is here and passes its check."""
        return relative in self.manifest.files and self._fault(relative) is None

    def sha256(self, relative: str) -> str:
        return self._entry(relative).sha256

    def content_digest(self) -> str:
        return self.manifest.content_digest()

    def path(self, relative: str) -> Path:
        """The place of a file or folder, fetched if need be, with each file's size and hash checked."""
        relatives = self.listed(relative)
        if not relatives:
            raise self._unlisted(relative)
        self.fetch(relatives)
        in_threads(self._check, relatives)
        return self.root / relative

    def read_json(self, relative: str) -> Any:
        path = self.path(relative)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise CosyExportError(f"{path} is not valid JSON: {error}. Export the bundle again.") from error

    def check(self, prefixes: Iterable[str] = "") -> None:
        """Check sizes, then hashes, of the files that should be here. Fetches nothing."""
        relatives = self._present(*_names(prefixes))
        for relative in relatives:
            self._check(relative, hashed=False)
        in_threads(self._check, relatives)

    def check_sizes(self) -> None:
        for relative in self._present(""):
            self._check(relative, hashed=False)

    def fetch(self, relatives: Iterable[str]) -> None:
        """Download those of these files that the bundle was pulled without."""
        self._download([relative for relative in relatives if self.is_deferred(relative)])

    def repair(self) -> None:
        """Download again each pulled file that fails its check."""
        pulled = [relative for relative in self._present("") if self.is_as_pulled(relative)]
        damaged = {relative: fault for relative, fault in in_threads(self._fault, pulled).items() if fault}
        for relative, fault in damaged.items():
            log.warning("%s %s. Downloading it again.", self._shown_as / relative, fault)
        self._download(list(damaged))

    def _download(self, relatives: list[str]) -> None:
        if self.origin is None or not relatives:
            return
        wanted = {relative: self._entry(relative) for relative in relatives}
        with self._change() as scratch:
            self.origin.download(wanted, scratch)
            with self.locked(), self._lock.between_threads:
                for relative, entry in wanted.items():
                    if self.manifest.files.get(relative) != entry:  # replaced or removed here in the meantime
                        (scratch / relative).unlink()
                self._commit(scratch, {name: wanted[name] for name in files_in(scratch)})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from writing, and reload the manifest. A read-only bundle is only reloaded."""
        with ExitStack() as stack:
            self._check_not_replaced()
            with disk_errors(self._shown_as):
                if self.writable:
                    stack.enter_context(self._lock.held())
                    self._check_not_replaced()
                    with self._lock.between_threads:
                        journal.finish(self.root)
                self._reload()
            yield

    @contextmanager
    def adding(self) -> Iterator[Path]:
        """Yield an empty folder. What is written there joins the bundle in one commit, or not at all."""
        with self._change() as scratch:
            yield scratch
            self._commit(scratch, journal.seal(scratch, files_in(scratch)))

    def remove(self, relatives: Iterable[str]) -> None:
        """Delete listed files, or all listed files in a folder."""
        with self._change() as scratch:
            self._commit(scratch, {}, _names(relatives))

    def forget_deleted(self, prefix: str) -> None:
        """Take the files that someone has deleted off the manifest: for those that can be made again."""
        gone = [name for name in self._present(prefix) if not (self.root / name).exists()]
        if gone:
            log.warning("%d file(s) of %s were deleted, and are no longer listed.", len(gone), self._shown_as / prefix)
            self.remove(gone)

    def write_json(self, relative: str, data: Any) -> None:
        check_relative(relative, self._shown_as)
        with self.adding() as scratch:
            (scratch / relative).parent.mkdir(parents=True, exist_ok=True)
            (scratch / relative).write_bytes(json.dumps(data, indent=1).encode("utf-8") + b"\n")

    def link_from(self, other: Bundle, relatives: Iterable[str]) -> None:
        """Take over checked files or folders of another bundle, as hard links where that can be done."""
        prefixes = _names(relatives)
        for prefix in prefixes:
            other.path(prefix)
        entries = other.manifest.under(*prefixes)
        with self._change() as scratch:
            for relative in entries:
                link_or_copy(other.root / relative, scratch / relative)
            # A link is the very file that was just checked, so its gigabytes need no second hashing.
            copies = [relative for relative in entries if not (scratch / relative).samefile(other.root / relative)]
            self._commit(scratch, entries | journal.seal(scratch, copies))

    @contextmanager
    def _change(self) -> Iterator[Path]:
        self._check_not_replaced()
        if not self.writable:
            raise CosyExportError(f"Cannot write to {self._shown_as}: it is read-only. Copy it to a writable place.")
        try:
            with disk_errors(self._shown_as), work_folder(state_folder(self.root), SCRATCH_PREFIX) as work:
                scratch = work / "change" / journal.FILES
                scratch.mkdir(parents=True)
                yield scratch
        except Exception:
            self._check_not_replaced()  # the scratch folder went with the old bundle: say that, not "no such file"
            raise

    def _commit(self, scratch: Path, added: dict[str, Entry], prefixes: Iterable[str] = ()) -> None:
        with self.locked(), self._lock.between_threads:
            self._reload()
            manifest = self.manifest.changed(added, self.manifest.under(*prefixes))
            journal.commit(self.root, scratch.parent, manifest)
            self.manifest = manifest
            self._checked.update(added)

    def _reload(self) -> None:
        with self._lock.between_threads:
            manifest = journal.settled_manifest(self.root)
            self._check_not_replaced(manifest)
            self.manifest = manifest

    def _refresh(self) -> None:
        """Reload, and wait for the lock only if a commit is under way."""
        if journal.is_pending(self.root):
            with self.locked():
                return
        self._reload()

    def _check_not_replaced(self, manifest: Manifest | None = None) -> None:
        # A folder's number may be used again, so the source and the options are compared too.
        old = self.manifest
        new = manifest or old
        if folder_id(self.root) != self._id or (old.source, old.options) != (new.source, new.options):
            raise CosyExportError(
                f"{self._shown_as} was replaced or moved while it was in use, and was left as it is. "
                "Run the command again."
            )

    def _present(self, *prefixes: str) -> list[str]:
        return [relative for relative in sorted(self.manifest.under(*prefixes)) if not self.is_deferred(relative)]

    def _entry(self, relative: str) -> Entry:
        if relative not in self.manifest.files:
            raise self._unlisted(relative)
        return self.manifest.files[relative]

    def _fault(self, relative: str, hashed: bool = True) -> str | None:
        entry = self.manifest.files.get(relative)
        if entry is None or self._checked.get(relative) == entry:
            return None
        fault = entry.fault_of(locate(self.root, relative), hashed)
        if hashed and not fault:
            self._checked[relative] = entry
        return fault

    def _check(self, relative: str, hashed: bool = True) -> None:
        if self._fault(relative, hashed):
            self._refresh()  # another process may have committed a new version
            if fault := self._fault(relative, hashed):
                raise CosyExportError(f"{self._shown_as / relative} {fault}. {self._remedy(relative)}")

    def _unlisted(self, relative: str) -> CosyExportError:
        return CosyExportError(
            f"{self._shown_as} has no {relative}. Export the bundle again with the part that has it."
        )

    def _remedy(self, relative: str) -> str:
        if self.origin and self.is_as_pulled(relative):
            return (
                f"Repair it with `cosyexport pull {self.origin.repo} --revision {self.origin.commit} -o {self.root}`."
            )
        if is_under(relative, *MACHINE_FOLDERS):
            first = "Delete it, and run" if (self.root / relative).exists() else "Run"
            return f"{first} `cosyexport verify {self._shown_as}`, which makes again what this machine needs."
        if self.origin:
            return f"Delete {self._shown_as} and pull {self.origin.repo} again."
        return "Restore it from a copy, or export the bundle again."


def _names(relatives: Iterable[str]) -> list[str]:
    return [relatives] if isinstance(relatives, str) else list(relatives)
