"""How large the reference's activations get. That decides which forms of a graph fp16 can hold."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cosyexport.models.layers import Attend
from cosyexport.profiles.rungs import FP16_MAX

_QUERIES_AT_ONCE = 256


@dataclass
class Peaks:
    """The largest magnitude seen at `<module>:in` and `:out` of each product, at `:scores`, and at `<block>:stream`."""

    values: dict[str, float] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        return self.values[name]

    def within(self, module: str) -> Peaks:
        prefix = module + "."
        return Peaks({name.removeprefix(prefix): peak for name, peak in self.values.items() if name.startswith(prefix)})

    def largest(self, *kinds: str) -> float:
        return max((peak for name, peak in self.values.items() if name.rpartition(":")[2] in kinds), default=0.0)

    @property
    def hot(self) -> bool:
        """Whether a network run wholly in fp16 would overflow; a norm squares the residual stream."""
        return max(self.largest("in", "out", "scores"), self.largest("stream") ** 2) > FP16_MAX

    @contextmanager
    def measuring(self, network: nn.Module, prefix: str) -> Iterator[None]:
        """Observe the network's calls. Their peaks count from the block's end, so that none has to wait for a GPU."""
        seen: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for name, module in network.named_modules(prefix=prefix):
                hooks.enter_context(module.register_forward_hook(partial(_observe, seen, name)))
            yield
        if not seen:
            return
        peaks = torch.stack(list(seen.values())).nan_to_num(math.inf, math.inf)
        for place, peak in zip(seen, peaks.tolist(), strict=True):
            self.values[place] = max(self.values.get(place, 0.0), peak)


def _observe(seen: dict[str, Tensor], name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
    if isinstance(module, nn.Linear | nn.Conv1d | nn.ConvTranspose1d):
        _raise(seen, f"{name}:in", inputs[0])
        _raise(seen, f"{name}:out", output)
    elif isinstance(module, Attend):
        queries, keys = inputs[:2]
        for some in queries.split(_QUERIES_AT_ONCE, dim=2):
            _raise(seen, f"{name}:scores", some @ keys.mT * keys.shape[-1] ** -0.5)
    elif name.split(".")[-2:-1] == ["blocks"]:
        _raise(seen, f"{name}:stream", output[0] if isinstance(output, tuple) else output)


def _raise(seen: dict[str, Tensor], place: str, tensor: Tensor) -> None:
    peak = tensor.detach().abs().max()
    seen[place] = seen.get(place, peak).maximum(peak)
