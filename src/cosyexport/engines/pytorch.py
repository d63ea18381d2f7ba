"""The reference networks behind the Runner protocol, so that the runtime can run on them too."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cosyexport.engines.runner import bind
from cosyexport.profiles.rungs import FP32
from cosyexport.profiles.spec import GraphSpec


class TorchRunner:
    rung = FP32
    capturable = False

    def __init__(self, spec: GraphSpec, function: Callable[..., tuple[Tensor, ...]], device: torch.device) -> None:
        """`function` takes the graph's inputs in order, and returns its outputs in order."""
        self.spec = spec
        self.device = device
        self._function = function

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        _, ready, outputs = bind(self, inputs)
        return dict(zip(outputs, self._function(*ready.values()), strict=True))
