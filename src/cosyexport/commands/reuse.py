"""An export into an existing bundle keeps what that bundle made from the same inputs with the same exporter."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from cosyexport.artifacts.contents import Contents, cases_file, weights_file
from cosyexport.artifacts.kinds.talker_folders import talker_parts
from cosyexport.artifacts.kinds.trtllm import TrtLlmEngine
from cosyexport.artifacts.registry import REGISTRY
from cosyexport.artifacts.verdict import read_verdict
from cosyexport.checkpoint.families import NETWORKS
from cosyexport.errors import CosyExportError
from cosyexport.profiles.estimator import PART as ESTIMATOR
from cosyexport.profiles.estimator import estimator_files
from cosyexport.profiles.prompt_encoders import PROMPT_ENCODERS, encoder_file
from cosyexport.progress import log
from cosyexport.runtime.voices.frontend import TOKENIZER
from cosyexport.validators.cases.store import PIPELINE


def open_previous(destination: Path) -> Contents | None:
    try:
        return Contents.open(destination)
    except CosyExportError:
        return None  # staging the new bundle says why, if the folder is in the way


def unchanged_networks(old: Contents | None, new: Contents, utterances_sha256: str) -> list[str]:
    """Those whose cases, and so their graphs, would be made from the same things as before."""
    with suppress(CosyExportError):  # what is damaged is made anew
        if old and old.bundle.manifest.tools == new.bundle.manifest.tools:
            same = [network for network in NETWORKS if _inputs(old, network) == _inputs(new, network)]
            return same if same and old.cases.utterances_sha256 == utterances_sha256 else []
    return []


def _inputs(contents: Contents, network: str) -> object:
    """Another network's weights are not among them: its outputs only supply speech to try this one on."""
    dims = contents.dims
    files = contents.bundle.manifest.files
    own = {"llm": (dims.talker, files.get(f"frontend/{TOKENIZER}")), "flow": dims.flow, "hift": dims.vocoder}
    options = contents.options
    with_runtime = "runtime" in options.parts
    return files.get(weights_file(network)), own[network], dims.mel, options.precision, options.limits, with_runtime


def keep_exports(old: Contents, new: Contents, networks: Collection[str]) -> None:
    """The graphs of those networks, and their files for other runtimes. Their cases have been kept already."""
    graphs = [name for name, spec in new.specs.items() if spec.weights in networks and not _has_failed(old, name)]
    kept = [name for name in graphs if _link(old, new, _under(old, f"graphs/{name}."))]
    parts = [ESTIMATOR] if "flow" in networks and ESTIMATOR in new.options.parts else []
    if "llm" in networks and old.options.talker_dtype == new.options.talker_dtype:
        parts += talker_parts(new)
    kept += [part for part in parts if _link(old, new, old.bundle.listed(part))]
    if kept:
        log.info("Unchanged, and kept with their cases: %s.", ", ".join(kept))


def keep_engines(old: Contents, new: Contents) -> None:
    """Every GPU's plans and verdicts of the files that are the same in both bundles, byte for byte."""
    graphs = [name for name in new.specs if _same_graph(old, new, name)]
    names = {*graphs, *(kernels.name for name in graphs if (kernels := REGISTRY[name].kernels))}
    names |= {name for name, spec in PROMPT_ENCODERS.items() if _same(old, new, f"frontend/{encoder_file(spec)}")}
    if graphs == list(new.specs) and _same(old, new, cases_file(PIPELINE)):
        names.add(PIPELINE)
    if _same(old, new, ESTIMATOR):
        names |= {file.label for file in estimator_files(new.options.precision)}
    if _same(old, new, TrtLlmEngine.name) and old.options.limits == new.options.limits:
        names.add(TrtLlmEngine.name)
    verdicts = [file for file in _verdict_files(old) if file.stem in names]
    if kept := {file.stem: None for file in verdicts if _link(old, new, _still_valid(old, new, file))}:
        log.info("Kept the plans and verdicts of %s.", ", ".join(kept))
    # What the builder has timed or compiled depends on a graph's shapes and not on its weights, so it still saves time.
    engines = (f"engines/{key}" for key in new.bundle.manifest.engine_keys())
    caches = [name for name in old.bundle.manifest.under(*engines) if name.endswith((".timing", ".kernels"))]
    _link(old, new, [name for name in caches if not new.bundle.has(name)])


def _still_valid(old: Contents, new: Contents, file: PurePosixPath) -> list[str]:
    """A verdict's file, and those that it speaks of."""
    verdict = read_verdict(old.bundle, str(file))
    if verdict is None or verdict.passed is False:
        return []
    if file.stem == TrtLlmEngine.name:
        return old.bundle.listed(str(file.parent))
    own = _under(old, f"{file.parent}/{file.stem}.")
    if (spec := new.specs.get(file.stem)) is None:
        return own if old.options.precision == new.options.precision else []
    rung = next((rung for rung in new.ladder(spec) if rung.name == verdict.rung), None)
    if rung is None or verdict.profile_sha256 != spec.profile_hash:
        return []
    # A lower rung keeps more of the weights' bits, so equal first rungs do not prove that it is current.
    if rung != new.ladder(spec)[0] and not _same(old, new, weights_file(spec.weights)):
        return []
    return own + old.graph_files(spec, rung)


def _verdict_files(old: Contents) -> list[PurePosixPath]:
    files = [name for name in old.bundle.listed("engines") if name.endswith(".json") and old.bundle.is_intact(name)]
    return [PurePosixPath(name) for name in files]


def _has_failed(old: Contents, graph: str) -> bool:
    verdicts = (read_verdict(old.bundle, str(file)) for file in _verdict_files(old) if file.stem == graph)
    return any(verdict and verdict.passed is False for verdict in verdicts)


def _same_graph(old: Contents, new: Contents, name: str) -> bool:
    spec = new.specs[name]
    first = new.graph_files(spec, new.ladder(spec)[0])
    return bool(first) and _same(old, new, *first)


def _same(old: Contents, new: Contents, *prefixes: str) -> bool:
    files = new.bundle.manifest.under(*prefixes)
    return bool(files) and files == old.bundle.manifest.under(*prefixes)


def _under(contents: Contents, start: str) -> list[str]:
    return [name for name in contents.bundle.listed() if name.startswith(start)]


def _link(old: Contents, new: Contents, files: Iterable[str]) -> bool:
    """All of the files, each checked by its hash, or none. Nothing is downloaded for it."""
    files = list(files)
    if not files or any(map(old.bundle.is_deferred, files)):
        return False
    try:
        old.bundle.check(files)
    except CosyExportError as error:
        log.info("This is made anew: %s", error)
        return False
    new.bundle.link_from(old.bundle, files)
    return True
