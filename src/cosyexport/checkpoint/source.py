"""Open a checkpoint: a folder, a repository's id or the demo, with any network swapped for a fine-tuned file."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.checkpoint.config.read import read_dims
from cosyexport.checkpoint.families import (
    CONFIG_NAMES,
    FAMILIES,
    NAMED_VOICES,
    NETWORKS,
    NEWEST,
    QWEN_CONFIG,
    SPEAKER_ENCODER,
    STOCK_ESTIMATOR,
    TOKENIZER_FILES,
    TOKENIZER_FOLDER,
    Family,
    family_of,
)
from cosyexport.checkpoint.hub.ids import HUB_ID, is_hub_id
from cosyexport.checkpoint.hub.modelscope import ModelScopeSnapshot
from cosyexport.checkpoint.hub.snapshot import Snapshot, find_snapshot
from cosyexport.checkpoint.integrity import check_onnx, check_tokenizer
from cosyexport.checkpoint.standin.write import write_standin
from cosyexport.checkpoint.tensor_files import check_tensor_file
from cosyexport.checkpoint.weights import read_network
from cosyexport.errors import CosyExportError
from cosyexport.files import sha256_of
from cosyexport.progress import bar

DEFAULT_MODEL = NEWEST.release
DEMO = "demo"
HUGGING_FACE = "huggingface"
MODELSCOPE = "modelscope"
REPO_FILE = re.compile(r"\w[^/]*(?:/\w[^/]*)*")
DEEPSPEED_WEIGHTS = "mp_rank_00_model_states.pt"


@dataclass(eq=False)
class Checkpoint:
    name: str  # the Hub id, "ID (ModelScope)", "demo" or the folder's base name
    folder: Path
    dims: ModelDims
    files: dict[str, Path]  # every file that is used, by its name in a release
    revision: str | None = None  # the Hub's commit, or ModelScope's revision
    is_hub_id: bool = False  # whether `name` is a repository on the Hugging Face Hub
    _hashes: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder / TOKENIZER_FOLDER

    @property
    def speaker_encoder(self) -> Path:
        return self.files[SPEAKER_ENCODER]

    @property
    def speech_tokenizer(self) -> Path:
        return self.files[FAMILIES[self.dims.family].speech_tokenizer]

    @property
    def named_voices(self) -> Path | None:
        return self.files.get(NAMED_VOICES)

    @property
    def stock_estimator(self) -> Path | None:
        """The release's own ONNX export of the estimator, where the folder has it. It is not checked."""
        path = self.folder / STOCK_ESTIMATOR
        return path if path.is_file() else None

    def path(self, network: str) -> Path:
        return self.files[f"{network}.pt"]

    def weights(self, network: str) -> dict[str, Tensor]:
        """Read and check "llm", "flow" or "hift" anew: nothing is kept in memory."""
        return read_network(self.path(network), network, self.dims)

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of every file that is used. A swapped network has the name of the file that it replaces."""
        if not self._hashes:
            names = bar(sorted(self.files), "Hashing", unit="file")
            self._hashes = {name: sha256_of(self.files[name]) for name in names}
        return dict(self._hashes)


def open_checkpoint(
    model: str | Path,
    *,
    revision: str | None = None,
    source: str = HUGGING_FACE,
    llm: str | Path | None = None,
    flow: str | Path | None = None,
    hift: str | Path | None = None,
) -> Checkpoint:
    """Find or download `model`, read its config, and check that each of its files is there and whole."""
    swaps = {network: str(file) for network, file in zip(NETWORKS, (llm, flow, hift), strict=True) if file is not None}
    if is_hub_id(model, revision, expected=model == DEFAULT_MODEL or source == MODELSCOPE):
        return _open_repository(str(model), revision, source, swaps)
    if model == DEMO and not any(os.path.lexists(f"{DEMO}/{config}") for config in CONFIG_NAMES.values()):
        return _open_demo(swaps)
    folder = _local_folder(model)
    return _open_folder(folder.name, folder, swaps)


def _absolute(path: str | Path) -> Path:
    """Links are kept: in a Hub snapshot they lead to files without names."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _local_folder(model: str | Path) -> Path:
    folder = _absolute(model)
    if not str(model) or not os.path.lexists(folder):
        is_ambiguous = isinstance(model, str) and HUB_ID.fullmatch(model)
        hint = " If it is a Hugging Face id, add --revision main." if is_ambiguous else ""
        raise CosyExportError(
            f"The folder {str(model)!r} does not exist. "
            f"Give a checkpoint's folder, a Hugging Face id such as {DEFAULT_MODEL}, or `{DEMO}`.{hint}"
        )
    return folder


