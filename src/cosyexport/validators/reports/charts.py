"""The numbers behind the HTML report's charts. Positions are per cent of a chart's width or height."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cosyexport.models.peaks import Peaks
from cosyexport.profiles.rungs import FP16_MAX
from cosyexport.validators.checks import Check

SMALLEST_ERROR = 1e-8  # an exact result is drawn here
_BLOCK = re.compile(r".*?\.\d+(?=[.:])|[^:]*")  # a module's name up to its first index


@dataclass(frozen=True)
class LogScale:
    """From 10 ** low to 10 ** high."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Iterable[float]) -> LogScale:
        powers = [math.log10(min(max(value, SMALLEST_ERROR), 1 / SMALLEST_ERROR)) for value in values] or [0.0]
        return cls(math.floor(min(powers)), math.floor(max(powers) + 0.1) + 1)

    def __call__(self, value: float | None) -> float:
        """None, which is NaN or infinity, lies at the far end."""
        power = self.high if value is None else math.log10(max(value, 1e-30))
        return round(100 * min(max((power - self.low) / (self.high - self.low), 0), 1), 1)

    def ticks(self, most: int = 6) -> list[tuple[int, float]]:
        """Each power of ten, and its position."""
        stride = math.ceil((self.high - self.low + 1) / most)
        return [(power, self(10.0**power)) for power in range(self.low, self.high + 1, stride)]


def error_scale(checks: Iterable[Check]) -> LogScale:
    pairs = ((check.error, check.tolerance.limit) for check in checks if check.tolerance)
    return LogScale.around(value for pair in pairs for value in pair if value is not None)


@dataclass(frozen=True)
class LengthChart:
    graph: str
    checks: list[Check]
    x: LogScale
    y: LogScale

    @property
    def limits(self) -> set[tuple[str, float]]:
        return {(check.backend, check.tolerance.limit) for check in self.checks if check.tolerance}


def length_charts(checks: Sequence[Check]) -> list[LengthChart]:
    """One for each graph that was measured at several lengths."""
    graphs: dict[str, list[Check]] = defaultdict(list)
    for check in checks:
        if check.length and check.tolerance:
            graphs[check.graph].append(check)
    return [
        LengthChart(graph, own, LogScale.around(lengths), error_scale(own))
        for graph, own in graphs.items()
        if len(lengths := {check.length or 1 for check in own}) > 1
    ]


@dataclass(frozen=True)
class Headroom:
    block: str
    peak: float  # at the inputs and outputs of its products, and in its attention scores
    place: str
    stream: float | None  # the residual stream after it, which stays in float32

    @property
    def factor(self) -> float:
        return FP16_MAX / max(self.peak, 1e-30)


def headrooms(peaks: Peaks) -> list[Headroom]:
    """For the peaks of one network, in the order in which its blocks run."""
    blocks: dict[str, dict[str, float]] = defaultdict(dict)
    for place, peak in peaks.values.items():
        if not place.endswith(":stream") and (block := _BLOCK.match(place)):
            blocks[block[0]][place] = peak
    return [
        Headroom(block, max(own.values()), max(own, key=own.__getitem__), peaks.values.get(f"{block}:stream"))
        for block, own in blocks.items()
    ]
