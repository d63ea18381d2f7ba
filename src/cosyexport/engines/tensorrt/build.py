"""Build TensorRT plans, through Polygraphy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cosyexport.engines.tensorrt.library import failure, is_rtx, logger, tensorrt
from cosyexport.engines.tensorrt.refit import weights_of
from cosyexport.engines.tensorrt.slicing import slice_products
from cosyexport.engines.tensorrt.turns import turn_on_gpu
from cosyexport.profiles.rungs import Capability
from cosyexport.profiles.spec import Axis, GraphSpec

WORKSPACE_SHARE = 0.75  # of the free memory; the builder needs the rest for the weights and the tensors it times with


def build_plan(
    spec: GraphSpec, graph: Path, plan: Path, timing_cache: Path | None = None, *, card: Capability | None = None
) -> None:
    """Build a graph's plan, strongly typed so that its precision is the graph's own, and without TF32 if possible.

    It is for the current GPU. Given `card`, RTX builds for that one instead, and needs no GPU.
    Classic TensorRT reads `timing_cache` if that exists, and writes it anew.
    """
    with _polygraphy(f"build {graph.name}") as polygraphy:
        profiles = []
        for profile in spec.profiles:
            profiles.append(polygraphy.Profile())
            for tensor in spec.inputs:
                if any(isinstance(size, Axis) for size in tensor.shape):
                    profiles[-1].add(tensor.name, *(tensor.sized(sizes) for sizes in profile.corners()))
        parsed = polygraphy.network_from_onnx_path(str(graph), strongly_typed=True)
        if is_rtx() and spec.has_few_rows:
            slice_products(parsed[1])
        # Refitting needs a GPU even at the build, and classic TensorRT 11.3 may drop a refittable product's bias.
        may_refit = is_rtx() and card is None and spec.refittable
        refittable = weights_of(graph) if may_refit else {}
        serialized = _serialize(polygraphy, parsed, profiles, timing_cache, card, refittable)
    plan.parent.mkdir(parents=True, exist_ok=True)
    plan.write_bytes(serialized)


def try_smallest_engine() -> None:
    """Build and load an engine of one layer. A builder starts even on a card for which it cannot build."""
    trt = tensorrt()
    with _polygraphy("build an engine of one layer") as polygraphy:
        builder, network = polygraphy.create_network(strongly_typed=True)
        x = network.add_input("x", trt.float32, (1, 8))
        network.mark_output(network.add_activation(x, trt.ActivationType.RELU).get_output(0))
        serialized = _serialize(polygraphy, (builder, network), [polygraphy.Profile()], None, None)
    runtime = trt.Runtime(logger())
    if runtime.deserialize_cuda_engine(serialized) is None:
        raise failure("load an engine of one layer")


@contextmanager
def _polygraphy(what: str) -> Iterator[Any]:
    """Polygraphy's TensorRT module, silent, with its failures explained by TensorRT's log."""
    logger().clear()  # it also loads TensorRT, which tells Polygraphy which one to import
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
            yield polygraphy
    except PolygraphyException as error:
        raise failure(what, str(error)) from error
    logger().clear()  # the build found a way round whatever it warned of


def _serialize(
    polygraphy: Any,
    parsed: Sequence[Any],
    profiles: list[Any],
    timing_cache: Path | None,
    card: Capability | None,
    refittable: Iterable[str] = (),
) -> Any:
    """Configure the builder and run it.

    `parsed` starts with a builder and its network. `refittable` names the weights that may be replaced later.
    """
    trt = tensorrt()
    builder, network = parsed[:2]
    # Polygraphy's default is DETAILED, whose notes on each layer slow every call of the engine.
    verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY
    config = polygraphy.create_config(builder, network, profiles=profiles, profiling_verbosity=verbosity)
    config.clear_flag(trt.BuilderFlag.TF32)
    config.max_aux_streams = 0  # side streams gain these graphs nothing, and cost memory
    for name in refittable:
        config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
        network.mark_weights_refittable(name)
    if is_rtx():  # it times nothing, and so leaves the GPU alone
        target = "CURRENT" if card is None else "SM{}{}".format(*card)
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)
        return polygraphy.engine_bytes_from_network(parsed, config)
    # Without this feature, which came with 10.10, every call takes the scratch memory of its profile's largest shape.
    if hasattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10"):
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    with turn_on_gpu(torch.device("cuda", torch.cuda.current_device())), _timings_kept(config, timing_cache):
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(free * WORKSPACE_SHARE))
        return polygraphy.engine_bytes_from_network(parsed, config)


@contextmanager
def _timings_kept(config: Any, file: Path | None) -> Iterator[None]:
    """Read the timing cache before a build, and write it afterwards. Polygraphy's own way leaves a lock file."""
    if file and file.exists():
        cache = config.create_timing_cache(file.read_bytes())
        if cache is not None:  # TensorRT turns down one that is damaged or from another card
            config.set_timing_cache(cache, ignore_mismatch=False)
    logger().clear()
    yield
    if file:
        file.write_bytes(config.get_timing_cache().serialize())
