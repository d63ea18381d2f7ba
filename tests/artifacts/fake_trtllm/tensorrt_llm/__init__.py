"""Stands in for TensorRT-LLM, and for its GPU, in the driver's process."""

import torch

__version__ = "1.2.1"

print(f"[TensorRT-LLM] TensorRT LLM version: {__version__}")
torch.cuda.get_device_name = lambda index: "NVIDIA H100 80GB HBM3"
