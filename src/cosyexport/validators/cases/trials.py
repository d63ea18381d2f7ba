"""Calls to try a graph with, put together from its samples: at its limits, at odd lengths and in padded batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import Runner
from cosyexport.models.as_graphs import GraphFunction
from cosyexport.models.hift import noise_from_start
from cosyexport.models.reference import Reference
from cosyexport.profiles.graphs import ROWS
from cosyexport.profiles.spec import Axis, GraphSpec, Sizes, TensorSpec
from cosyexport.runtime.talker.model import Embeddings
from cosyexport.validators.cases.store import Sample

EVERY_SHAPE = "every runtime shape"
CORNERS = "minimum", "optimum", "maximum"
JUNK = 3  # fills the padding of inputs: a graph that reads it fails


@dataclass(frozen=True)
class Trial:
    name: str  # trials that share one make one row of the report
    sizes: Sizes
    length: int
    inputs: Mapping[str, Tensor]
    expected: Mapping[str, Tensor]  # NaN where there is only padding
    uncached: Trial | None = None  # where the reference cannot read the graph's cache: its first row's whole sequence

    def judged(self, spec: GraphSpec) -> list[TensorSpec]:
        """An output that has no expected value is checked through the later calls that read it."""
        return [output for output in spec.outputs if output.name in self.expected]


@dataclass(frozen=True)
class TrialSource:
    """What a graph's trials are put together from."""

    runner: Runner
    samples: Sequence[Sample]
    dims: ModelDims
    embeddings: Callable[[], Embeddings]  # the talker's, loaded when called
    every_shape: bool  # whether to add each shape that the runtime pads to


def call_reference(reference: Reference, function: GraphFunction, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """The reference's outputs for a trial's inputs, which are in the graph's order."""
    tensors = (tensor.to(reference.device) for tensor in inputs.values())
    return function(reference, *(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors))


def corner_sizes(spec: GraphSpec) -> Iterator[tuple[str, dict[str, int]]]:
    for profile in spec.profiles:
        for corner, sizes in zip(CORNERS, profile.corners(), strict=True):
            yield f"{profile.name} {corner}", sizes


def frame_trials(source: TrialSource) -> Iterator[Trial]:
    """For a graph whose axes are its rows and one length. Wide batches repeat a few of the reference's rows."""
    spec = source.runner.spec
    (axis,) = set(spec.profiles[0].ranges) - {"rows"}
    rows = [_Row(spec, axis, sample, source.dims, source.runner.device) for sample in source.samples]
    plain = sorted((row for row in rows if not row.label), key=lambda row: -row.length)
    alone = spec.profiles[0].ranges["rows"].minimum
    widest = spec.profiles[-1].ranges

    def trial(name: str, chosen: Sequence[_Row], count: int, length: int) -> Trial:
        batch = list(itertools.islice(itertools.cycle(chosen), count))
        sizes = {"rows": count, axis: length}
        inputs = {t.name: _stacked(t, batch, sizes, JUNK) for t in spec.inputs}
        return Trial(name, sizes, length, inputs, {t.name: _stacked(t, batch, sizes, math.nan) for t in spec.outputs})

    def of_length(length: int) -> list[_Row]:
        return [row for row in plain if row.length == length]

    def up_to(length: int) -> list[_Row]:
        return [row for row in plain if row.length <= length]

    for name, sizes in corner_sizes(spec):
        yield trial(name, of_length(sizes[axis]), sizes["rows"], sizes[axis])
    for length in sorted({row.length for row in plain if row.length % 2}):
        yield trial("odd length", of_length(length), alone, length)
    for label in dict.fromkeys(row.label for row in rows if row.label):
        chosen = [row for row in rows if row.label == label]
        yield trial(label, chosen, alone, chosen[0].length)
    length = min(widest[axis].maximum, 333)
    yield trial("padded batch", up_to(length - 1), widest["rows"].maximum, length)
    for sizes in spec.padded_shapes() if source.every_shape else ():
        yield trial(EVERY_SHAPE, up_to(sizes[axis])[:4], sizes["rows"], sizes[axis])


class _Row:
    def __init__(self, spec: GraphSpec, axis: str, sample: Sample, dims: ModelDims, device: torch.device) -> None:
        self.label = sample.label
        self.tensors = sample.on(device)
        self.length = self.tensors[spec.inputs[0].name].shape[spec.inputs[0].shape.index(Axis(axis))]
        if any(tensor.name == "noise" for tensor in spec.inputs):
            self.tensors["noise"] = noise_from_start(dims.vocoder, self.length).to(device)


def _stacked(tensor: TensorSpec, batch: Sequence[_Row], sizes: Sizes, padding: float) -> Tensor:
    first = batch[0].tensors[tensor.name]
    if ROWS not in tensor.shape:
        return first
    stacked = first.new_full(tensor.sized(sizes), padding)
    for n, row in enumerate(batch):
        value = row.tensors[tensor.name][0]
        stacked[n][tuple(slice(size) for size in value.shape)] = value
    return stacked
