"""The three networks of one checkpoint, each loaded when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.models.flow import Flow
from cosyexport.models.hift import HiFT
from cosyexport.models.talker import Talker


class Reference:
    def __init__(
        self, dims: ModelDims, weights: Callable[[str], Mapping[str, Tensor]], device: torch.device | str = "cpu"
    ) -> None:
        """`weights` gives the tensors of "llm", "flow" or "hift"."""
        self.dims = dims
        self.weights = weights
        self.device = torch.device(device)

    @cached_property
    def talker(self) -> Talker:
        return Talker.from_weights(self.dims.talker, self.weights("llm")).to(self.device)

    @cached_property
    def flow(self) -> Flow:
        return Flow.from_weights(self.dims, self.weights("flow")).to(self.device)

    @cached_property
    def hift(self) -> HiFT:
        return HiFT.from_weights(self.dims, self.weights("hift")).to(self.device)


@contextmanager
def true_float32() -> Iterator[None]:
    """Keep a GPU from rounding float32 products to TF32, which PyTorch allows in convolutions by default."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
