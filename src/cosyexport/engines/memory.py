"""Memory between the stages of a command, each of which needs much of the GPU."""

from __future__ import annotations

import gc

import torch


def free_memory() -> None:
    """Give back what an earlier stage left. TensorRT cannot use what PyTorch keeps for later."""
    gc.collect()
    torch.cuda.empty_cache()
