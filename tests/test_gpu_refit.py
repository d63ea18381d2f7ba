"""New weights in a TensorRT-RTX plan. Even building one that can take them needs a GPU, so CI cannot run this."""

import pytest
import torch
from voices import error

from cosyexport.artifacts.registry import REGISTRY, export_graph
from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.engines.backends import available_backends
from cosyexport.engines.runner import own_stream, tensor_dtype
from cosyexport.engines.tensorrt.library import installed_package
from cosyexport.models.peaks import Peaks
from cosyexport.models.reference import Reference
from cosyexport.profiles.graphs import runtime_graphs
from cosyexport.profiles.rungs import FP16
from cosyexport.profiles.spec import Limits

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and installed_package() == "tensorrt_rtx"), reason="needs a GPU and TensorRT-RTX"
)


def tuned(checkpoint, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = checkpoint.weights("llm")
    weights = {name: w * (1 + 0.2 * torch.randn(w.shape[-1:], generator=generator)) for name, w in weights.items()}
    return Reference(checkpoint.dims, lambda _: weights)


def test_a_plan_takes_one_fine_tune_after_another(tiny_folder, tmp_path):
    checkpoint, peaks = open_checkpoint(str(tiny_folder)), Peaks()
    spec = runtime_graphs(checkpoint.dims, Limits(250, 2, 256))["talker"]
    talkers = [tuned(checkpoint, seed) for seed in range(3)]
    graphs, plans = ([tmp_path / f"{n}.{kind}" for n in range(3)] for kind in ("onnx", "plan"))
    with peaks.measuring(talkers[0].talker, "talker"):
        talkers[0].talker(torch.arange(9), torch.tensor([8]))
    for n, talker in enumerate(talkers):
        export_graph(talker, spec, FP16, peaks, graphs[n], graphs[0] if n else None)
    backend = available_backends("tensorrt")[0]
    backend.build(spec, graphs[0], plans[0])
    assert all(backend.refit(spec, plans[n - 1], graphs[n], plans[n]) for n in (1, 2))

    for sizes in {"rows": 2, "new": 1, "context": 64}, {"rows": 1, "new": 16, "context": 64}:
        inputs = {t.name: torch.randn(t.sized(sizes)).half().float() for t in spec.inputs}
        inputs |= {"past": torch.full([sizes["rows"]], 40), "last": torch.full([sizes["rows"]], sizes["new"] - 1)}
        expected = [REGISTRY["talker"].reference(talker, *inputs.values())[0] for talker in talkers]
        assert min(error(expected[0], expected[1]), error(expected[1], expected[2])) > 0.1
        with own_stream(backend.device):
            given = {t.name: inputs[t.name].to(backend.device, tensor_dtype(t, FP16)) for t in spec.inputs}
            for plan, logits in zip(plans, expected, strict=True):
                assert error(backend.open(spec, FP16, plan)(given)["logits"].cpu(), logits) < 1e-2
