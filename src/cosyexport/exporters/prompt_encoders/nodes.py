"""Add nodes to a graph that someone else has exported."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

FIRST_OPSET_WITH_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMean": 18}


def insert(before: ir.Node, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """A new node's output. An input that is a number or a list becomes a Constant, of int64 or float32."""
    assert before.graph is not None
    values = [value if isinstance(value, ir.Value) else _constant(before, value) for value in inputs]
    node = ir.node(operator, values, attributes)
    before.graph.insert_before(before, node)
    return node.outputs[0]


def _constant(before: ir.Node, value: Any) -> ir.Value:
    array = np.asarray(value)
    array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
    return insert(before, "Constant", value=ir.tensor(array))


def insert_reduction(before: ir.Node, operator: str, value: ir.Value, axis: int, keep: bool = False) -> ir.Value:
    assert before.graph is not None
    if before.graph.opset_imports[""] < FIRST_OPSET_WITH_AXES_AS_INPUT[operator]:
        return insert(before, operator, value, axes=[axis], keepdims=int(keep))
    return insert(before, operator, value, [axis], keepdims=int(keep))


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def producer(value: ir.Value | None, operator: str) -> ir.Node | None:
    """The node that makes `value`, if it is of this kind."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == operator else None
