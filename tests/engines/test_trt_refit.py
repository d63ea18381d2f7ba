"""What can be checked of refitting without a GPU. tests/test_gpu_refit.py has the rest."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from fake_tensorrt import show_gpu, show_tensorrt

from cosyexport.engines.tensorrt import library, refit
from cosyexport.engines.tensorrt.backend import TensorRt

REFUSALS = {
    "load": {"Runtime.return_value.deserialize_cuda_engine.return_value": None},
    "start": {"Refitter.side_effect": TypeError("pybind11::init(): factory function returned nullptr")},
    "take a weight": {"Refitter.return_value.set_named_weights.return_value": False},
    "finish": {"Refitter.return_value.refit_cuda_engine.return_value": False},
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_plan_that_takes_no_new_weights_is_left_to_the_builder(monkeypatch, tmp_path, refusal):
    show_gpu(monkeypatch)
    show_tensorrt(monkeypatch, "tensorrt_rtx", "1.4.0.76")
    for module in (library, refit):
        monkeypatch.setattr(module, "logger", lambda: Mock(errors=[], shortage=[]))
    monkeypatch.setattr(refit, "tensorrt", lambda: Mock(**REFUSALS[refusal]))
    monkeypatch.setattr(refit, "weights_of", lambda _: {"head": torch.ones(4)})
    earlier, graph, plan = (tmp_path / name for name in ("earlier.plan", "talker.onnx", "talker.plan"))
    earlier.touch()
    assert not TensorRt(torch.device("cuda", 0)).refit(SimpleNamespace(refittable=True), earlier, graph, plan)
    assert not plan.exists()
