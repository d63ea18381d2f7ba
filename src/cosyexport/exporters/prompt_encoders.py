"""Fit the checkpoint's own prompt encoders to their declared inputs and outputs. Their layers stay as they are."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from cosyexport.engines.average_pooling import pin_average_pooling
from cosyexport.engines.runner import EngineError
from cosyexport.profiles.rungs import Rung
from cosyexport.profiles.spec import Axis, GraphSpec

SMALLEST_NARROWED_WIDTH = 32  # the quantizer's projection to eight values stays in float32


def write_encoder_graph(spec: GraphSpec, rung: Rung, source: Path, target: Path) -> None:
    model = ir.load(source)
    graph = model.graph
    pin_average_pooling(model)
    _declare_input(graph, spec)
    _declare_outputs(graph, spec)
    if rung.is_narrow:
        _narrow_products(graph, rung)
    RemoveUnusedNodesPass()(model)
    ir.save(model, target)


def unrounded_digits(graph: ir.Graph) -> ir.Value:
    """What the speech tokenizer's quantizer rounds."""
    roundings = [node.inputs[0] for node in graph if node.op_type == "Round"]
    if len(roundings) != 1 or roundings[0] is None:
        raise EngineError(f"The speech tokenizer has {len(roundings)} Round nodes, where a scalar quantizer has one.")
    return roundings[0]


def _declare_input(graph: ir.Graph, spec: GraphSpec) -> None:
    """The features become the only input.

    A length input is read from their shape instead. Masks are sized by its value, and an engine whose shapes depend on
    a value would have to wait for the GPU in the middle of each run.
    """
    features, *lengths = graph.inputs
    (declared,) = spec.inputs
    features.name = declared.name
    features.shape = ir.Shape([size.label if isinstance(size, Axis) else size for size in declared.shape])
    time_axis = next(axis for axis, size in enumerate(declared.shape) if isinstance(size, Axis))
    for length in lengths:
        if length.is_initializer():  # old exporters list the weights as inputs too
            continue
        shape = ir.node("Shape", [features])
        axis = _constant([time_axis])
        frames = ir.node("Gather", [shape.outputs[0], axis.outputs[0]])
        typed = ir.node("Cast", frames.outputs, {"to": length.dtype})
        graph.insert_before(graph[0], [shape, axis, frames, typed])
        length.replace_all_uses_with(typed.outputs[0])
    del graph.inputs[1:]


def _declare_outputs(graph: ir.Graph, spec: GraphSpec) -> None:
    values = [graph.outputs[0], *(unrounded_digits(graph) for _ in spec.outputs[1:])]
    graph.outputs.clear()
    for value, declared in zip(values, spec.outputs, strict=True):
        if value.name == declared.name:
            value.name = f"{declared.name}_as_given"
        flat_shape = _constant([-1])
        flat = ir.node("Reshape", [value, flat_shape.outputs[0]])
        dtype = ir.DataType.from_numpy(np.dtype(declared.dtype))
        output = ir.Value(name=declared.name, type=ir.TensorType(dtype), shape=ir.Shape([f"{declared.name}_size"]))
        graph.extend([flat_shape, flat, ir.node("Cast", flat.outputs, {"to": dtype}, outputs=[output])])
        graph.outputs.append(output)


def _narrow_products(graph: ir.Graph, rung: Rung) -> None:
    """Products with a matrix of weights get the rung's type, which halves the engine. All else stays in float32."""
    dtype = ir.DataType.from_numpy(np.dtype(rung.dtype))
    for node in list(graph):
        weight = node.inputs[-1] if node.op_type == "MatMul" else None
        if weight is None or weight.const_value is None or weight.const_value.dtype != ir.DataType.FLOAT:
            continue
        matrix = weight.const_value.numpy()
        if matrix.ndim != 2 or min(matrix.shape) < SMALLEST_NARROWED_WIDTH or len(weight.uses()) > 1:
            continue
        weight.const_value = ir.tensor(matrix.astype(rung.dtype), name=weight.name)
        weight.dtype = dtype
        narrowed = ir.node("Cast", [node.inputs[0]], {"to": dtype})
        product = ir.node("MatMul", [narrowed.outputs[0], weight])
        widened = ir.node("Cast", product.outputs, {"to": ir.DataType.FLOAT})
        graph.insert_before(node, [narrowed, product, widened])
        node.outputs[0].replace_all_uses_with(widened.outputs[0])
        graph.remove(node, safe=True)


def _constant(values: Any) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.array(values, np.int64))})
