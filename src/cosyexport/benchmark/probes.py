"""What both benchmarks measure beside their loads: the estimator's step, memory, and the machine itself."""

from __future__ import annotations

import gc
import platform
import resource
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.kinds.kernels import triton_version
from cosyexport.artifacts.loading import Runtime
from cosyexport.bundle.manifest import tool_versions
from cosyexport.engines.backends import Backend
from cosyexport.engines.runner import Runner, own_stream
from cosyexport.runtime.cuda_graphs import CudaGraphs, release_cached_memory

ESTIMATOR_FRAMES = 500, 3000
RELEASED_FRONTEND_BYTES = 10**8  # a release's prompt encoders weigh far more, and a tiny stand-in's far less


def median_ms(work: Callable[[], object], repeats: int, warm_up: bool = True) -> float:
    if warm_up:
        work()
    # timeit would switch the garbage collector off, whose pauses a caller does see.
    return 1e3 * statistics.median(timeit.repeat(work, setup=gc.enable, repeat=repeats, number=1))


def estimator_steps_ms(runtime: Runtime, repeats: int) -> dict[str, float]:
    """One step of the flow's runner at each length that the bundle allows. No request may be running."""
    flow = runtime.pipeline.runners["flow"]
    lengths = [frames for frames in ESTIMATOR_FRAMES if frames <= flow.spec.longest("frames")]
    return {f"estimator_{frames}": _estimator_ms(flow, frames, repeats) for frames in lengths}


def _estimator_ms(runner: Runner, frames: int, repeats: int) -> float:
    """Time one request's step, unpadded, among others that follow each other as the solver's do."""
    steps = 10 if runner.device.type == "cuda" else 1
    sizes = {"rows": runner.spec.profiles[0].ranges["rows"].minimum, "frames": frames}
    with own_stream(runner.device):
        inputs = {tensor.name: torch.randn(tensor.sized(sizes), device=runner.device) for tensor in runner.spec.inputs}
        inputs |= {"visible": torch.full_like(inputs["visible"], frames).int(), "step": inputs["step"].zero_().int()}
        graphs = CudaGraphs(runner.capturable)

        def solve() -> None:
            for _ in range(steps):
                (velocity,) = graphs("step", lambda: (runner(inputs)["velocity"],))
            velocity.cpu()

        return median_ms(solve, repeats) / steps


def gpu_memory_gb(device: torch.device) -> float | None:
    """All that any process has in use on the card, with PyTorch's part at its peak."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return (total - free - torch.cuda.memory_reserved(device) + torch.cuda.max_memory_reserved(device)) / 1e9


def host_memory_gb() -> float:
    """The most memory that this process has had."""
    unit = 1 if platform.system() == "Darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def release_memory(device: torch.device) -> None:
    """Give back what PyTorch holds and nothing uses, so that the next measurement's peak is its own."""
    gc.collect()
    if device.type == "cuda":
        release_cached_memory()
        torch.cuda.reset_peak_memory_stats(device)


def describe_machine(backend: Backend) -> dict[str, Any]:
    versions = tool_versions() | {"python": platform.python_version(), "backend": backend.library}
    if backend.device.type == "cuda":
        versions["triton"] = triton_version()
    return {"device": backend.device_name, "versions": versions}


def describe_bundle(contents: Contents, runtime: Runtime) -> dict[str, Any]:
    model = {"source": contents.bundle.manifest.source.name, "passes": contents.dims.flow.passes}
    return {**model, **contents.options.to_json(), "rungs": runtime.precisions}


def has_released_size_encoders(contents: Contents) -> bool:
    """Whether the time for a new voice says anything about the released model."""
    return sum(entry.size for entry in contents.bundle.manifest.under("frontend").values()) > RELEASED_FRONTEND_BYTES
