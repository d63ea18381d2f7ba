"""Make a prompt encoder ignore padding, so that its engine can run at a few fixed lengths.

TensorRT-RTX compiles for 0.4 s or more whenever an engine meets a new length, and nearly every recording has one. But
both encoders see all of a recording at once, so plain padding would change what they give. Each operator that looks
along time therefore gets a mask. Parity runs on padded recordings, and so finds any such operator that is missed here.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from cosyexport.engines.average_pooling import divides_by_whole_window, pooled_value
from cosyexport.exporters.prompt_encoders.nodes import constant_of, insert, insert_reduction, producer

MASKED_SCORE = -3e4  # fp16 holds it


class PaddingMasker:
    """`mask` (frames,) is 1 for the recording and 0 for the padding after it.

    `averages_time`: whether the graph's means are over time, as a speaker encoder's are, or over channels.
    """

    def __init__(self, model: ir.Model, mask: ir.Value, averages_time: bool) -> None:
        self._model = model
        self._mask = mask
        self._strides: dict[ir.Value | None, int] = {}  # input frames for each step of a tensor's time axis
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        self._rules: dict[str, Callable[[ir.Node, int], None]] = {"Conv": self._convolution, "Softmax": self._attention}
        if averages_time:
            self._rules |= {"ReduceMean": self._mean, "AveragePool": self._pooling, "Cast": self._frame_count}

    def apply(self) -> None:
        for node in list(self._model.graph):
            stride = max((self._strides.get(value, 1) for value in node.inputs), default=1)
            own_stride = node.attributes.get_ints("strides", [1])[-1] if node.op_type == "Conv" else 1
            self._strides |= dict.fromkeys(node.outputs, stride * own_stride)
            if rule := self._rules.get(node.op_type):
                rule(node, stride)

    def _convolution(self, node: ir.Node, stride: int) -> None:
        """It must see zeros after the end, as it does without padding. Time is its last axis."""
        if list(node.attributes.get_ints("kernel_shape", ()))[-1:] != [1]:
            first = producer(node.inputs[0], "Pad") or node
            first.replace_input_with(0, insert(first, "Mul", first.inputs[0], self._mask_at(stride)))

    def _attention(self, node: ir.Node, stride: int) -> None:
        """Where the scores get a bias already, ours joins it: engines only fuse attention that has one."""
        biased = producer(node.inputs[0], "Add")
        user, index = (biased, 1) if biased and producer(biased.inputs[0], "MatMul") else (node, 0)
        padding = insert(user, "Sub", 1.0, self._mask_at(stride))
        bias = insert(user, "Mul", padding, MASKED_SCORE)
        user.replace_input_with(index, insert(user, "Add", user.inputs[index], bias))

    def _mean(self, node: ir.Node, stride: int) -> None:
        """Of a tensor with three axes."""
        given = constant_of(node.inputs[1]) if len(node.inputs) > 1 else None
        (axis,) = node.attributes.get_ints("axes", ()) if given is None else given.tolist()
        key = "mean", stride, axis % 3
        if key not in self._shared:
            mask = self._mask_at(stride)
            weights = insert(node, "Div", mask, insert(node, "ReduceMean", mask))
            self._shared[key] = insert(node, "Reshape", weights, [-1 if at == axis % 3 else 1 for at in range(3)])
        node.replace_input_with(0, insert(node, "Mul", node.inputs[0], self._shared[key]))

    def _pooling(self, node: ir.Node, stride: int) -> None:
        """Windows that do not overlap, of which the padded length has a whole number. RTX cannot run the operator."""
        (window,) = node.attributes.get_ints("kernel_shape", ())
        key = "pooling", stride, window, divides_by_whole_window(node)
        if key not in self._shared:
            weights = insert(node, "Reshape", self._mask_at(stride), [-1, window])
            if not divides_by_whole_window(node):
                filled = insert(node, "Max", insert_reduction(node, "ReduceMean", weights, -1, keep=True), 1 / window)
                weights = insert(node, "Div", weights, filled)
            self._shared[key] = weights
        windows = insert(node, "Reshape", pooled_value(node), [0, 0, -1, window])
        means = insert_reduction(node, "ReduceMean", insert(node, "Mul", windows, self._shared[key]), -1)
        self._strides[means] = stride
        node.outputs[0].replace_all_uses_with(means)

    def _frame_count(self, node: ir.Node, stride: int) -> None:
        """PyTorch's `std` counts the frames by their shape, for Bessel's correction."""
        if producer(node.inputs[0], "ReduceProd") and node.attributes.get_int("to") == ir.DataType.FLOAT:
            padded = insert(node, "Cast", node.inputs[0], to=ir.DataType.FLOAT)
            filled = insert(node, "ReduceMean", self._mask_at(stride), keepdims=0)
            node.replace_input_with(0, insert(node, "Mul", padded, filled))

    def _mask_at(self, stride: int) -> ir.Value:
        """A strided convolution gives a step for each stride that the recording has begun."""
        if stride == 1:
            return self._mask
        key = "mask", stride
        if key not in self._shared:
            self._shared[key] = insert(self._model.graph[0], "Slice", self._mask, [0], [2**31 - 1], [0], [stride])
        return self._shared[key]
