"""Which library runs the graphs, on which device."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import torch

from cosyexport.engines import onnx_runtime
from cosyexport.engines.onnx_runtime import OnnxRunner
from cosyexport.engines.runner import Runner
from cosyexport.engines.tensorrt import build as trt_build
from cosyexport.engines.tensorrt.runner import TrtRunner
from cosyexport.errors import CosyExportError
from cosyexport.profiles.rungs import Rung
from cosyexport.profiles.spec import GraphSpec
from cosyexport.progress import log

CPU = torch.device("cpu")
NAMES = "auto", "tensorrt", "onnxruntime"


@dataclass(frozen=True)
class Backend:
    """ONNX Runtime, which runs a graph as it is."""

    device: torch.device
    builds_plans = False

    @property
    def name(self) -> str:
        return "onnxruntime" if self.device == CPU else "onnxruntime-cuda"

    @property
    def library(self) -> str:
        return f"ONNX Runtime {onnxruntime.__version__}"

    @property
    def device_name(self) -> str:
        return "CPU" if self.device == CPU else torch.cuda.get_device_name(self.device)

    @property
    def rounds_to_tf32(self) -> bool:
        return False

    @property
    def specializes(self) -> bool:
        """Whether it can compile kernels for each shape as it meets it."""
        return False

    @property
    def varies_by_shape(self) -> bool:
        """On a GPU each shape may get other kernels, or none, so parity tries all that the runtime uses."""
        return self.builds_plans or self.device != CPU

    @property
    def rows_are_alike(self) -> bool:
        """Whether, at one shape, a row's result is the same bit for bit wherever it lies in the batch."""
        return self.builds_plans or self.device == CPU

    @property
    def key(self) -> str:
        """Its folder in a bundle's `engines/`. Plans and verdicts hold for one key alone."""
        return re.sub(r"[^a-z0-9.]+", "-", f"{self.device_name} {self.library}".lower()).strip("-")

    def build(self, spec: GraphSpec, graph: Path, plan: Path) -> None:
        raise NotImplementedError

    def open(self, spec: GraphSpec, rung: Rung, file: Path, kernels: Path | None = None) -> Runner:
        """`file` is the plan where the back end builds one, and otherwise the graph."""
        return OnnxRunner(spec, rung, file, self.device)

    def __str__(self) -> str:
        return f"{self.library} on {'the CPU' if self.device == CPU else self.device_name}"


class TensorRt(Backend):
    builds_plans = True

    @property
    def name(self) -> str:
        return "tensorrt"

    @property
    def library(self) -> str:
        return trt_build.library_name()

    @property
    def rounds_to_tf32(self) -> bool:
        return trt_build.is_rtx()  # it ignores the builder's flag

    @property
    def specializes(self) -> bool:
        return trt_build.is_rtx()

    def build(self, spec: GraphSpec, graph: Path, plan: Path) -> None:
        with torch.cuda.device(self.device):
            trt_build.build_plan(spec, graph, plan)

    def open(self, spec: GraphSpec, rung: Rung, file: Path, kernels: Path | None = None) -> Runner:
        return TrtRunner(spec, rung, file, self.device, kernels)


def has_driver() -> bool:
    """Whether there is an NVIDIA driver with a GPU, whatever PyTorch was built for."""
    for library in ("libcuda.so.1", "nvcuda.dll"):
        try:
            return ctypes.CDLL(library).cuInit(0) == 0
        except OSError:
            continue
    return False


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if has_driver():
        return f"PyTorch {torch.__version__} cannot use this machine's GPU. Install a CUDA build of PyTorch."
    return "No NVIDIA driver or GPU was found. Install the driver (in a container, pass --gpus all)."


def why_no_tensorrt() -> str | None:
    missing = (
        None if trt_build.installed_package() else "TensorRT is not installed. Install the extra `tensorrt` or `rtx`."
    )
    return why_no_gpu() or missing


def available_backends(name: str = "auto", device: str | torch.device | None = None) -> list[Backend]:
    """The back ends that match and can run, the fastest first. There is at least one."""
    if name not in NAMES:
        raise CosyExportError(f"There is no back end {name!r}. Choose {', '.join(NAMES)}.")
    if name == "tensorrt" and (reason := why_no_tensorrt()):
        raise CosyExportError(f"--backend tensorrt cannot run. {reason} Or use --backend onnxruntime.")
    gpu = chosen_gpu(device)
    backends: list[Backend] = []
    if gpu is not None and name != "onnxruntime" and not why_no_tensorrt():
        backends.append(TensorRt(gpu))
    if gpu is not None and name != "tensorrt" and onnx_runtime.has_cuda():
        backends.append(Backend(gpu))
    if name != "tensorrt" and (device is None or gpu is None):
        if not backends and device is None and has_driver():
            log.warning("Running on the CPU although there is a GPU. %s", why_no_gpu() or _NO_GPU_LIBRARY)
        backends.append(Backend(CPU))
    if not backends:
        raise CosyExportError(f"Nothing can run on {device}. {_NO_GPU_LIBRARY if gpu else 'TensorRT needs a GPU.'}")
    return backends


_NO_GPU_LIBRARY = "For the GPU, install the extra `tensorrt` or `rtx`, or for ONNX Runtime `onnxruntime-gpu`."


def chosen_gpu(device: str | torch.device | None) -> torch.device | None:
    """The GPU to use, if any."""
    if device is None:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d{1,3}))?", str(device))):
        raise CosyExportError(f"There is no device {device!r}. Give cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return None
    if reason := why_no_gpu():
        raise CosyExportError(f"The device {device} cannot be used. {reason}")
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= torch.cuda.device_count():
        raise CosyExportError(f"There is no device {device}. Give cuda:0 to cuda:{torch.cuda.device_count() - 1}.")
    return torch.device("cuda", index)