def _open_demo(swaps: dict[str, str]) -> Checkpoint:
    try:
        scratch = Path(tempfile.mkdtemp(prefix="cosyexport-"))
    except OSError as error:
        raise CosyExportError(f"No folder can be made for the demo: {error}. Point TMPDIR at free space.") from None
    try:
        write_standin(scratch / DEMO)
        checkpoint = _open_folder(DEMO, scratch / DEMO, swaps)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    weakref.finalize(checkpoint, shutil.rmtree, scratch, ignore_errors=True)
    return checkpoint


def _open_repository(repo: str, revision: str | None, source: str, swaps: dict[str, str]) -> Checkpoint:
    remote = _swaps_to_fetch(swaps)
    snapshot = ModelScopeSnapshot(repo, revision) if source == MODELSCOPE else _find_on_hub(repo, revision)
    family = family_of(snapshot.sizes, repo)
    swapped = {f"{network}.pt" for network in swaps}
    names = [name for name in _standard_files(family, snapshot.sizes) if name not in swapped]
    for network, file in remote.items():
        if file not in snapshot.sizes and not snapshot.outage:
            raise _no_such_swap(network, file, repo)
    names += remote.values()
    _require(snapshot, names)
    configs = [family.config, QWEN_CONFIG]
    read_dims(snapshot.fetch(configs), family)  # refuse a config before gigabytes are fetched
    folder = snapshot.fetch(name for name in names if name not in configs)
    if isinstance(snapshot, ModelScopeSnapshot):
        return replace(_open_folder(f"{repo} (ModelScope)", folder, swaps), revision=snapshot.revision)
    snapshot.remember()
    return replace(_open_folder(repo, folder, swaps), revision=snapshot.commit, is_hub_id=True)


def _require(snapshot: Snapshot | ModelScopeSnapshot, names: list[str]) -> None:
    if not (missing := ", ".join(name for name in names if name not in snapshot.sizes)):
        return
    if snapshot.outage:
        raise CosyExportError(f"{snapshot.outage} The cache lacks {missing}.")
    raise CosyExportError(
        f"{snapshot.repo} at {snapshot.revision} is missing {missing}. Give a whole checkpoint, or another --revision."
    )


def _find_on_hub(repo: str, revision: str | None) -> Snapshot:
    try:
        return find_snapshot(repo, revision)
    except CosyExportError as error:
        if repo == DEFAULT_MODEL or revision:
            raise
        raise CosyExportError(
            f"The folder {repo!r} does not exist, so it was taken for a Hugging Face id. {error}"
        ) from None


def _swaps_to_fetch(swaps: dict[str, str]) -> dict[str, str]:
    """Those that must be files of the repository. The others are checked at once."""
    remote = {}
    for network, file in swaps.items():
        if path := _local_swap(file):
            check_tensor_file(path)
        elif REPO_FILE.fullmatch(file):
            remote[network] = file
        else:
            raise CosyExportError(f"--{network} {file}: the file is missing. Check its path.")
    return remote


def _open_folder(name: str, folder: Path, swaps: dict[str, str]) -> Checkpoint:
    present = _list_folder(folder)
    family = family_of(present, str(folder))
    dims = read_dims(folder, family)
    files = {file: folder / file for file in _standard_files(family, present)}
    files |= {f"{network}.pt": _swapped_file(network, file, folder) for network, file in swaps.items()}
    _check_files(files)
    return Checkpoint(name, folder, dims, files)


def _list_folder(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except NotADirectoryError:
        raise CosyExportError(
            f"{folder} is a file. Give the checkpoint's folder, and a fine-tuned file with --llm, --flow or --hift."
        ) from None
    except OSError as error:
        raise CosyExportError(f"{folder} cannot be read: {error.strerror}. Check the path and permissions.") from None


def _standard_files(family: Family, present: Collection[str]) -> list[str]:
    """The files that are used, the small ones first."""
    voices = [NAMED_VOICES] if NAMED_VOICES in present else []
    networks = [f"{network}.pt" for network in reversed(NETWORKS)]
    return [family.config, QWEN_CONFIG, *TOKENIZER_FILES, *voices, SPEAKER_ENCODER, family.speech_tokenizer, *networks]


def _local_swap(file: str) -> Path | None:
    path = _absolute(file)
    if os.path.lexists(path / DEEPSPEED_WEIGHTS):
        return path / DEEPSPEED_WEIGHTS
    return path if os.path.lexists(path) else None


def _swapped_file(network: str, file: str, folder: Path) -> Path:
    """A path of its own wins over a file of the checkpoint."""
    if path := _local_swap(file) or _local_swap(str(folder / file)):
        return path
    raise _no_such_swap(network, file, str(folder))


def _no_such_swap(network: str, file: str, model: str) -> CosyExportError:
    return CosyExportError(f"--{network} {file}: the file is missing, both here and in {model}. Check its path.")


def _check_files(files: dict[str, Path]) -> None:
    for name, path in files.items():
        if name.endswith(".pt"):
            check_tensor_file(path)
        elif name.endswith(".onnx"):
            check_onnx(path)
    check_tokenizer(*(files[name] for name in TOKENIZER_FILES))
