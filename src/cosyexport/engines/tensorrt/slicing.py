"""Cut products with few rows into slices of their inputs, which a card runs side by side.

TensorRT-RTX 1.4 shares a product out mostly by its outputs, so one with few of them leaves much of the card idle.
Slices speed a step up, and slow a prefill down. Classic TensorRT times its own ways to slice, and ONNX Runtime is
faster without, so the graph stays as it is.
"""

from __future__ import annotations

import math
from typing import Any

from cosyexport.engines.tensorrt.library import tensorrt

TILE = 128
MOST_TILES = 160  # enough to fill a large card


def slice_products(network: Any) -> None:
    """Replace each 16-bit product of rows and a weight, where slices would fill the card better."""
    trt = tensorrt()
    layers = list(network)
    weights = {layer.get_output(0).name for layer in layers if layer.type == trt.LayerType.CONSTANT}
    replaced: dict[str, Any] = {}
    for layer in layers:
        for place in range(layer.num_inputs):
            tensor = layer.get_input(place)
            if tensor is not None and tensor.name in replaced:
                layer.set_input(place, replaced[tensor.name])
        if layer.type != trt.LayerType.MATRIX_MULTIPLY:
            continue
        x = layer.get_input(0)
        weight = layer.get_input(1)
        if weight.name not in weights or len(x.shape) != 2 or weight.dtype == trt.float32:
            continue
        slices = count_slices(*weight.shape)
        if slices > 1:
            replaced[layer.get_output(0).name] = _sliced_product(network, x, weight, slices)


def count_slices(inputs: int, outputs: int) -> int:
    most = MOST_TILES // math.ceil(outputs / TILE)
    return max((slices for slices in range(2, most + 1) if inputs % (slices * TILE) == 0), default=1)


def _sliced_product(network: Any, x: Any, weight: Any, slices: int) -> Any:
    trt = tensorrt()
    inputs, outputs = weight.shape
    left = network.add_shuffle(x)
    left.reshape_dims = 0, slices, inputs // slices
    left.second_transpose = 1, 0, 2
    right = network.add_shuffle(weight)
    right.reshape_dims = slices, inputs // slices, outputs
    as_it_is = trt.MatrixOperation.NONE
    parts = network.add_matrix_multiply(left.get_output(0), as_it_is, right.get_output(0), as_it_is)
    wide = network.add_cast(parts.get_output(0), trt.float32)
    total = network.add_reduce(wide.get_output(0), trt.ReduceOperation.SUM, axes=0b1, keep_dims=False)
    return network.add_cast(total.get_output(0), weight.dtype).get_output(0)
