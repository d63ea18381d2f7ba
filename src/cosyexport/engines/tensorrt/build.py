"""Find TensorRT (10, 11 or RTX) and build plans with it, through Polygraphy."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from cosyexport.engines.runner import engine_failure
from cosyexport.errors import CosyExportError
from cosyexport.profiles.rungs import Capability
from cosyexport.profiles.spec import Axis, GraphSpec

RTX_SWITCH = "POLYGRAPHY_USE_TENSORRT_RTX"


def installed_package() -> str | None:
    """With both installed, classic TensorRT is taken unless Polygraphy's own switch asks for RTX."""
    order = ["tensorrt", "tensorrt_rtx"]
    if os.environ.get(RTX_SWITCH, "0") != "0":
        order.reverse()
    return next((name for name in order if importlib.util.find_spec(name)), None)


@functools.cache
def tensorrt() -> ModuleType:
    package = installed_package()
    if package is None:
        raise CosyExportError("TensorRT is not installed. Install the extra `tensorrt` or `rtx`.")
    try:
        module = importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise CosyExportError(f"{package} is installed but does not load ({error}). Install it again.") from error
    if package == "tensorrt" and int(module.__version__.split(".")[0]) < 10:
        raise CosyExportError(f"TensorRT {module.__version__} is too old. Install TensorRT 10 or 11.")
    from polygraphy import config

    config.USE_TENSORRT_RTX = package == "tensorrt_rtx"
    return module


def is_rtx() -> bool:
    return tensorrt().__name__ == "tensorrt_rtx"


def fuses_upcast_attention() -> bool:
    """TensorRT 11.3 makes float32 casts around fp16 attention into one kernel that accumulates in float32."""
    return not is_rtx() and tuple(map(int, tensorrt().__version__.split(".")[:2])) >= (11, 3)


def library_name() -> str:
    return f"TensorRT{'-RTX' if is_rtx() else ''} {tensorrt().__version__}"


@functools.cache
def logger() -> Any:
    """TensorRT's one logger. It prints nothing, and keeps errors to explain the failure that follows them."""
    trt = tensorrt()

    class ErrorKeeper(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors = [*self.errors[-2:], message.strip()[:400]]

    from polygraphy.backend.trt import util

    util.TRT_LOGGER = ErrorKeeper()
    return util.TRT_LOGGER


def failure(what: str, fallback: str = "it gave no reason") -> CosyExportError:
    errors, logger().errors = logger().errors, []
    return engine_failure(f"{library_name()} could not {what}: {' '.join(errors) or fallback}")


def build_plan(spec: GraphSpec, graph: Path, plan: Path, *, card: Capability | None = None) -> None:
    """Strongly typed on every version, so that precision is the graph's own; TF32 is off where that is honoured.

    It is for the current GPU. Given `card`, RTX builds for that one instead, and needs no GPU.
    """
    trt = tensorrt()
    logger().errors = []
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    profiles = []
    for profile in spec.profiles:
        profiles.append(polygraphy.Profile())
        for tensor in spec.inputs:
            if any(isinstance(size, Axis) for size in tensor.shape):
                profiles[-1].add(tensor.name, *(tensor.sized(sizes) for sizes in profile.corners()))
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
            builder, network, parser = polygraphy.network_from_onnx_path(str(graph), strongly_typed=True)
            config = polygraphy.create_config(builder, network, profiles=profiles)
            config.clear_flag(trt.BuilderFlag.TF32)
            config.max_aux_streams = 0  # side streams gain these graphs nothing, and cost memory
            if is_rtx():
                target = "CURRENT" if card is None else "SM{}{}".format(*card)
                config.num_compute_capabilities = 1
                config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)
            serialized = polygraphy.engine_bytes_from_network((builder, network, parser), config)
    except PolygraphyException as error:
        raise failure(f"build {graph.name}", str(error)) from error
    plan.parent.mkdir(parents=True, exist_ok=True)
    plan.write_bytes(serialized)
