"""A graph of other weights spares the tracing, but only where tracing would give the same file."""

import pytest
import torch
from torch import nn

from cosyexport.exporters.onnx.layers import frozen
from cosyexport.exporters.onnx.write import write_onnx
from cosyexport.profiles.rungs import FP32
from cosyexport.profiles.spec import Axis, GraphSpec, Profile, Range, TensorSpec

pytestmark = pytest.mark.slow
WIDTH = 40  # a matrix goes into the data file, and a bias stays in the graph's own
X, Y = (TensorSpec(name, (Axis("rows"), WIDTH)) for name in "xy")
SPEC = GraphSpec("toy", (X,), (Y,), (Profile("all", {"rows": Range(1, 2, 8)}),), (FP32,), "mel", "toy", "flow", {})


class Block(nn.Module):
    def __init__(self, scale, spread):
        super().__init__()
        self.scale = scale
        self.weight = frozen(torch.randn(WIDTH, WIDTH))
        self.bias = frozen(1 + spread * torch.randn(WIDTH))

    def forward(self, x):
        return (x @ self.weight + self.bias) * self.scale


class Toy(nn.Module):
    def __init__(self, seed, scale=2.0, spread=1.0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(scale, spread) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return (x,)


def written(module, folder, earlier=None):
    write_onnx(module, SPEC, FP32, folder / "toy.onnx", earlier=earlier and earlier / "toy.onnx")
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return written(Toy(1), tmp_path_factory.mktemp("traced"))


def test_new_weights_give_the_traced_bytes_without_a_trace(traced, tmp_path, monkeypatch):
    assert written(Toy(0), tmp_path / "old") != traced
    monkeypatch.delattr(torch.export, "export")
    assert written(Toy(1), tmp_path / "new", tmp_path / "old") == traced


@pytest.mark.parametrize("difference", [{"scale": 3.0}, {"spread": 0.0}], ids=["a constant", "merged equal weights"])
def test_a_graph_with_other_nodes_is_traced_again(traced, tmp_path, difference):
    written(Toy(0, **difference), tmp_path / "old")
    assert written(Toy(1), tmp_path / "new", tmp_path / "old") == traced
