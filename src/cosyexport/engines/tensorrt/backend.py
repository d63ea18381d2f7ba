"""TensorRT as a back end: it builds a plan for one GPU from each graph."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from cosyexport.engines.backend import PLAIN, Backend, RunOptions
from cosyexport.engines.tensorrt.build import RTX_SWITCH, build_plan, fuses_upcast_attention, is_rtx, library_name
from cosyexport.engines.tensorrt.runner import TrtRunner
from cosyexport.profiles.spec import GraphSpec, Rung
from cosyexport.progress import step


@dataclass(frozen=True)
class TensorRt(Backend):
    device: torch.device

    name = choice = "tensorrt"
    varies_by_shape = rows_are_alike = runs_on_torch_streams = True

    @property
    def library(self) -> str:
        return library_name()

    @property
    def rounds_to_tf32(self) -> bool:
        return is_rtx()  # it ignores the builder's flag

    @property
    def specializes(self) -> bool:
        return is_rtx()

    def offers(self, rung: Rung) -> bool:
        if rung.attention == "upcast" and not fuses_upcast_attention():
            return False
        return rung.runs_on(torch.cuda.get_device_capability(self.device))

    def build(self, spec: GraphSpec, graph: Path, plan: Path, timings: Path | None = None) -> Path:
        with step(f"Building the engine of {graph.name}"), torch.cuda.device(self.device):
            build_plan(spec, graph, plan)
        return plan

    def open(self, spec: GraphSpec, rung: Rung, file: Path, options: RunOptions = PLAIN) -> TrtRunner:
        return TrtRunner(spec, rung, file, self.device, options)

    def polygraphy_command(self, file: str, profile: int) -> str:
        command = f"polygraphy run {shlex.quote(file)} --model-type engine --trt --optimization-profile {profile}"
        return f"{RTX_SWITCH}=1 {command}" if is_rtx() else command
