"""Keep the engines of the bundle that an export replaces, where they were built from the same graphs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path, PurePosixPath

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.graph import ladder_of, read_record
from cosyexport.artifacts.trtllm import PART as TRTLLM
from cosyexport.errors import CosyExportError


def carry_engines(previous: Path, new: Contents) -> None:
    with suppress(CosyExportError):  # what is absent or damaged is built anew
        old = Contents.open(previous)
        for name in old.bundle.listed("engines"):
            if name.endswith(".json") and not old.bundle.is_deferred(name):
                with suppress(CosyExportError):
                    new.bundle.link_from(old.bundle, _still_valid(old, new, name))


def _still_valid(old: Contents, new: Contents, record_file: str) -> list[str]:
    folder, graph = str(PurePosixPath(record_file).parent), PurePosixPath(record_file).stem
    if graph == TRTLLM:
        same = new.bundle.manifest.under(TRTLLM) == old.bundle.manifest.under(TRTLLM)
        return [folder] if same and old.options.limits == new.options.limits else []
    record, spec = read_record(old, record_file), new.specs.get(graph)
    if record is None or spec is None or record.passed is False or record.profile_sha256 != spec.profile_hash:
        return []
    ladder = ladder_of(new, spec)
    first = new.graph_files(spec, ladder[0])
    if not first or old.graph_files(spec, ladder[0]) != first or old.digest(first) != new.digest(first):
        return []
    if record.rung not in [rung.name for rung in ladder]:
        return []
    own = [name for name in old.bundle.listed(folder) if name.startswith(f"{folder}/{graph}.")]
    lower = [] if record.rung == ladder[0].name else old.graph_files(spec, spec.rung(record.rung))
    # A lower rung keeps more of the weights' bits, so equal first rungs do not prove that it is current.
    return own + lower if not lower or old.bundle.manifest.source.hashes == new.bundle.manifest.source.hashes else []
