"""manifest.json: where a bundle came from, and the size and hash of each of its files. See docs/bundle.md."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from cosyexport.errors import CosyExportError
from cosyexport.files import sha256_of

FORMAT = "cosyexport-bundle"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = ".cosyexport"  # the lock, scratch folders, journal and origin of one copy: never listed, never published
RESERVED = (MANIFEST, STATE, ".git")
SHORT_HASH = 12  # hexadecimal digits
FILES_SHOWN = 2  # of a network in many shards
TOOLS = "cosyexport", "torch", "onnx", "onnxscript"
MACHINE_FOLDERS = ("engines", "reports")
UNSAFE_CHARACTERS = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff]|^[A-Za-z]:")


class NotABundleError(CosyExportError):
    """There is no manifest, or it is another tool's."""


class _Header(msgspec.Struct):
    """Read first: a newer format may have any shape."""

    format_version: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class SourceFile:
    name: str  # without the folders above what the user named
    sha256: str
    is_finetune: bool = False  # given with --llm, --flow or --hift

    def __str__(self) -> str:
        return f"{self.name} {self.sha256[:SHORT_HASH]}"


@dataclass(frozen=True)
class Source:
    """The checkpoint: a Hub id or a folder's name (never its path), and the SHA-256 of each file that was read."""

    name: str
    is_hub_id: bool = False
    revision: str | None = None
    hashes: dict[str, str] = field(default_factory=dict)
    networks: dict[str, list[SourceFile]] = field(default_factory=dict)  # the first release did not record them

    def to_data(self) -> dict[str, Any]:
        """Without `networks` where there are none, so that the first release's bundles keep their digest."""
        return {name: value for name, value in asdict(self).items() if name != "networks" or value}

    def provenance(self) -> dict[str, str]:
        """For "llm", "flow" and "hift", the files that it came from, in a line."""
        return {network: _in_a_line(files) for network, files in self.networks.items()}

    @property
    def title(self) -> str:
        """The name, with the networks that are not that checkpoint's own."""
        tuned = [network for network, files in self.networks.items() if any(file.is_finetune for file in files)]
        named = ", ".join(f"{network}: {self.provenance()[network]}" for network in tuned)
        return f"{self.name} ({named})" if tuned else self.name


def _in_a_line(files: list[SourceFile]) -> str:
    rest = [f"{len(files) - FILES_SHOWN} more"] if len(files) > FILES_SHOWN else []
    return " + ".join([*map(str, files[:FILES_SHOWN]), *rest])


@dataclass(frozen=True)
class Entry:
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]  # bytes

    def fault_of(self, path: Path, hashed: bool = True) -> str | None:
        """How a file differs from this entry."""
        try:
            if not path.is_file():
                return "is missing"
            if (size := path.stat().st_size) != self.size:
                return f"{'is truncated' if size < self.size else 'has changed'}: {size} bytes instead of {self.size}"
            if hashed and sha256_of(path) != self.sha256:
                return "has changed: its SHA-256 is not the one in the manifest"
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        return None


@dataclass(frozen=True)
class Manifest:
    source: Source
    options: dict[str, Any]
    tools: dict[str, str]
    files: dict[str, Entry] = field(default_factory=dict)

    def to_json(self) -> str:
        content = asdict(replace(self, files=dict(sorted(self.files.items())))) | {"source": self.source.to_data()}
        return json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **content}, indent=1) + "\n"

    def changed(self, added: dict[str, Entry], removed: Iterable[str] = ()) -> Manifest:
        gone = set(removed)
        return replace(self, files={name: entry for name, entry in self.files.items() if name not in gone} | added)

    def listed(self, prefix: str = "") -> list[str]:
        return sorted(name for name in self.files if is_under(name, prefix))

    def under(self, *prefixes: str) -> dict[str, Entry]:
        return {name: entry for name, entry in self.files.items() if is_under(name, *prefixes)}

    def engine_keys(self) -> list[str]:
        return sorted({name.split("/")[1] for name in self.listed("engines") if name.count("/") > 1})

    def content_digest(self) -> str:
        """One SHA-256 over the source, the options and every file outside engines/ and reports/."""
        files = {name: asdict(entry) for name, entry in self.files.items() if not is_under(name, *MACHINE_FOLDERS)}
        content = {"source": self.source.to_data(), "options": self.options, "files": files}
        return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode("ascii")).hexdigest()


def tool_versions() -> dict[str, str]:
    """The versions of the packages that make a bundle."""
    return {name: next((found.version for found in metadata.distributions(name=name)), "unknown") for name in TOOLS}


def is_under(relative: str, *prefixes: str) -> bool:
    """Whether `relative` is one of the prefixes or lies in that folder. The empty prefix is the whole bundle."""
    return any(not prefix or f"{relative}/".startswith(prefix.rstrip("/") + "/") for prefix in prefixes)


def check_relative(relative: str, where: object) -> None:
    parts = relative.split("/")
    if UNSAFE_CHARACTERS.search(relative) or {"", ".", ".."} & set(parts) or parts[0].lower() in RESERVED:
        raise CosyExportError(
            f"{where}: the path {relative!r} leaves the bundle or is reserved. Do not use this bundle; export it again."
        )


def locate(root: Path, relative: str) -> Path:
    """The place of a file in a bundle. The file may be a link, as in a Hub snapshot; its folders may not."""
    check_relative(relative, root)
    relative = os.fsdecode(relative.encode("utf-8", "surrogateescape"))  # Triton's Python takes file names as ASCII
    for folder in PurePosixPath(relative).parents[:-1]:
        if (root / folder).is_symlink():
            raise CosyExportError(
                f"{root / folder} is a symbolic link, so {relative} leaves the bundle. Put the real folder there."
            )
    return root / relative


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    try:
        return parse_manifest(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        cause = f"it has no {MANIFEST}" if root.is_dir() else "there is no such folder"
        raise NotABundleError(f"{root} is not a bundle: {cause}. Make one with `cosyexport all -o FOLDER`.") from None
    except OSError as error:
        raise CosyExportError(f"Cannot read {path}: {error.strerror}. Check its permissions and the disk.") from error


def parse_manifest(content: bytes, where: object) -> Manifest:
    try:
        manifest = _from_data(json.loads(content), where)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise CosyExportError(f"{where} is malformed: {error}. Export, pull or copy the bundle again.") from error
    for relative in manifest.files:
        check_relative(relative, where)
        if any(str(folder) in manifest.files for folder in PurePosixPath(relative).parents):
            raise CosyExportError(f"{where} is malformed: {relative!r} lies inside a file. Export the bundle again.")
    return manifest


def _from_data(data: Any, where: object) -> Manifest:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise NotABundleError(f"{where} is not the manifest of a cosyexport bundle. Name a bundle's folder.")
    version = msgspec.convert(data, _Header).format_version
    if version > FORMAT_VERSION:
        raise CosyExportError(
            f"{where} has format version {version}, and this cosyexport reads up to {FORMAT_VERSION}. "
            "Upgrade cosyexport."
        )
    manifest = msgspec.convert(data, Manifest)
    if "files" not in data or "hashes" not in data["source"]:  # their defaults are for a bundle in the making
        raise ValueError("it lacks `files` or `source.hashes`")
    return manifest
