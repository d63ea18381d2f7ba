"""A back end that builds plans like TensorRT and runs them on ONNX Runtime, to test all that lies round an engine."""

import json
from dataclasses import dataclass, field

import torch

from cosyexport.engines.backend import CPU, Backend
from cosyexport.engines.onnx_runtime import OnnxRunner
from cosyexport.engines.runner import EngineError


@dataclass(frozen=True)
class FakeGpu(Backend):
    device: torch.device = CPU
    gpu: str = "Fake GPU"
    version: str = "1.0"
    overflows: tuple = ()  # "<graph>.<rung>" whose engines give NaN
    unbuildable: tuple = ()
    built: list = field(default_factory=list)
    opened: list = field(default_factory=list)

    name = choice = "tensorrt"
    varies_by_shape = rows_are_alike = runs_on_torch_streams = True
    rounds_to_tf32 = specializes = False
    device_name = property(lambda self: self.gpu)
    library = property(lambda self: f"FakeRT {self.version}")

    def offers(self, rung):
        return rung.attention == "plain" and not rung.split

    def polygraphy_command(self, file, profile):
        return f"polygraphy run {file} --trt"

    def build(self, spec, graph, plan, timings=None):
        if plan.stem in self.unbuildable:
            raise EngineError(f"FakeRT could not build {graph.name}")
        self.built.append(plan.stem)
        plan.write_text(json.dumps({"graph": graph.name, "key": self.key, "build": len(self.built)}))
        return plan

    def open(self, spec, rung, file, options=None):
        plan = json.loads(file.read_text())
        assert plan["key"] == self.key, "a foreign plan was run"
        self.opened.append(file.stem)
        kind = Overflowing if file.stem in self.overflows else OnnxRunner
        return kind(spec, rung, file.parents[2] / "graphs" / plan["graph"], CPU)


class Overflowing(OnnxRunner):
    def __call__(self, inputs):
        return {name: tensor * torch.nan for name, tensor in super().__call__(inputs).items()}
