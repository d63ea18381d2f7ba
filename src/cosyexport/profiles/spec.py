"""The vocabulary in which graphs are declared."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cosyexport.errors import CosyExportError
from cosyexport.profiles.rungs import Float, Rung

Sizes = Mapping[str, int]  # a size for each dynamic axis


class Axis(NamedTuple):
    """A dynamic axis, or a fixed multiple of one."""

    name: str
    times: int = 1

    @property
    def label(self) -> str:
        return self.name if self.times == 1 else f"{self.name}_x{self.times}"


class Range(NamedTuple):
    minimum: int
    optimum: int
    maximum: int


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int | Axis, ...]
    dtype: Float | Literal["int32", "rung"] = "float32"  # "rung": the type in which the graph computes

    def sized(self, sizes: Sizes) -> tuple[int, ...]:
        """Its shape when the dynamic axes have these sizes."""
        shape = []
        for axis in self.shape:
            if isinstance(axis, Axis):
                shape.append(sizes[axis.name] * axis.times)
            else:
                shape.append(axis)
        return tuple(shape)

    @property
    def dynamic_axes(self) -> dict[int, Axis]:
        """Its dynamic axes, by their place in its shape."""
        return {place: axis for place, axis in enumerate(self.shape) if isinstance(axis, Axis)}


@dataclass(frozen=True)
class Profile:
    """A TensorRT optimisation profile: the range of each dynamic axis."""

    name: str
    ranges: Mapping[str, Range]

    def holds(self, sizes: Sizes) -> bool:
        return all(span.minimum <= sizes[axis] <= span.maximum for axis, span in self.ranges.items())

    def corners(self) -> list[dict[str, int]]:
        """The minimum, optimum and maximum sizes."""
        by_corner = zip(*self.ranges.values(), strict=True)
        return [dict(zip(self.ranges, sizes, strict=True)) for sizes in by_corner]


@dataclass(frozen=True)
class Memory:
    """What it takes to export, build and check a graph. It decides how many jobs run at once."""

    weight_copies: float = 0.0  # of its network's file
    on_cpu_gb: float = 0.0  # more where it runs on the CPU
    compiling_gb: float = 0.0  # more where kernels are compiled for each of its shapes

    def gigabytes(self, weights_gb: float, on_cpu: bool = False, compiling: bool = False) -> float:
        return max(self.weight_copies * weights_gb, 0.5) + on_cpu * self.on_cpu_gb + compiling * self.compiling_gb


@dataclass(frozen=True)
class GraphSpec:
    """Declares a graph. The exporter, the builders, the validators and the runtime all read it."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    ladder: tuple[Rung, ...]
    quantity: str  # what it computes, which decides its tolerance
    network: str  # the module of the reference that it stands for
    weights: str  # the checkpoint's file that holds that module: "llm", "flow" or "hift"
    # The runtime pads each axis to one of these sizes, so that it meets few shapes: each is compiled and recorded once.
    buckets: Mapping[str, tuple[int, ...]]
    stage: Literal["talker", "flow", "vocoder"] = "flow"  # the three run side by side, each on its own stream
    blamed_for: tuple[str, ...] = ()  # outputs of the whole pipeline whose error it makes
    memory: Memory = Memory()
    blocks: tuple[str, ...] = ()  # modules of that network whose outputs keep their names in the graph
    fused_attention: bool = False  # whether an engine may keep its fp16 scores in float32, inside one kernel
    specialized: bool = False  # whether kernels compiled for one shape pay for their compilation
    has_few_rows: bool = False  # whether its products mostly have too few rows to fill a card
    refittable: bool = False  # whether fine-tunes replace its weights so often that its plan should take new ones

    def rung(self, name: str) -> Rung:
        return next(rung for rung in self.ladder if rung.name == name)

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The dynamic sizes of a call with inputs of these shapes."""
        sizes: dict[str, int] = {}
        for tensor in self.inputs:
            for axis, size in zip(tensor.shape, shapes[tensor.name], strict=True):
                if isinstance(axis, Axis):
                    sizes.setdefault(axis.name, size // axis.times)
            if tensor.sized(sizes) != tuple(shapes[tensor.name]):
                raise ValueError(f"{self.name}: {tensor.name} is {shapes[tensor.name]}, not {tensor.sized(sizes)}")
        return sizes

    def profile_index(self, sizes: Sizes) -> int:
        for index, profile in enumerate(self.profiles):
            if profile.holds(sizes):
                return index
        raise ValueError(f"{self.name}: no profile holds {dict(sizes)}")

    def longest(self, axis: str) -> int:
        return max(profile.ranges[axis].maximum for profile in self.profiles)

    def fit(self, **sizes: int) -> dict[str, int] | None:
        """The smallest padded sizes that hold these, or None if no profile does."""
        for profile in self.profiles:
            if all(sizes[axis] <= span.maximum for axis, span in profile.ranges.items()):
                return {axis: self._rounded_up(profile, axis, sizes[axis]) for axis in profile.ranges}
        return None

    def padded(self, **sizes: int) -> dict[str, int]:
        """`fit` sizes that are known to have a profile."""
        fitted = self.fit(**sizes)
        if fitted is None:
            raise ValueError(f"{self.name}: no profile holds {sizes}")
        return fitted

    def padded_shapes(self) -> list[dict[str, int]]:
        """Every set of sizes that `fit` can return."""
        shapes = []
        for profile in self.profiles:
            buckets = [self._buckets_within(profile, axis) for axis in profile.ranges]
            for sizes in itertools.product(*buckets):
                shapes.append(dict(zip(profile.ranges, sizes, strict=True)))
        return shapes

    def largest_first(self) -> list[dict[str, int]]:
        """The padded shapes by their large tensors' size, so that later ones mostly fit in the memory of earlier."""
        large = [tensor for tensor in (*self.inputs, *self.outputs) if len(tensor.dynamic_axes) > 1]

        def values(sizes: Sizes) -> int:
            return sum(math.prod(tensor.sized(sizes)) for tensor in large)

        return sorted(self.padded_shapes(), key=lambda sizes: (-values(sizes), sizes["rows"]))

    def _rounded_up(self, profile: Profile, axis: str, size: int) -> int:
        buckets = self._buckets_within(profile, axis)
        return buckets[bisect.bisect_left(buckets, size)]

    def _buckets_within(self, profile: Profile, axis: str) -> list[int]:
        """The axis's padded sizes in this profile, in rising order. Its maximum is always one."""
        span = profile.ranges[axis]
        smaller = [size for size in self.buckets[axis] if span.minimum <= size < span.maximum]
        return [*smaller, span.maximum]

    @property
    def profile_hash(self) -> str:
        ranges = [profile.ranges for profile in self.profiles]
        return hashlib.sha256(json.dumps(ranges, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Limits:
    """The largest inputs that a bundle's engines are built for."""

    max_frames: int = 3000  # of one flow window, the prompt included
    max_batch: int = 16  # requests
    max_context: int = 8192  # talker positions: text, prompt speech and new speech

    def __post_init__(self) -> None:
        for name, low, high in (("max_frames", 16, 15000), ("max_batch", 1, 256), ("max_context", 128, 32768)):
            if not low <= getattr(self, name) <= high:
                option = "--" + name.replace("_", "-")
                raise CosyExportError(f"{option} is {getattr(self, name)}: give a value from {low} to {high}.")
