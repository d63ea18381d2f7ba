"""The parity cases as a bundle keeps them: inputs, and what the float32 reference made of them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from cosyexport.models.peaks import Peaks
from cosyexport.validators.cases.talker_run import TalkerCase

SCENES = "pipeline"


@dataclass(frozen=True)
class Sample:
    """One row of a graph's inputs and outputs, with no padding. Samples that have no label can share a batch."""

    tensors: Mapping[str, Tensor]
    label: str = ""


def write_cases(folder: Path, samples: Mapping[str, Sequence[Sample]], peaks: Peaks) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for graph, some in samples.items():
        tensors = {f"{n}/{k}": v.cpu().contiguous().clone() for n, s in enumerate(some) for k, v in s.tensors.items()}
        save_file(tensors, folder / f"{graph}.safetensors")
    index = {
        "labels": {graph: [sample.label for sample in some] for graph, some in samples.items()},
        "peaks": peaks.values,
    }
    (folder / "index.json").write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")


class Cases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = json.loads((folder / "index.json").read_bytes())

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(self._index["peaks"])

    def samples(self, graph: str) -> list[Sample]:
        tensors: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(self._folder / f"{graph}.safetensors").items():
            number, name = key.split("/")
            tensors[int(number)][name] = tensor
        return [Sample(tensors[n], label) for n, label in enumerate(self._index["labels"][graph])]

    def talker_cases(self, longest: int) -> list[TalkerCase]:
        """The talker's sequences, cut after their last checked step within `longest` positions."""
        cases = []
        for sample in self.samples("talker"):
            ids, steps, logits = (sample.tensors[name] for name in ("ids", "steps", "logits"))
            if (kept := steps < longest).any():
                cases.append(TalkerCase(sample.label, ids[: steps[kept].max() + 1], steps[kept], logits[kept]))
        return cases
