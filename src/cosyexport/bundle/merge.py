"""Which engines and graph rungs of one copy of an export still fit another copy."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from cosyexport.bundle.manifest import MACHINE_FOLDERS, Entry, Manifest, is_under

# These grow or change in a bundle's life (a new rung, voice or case) without making it another export.
GROWING_FOLDERS = (*MACHINE_FOLDERS, "graphs", "frontend", "cases")
Rungs = dict[tuple[str, str], dict[str, Entry]]
Verdicts = dict[str, dict[str, Any]]


def is_same_export(first: Manifest, second: Manifest) -> bool:
    """The same checkpoint, options and weights, and for each graph one rung with the same bytes in both.

    A graph that only one has does not count: `build` adds a later release's graphs to an older bundle.
    """
    ours = _rungs(first)
    theirs = _rungs(second)
    shared = {graph for graph, _ in ours} & {graph for graph, _ in theirs}
    agreed = {graph for (graph, rung), files in ours.items() if theirs.get((graph, rung)) == files}
    return _core(first) == _core(second) and agreed == shared


def additions(base: Manifest, other: Manifest, keys: Iterable[str], read: Callable[[str], bytes]) -> dict[str, Entry]:
    """The rungs that only `other` has, and its engines under `keys`, except those built from a rung that differs."""
    ours = _rungs(base)
    theirs = _rungs(other)
    files = {name: entry for rung in theirs.keys() - ours.keys() for name, entry in theirs[rung].items()}
    new_graphs = {graph for graph, _ in theirs} - {graph for graph, _ in ours}  # `build` adds them to an older bundle
    files |= other.under(*(f"cases/{graph}.safetensors" for graph in new_graphs))
    engines = other.under(*(f"engines/{key}" for key in keys))
    differing = {rung for rung in theirs.keys() & ours.keys() if theirs[rung] != ours[rung]}
    for relative, verdict in read_verdicts(engines if differing else (), read).items():
        if (verdict["graph"], str(verdict.get("rung"))) in differing:
            stale = relative.removesuffix("json")
            engines = {name: entry for name, entry in engines.items() if not name.startswith(stale)}
    return files | engines


def read_verdicts(relatives: Iterable[str], read: Callable[[str], bytes]) -> Verdicts:
    """The `engines/<key>/<graph>.json` among these files. TensorRT-LLM keeps other JSON there too."""
    verdicts = {}
    for relative in sorted(relatives):
        if is_under(relative, "engines") and relative.count("/") == 2 and relative.endswith(".json"):
            try:
                data = json.loads(read(relative))
            except ValueError:
                continue
            if isinstance(data, dict) and isinstance(data.get("graph"), str) and "passed" in data:
                verdicts[relative] = data
    return verdicts


def _core(manifest: Manifest) -> object:
    files = {name: entry for name, entry in manifest.files.items() if not is_under(name, *GROWING_FOLDERS)}
    return manifest.source.hashes, manifest.options, files


def _rungs(manifest: Manifest) -> Rungs:
    """graphs/<graph>.<rung>.onnx and the data beside it, by graph and rung."""
    rungs: Rungs = defaultdict(dict)
    for name, entry in manifest.under("graphs").items():
        graph, _, rung = name.removeprefix("graphs/").partition(".onnx")[0].partition(".")
        rungs[graph, rung][name] = entry
    return dict(rungs)
