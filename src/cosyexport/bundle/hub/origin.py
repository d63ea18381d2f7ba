"""The commit that a pulled bundle came from, and from which it fetches the files that it was pulled without."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from cosyexport.bundle.locks import state_folder
from cosyexport.bundle.manifest import STATE, Manifest, parse_manifest
from cosyexport.errors import CosyExportError
from cosyexport.files import write_atomically

ORIGIN = "origin.json"


@dataclass(frozen=True)
class Origin:
    repo: str
    commit: str
    manifest: Manifest  # as published; the copy's own gains what is built here

    def write(self, root: Path) -> None:
        data = {"repo": self.repo, "commit": self.commit, "manifest": json.loads(self.manifest.to_json())}
        write_atomically(state_folder(root) / ORIGIN, json.dumps(data, indent=1))


def read_origin(root: Path) -> Origin | None:
    path = root / STATE / ORIGIN
    try:
        data = json.loads(path.read_bytes())
        manifest = parse_manifest(json.dumps(data["manifest"]).encode("ascii"), path)
        return Origin(str(data["repo"]), str(data["commit"]), manifest)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CosyExportError(f"Cannot read {path}: {error}. Delete it and pull the bundle again.") from error
