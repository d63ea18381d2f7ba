"""Export the runtime's graphs, each in the form of one rung."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from torch import nn

from cosyexport.exporters.onnx.flow import FlowGraph, encoder_graph
from cosyexport.exporters.onnx.pitch import PitchGraph, source_graph
from cosyexport.exporters.onnx.talker import TalkerGraph
from cosyexport.exporters.onnx.vocoder import VocoderGraph
from cosyexport.exporters.onnx.write import write_onnx
from cosyexport.models.peaks import Peaks
from cosyexport.models.reference import Reference
from cosyexport.profiles.rungs import FP32, Rung
from cosyexport.profiles.spec import GraphSpec

MODULES: dict[str, Callable[[Reference, GraphSpec, Rung, Peaks], nn.Module]] = {
    "talker": lambda reference, spec, rung, peaks: TalkerGraph(reference.talker, spec, rung, peaks),
    "encoder": lambda reference, spec, rung, peaks: encoder_graph(reference.flow, spec, rung, peaks),
    "flow": lambda reference, spec, rung, peaks: FlowGraph(reference.flow, spec, rung, peaks),
    "pitch": lambda reference, spec, rung, peaks: PitchGraph(reference.hift.pitch, peaks),
    "source": lambda reference, spec, rung, peaks: source_graph(reference.hift.source),
    "vocoder": lambda reference, spec, rung, peaks: VocoderGraph(reference.hift.decoder, rung),
}


def export_graph(reference: Reference, spec: GraphSpec, rung: Rung, peaks: Peaks, path: Path) -> None:
    write_onnx(MODULES[spec.name](reference, spec, rung, peaks.within(spec.network)), spec, rung, path)


def usable_rungs(spec: GraphSpec, precision: str, peaks: Peaks) -> tuple[Rung, ...]:
    """The ladder from its first rung that has the asked precision and holds the measured activations.

    Large attention scores do not rule plain fp16 out where a fused kernel may hold them: only parity can tell.
    """
    if precision == FP32.name:
        return tuple(rung for rung in spec.ladder if not rung.is_narrow)
    peak = peaks.within(spec.network).largest("in", "out", *() if spec.fused_attention else ["scores"])
    return tuple(rung for rung in spec.ladder if rung.holds(peak))
