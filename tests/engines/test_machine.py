"""A machine that cannot run its TensorRT is refused before any work, with the command that repairs it."""

from unittest.mock import Mock

import pytest
import torch
from fake_tensorrt import B200, H100, T4, V100, show_gpu, show_tensorrt
from user_commands import refused

from cosyexport.engines import backends, onnx_runtime
from cosyexport.engines.backends import available_backends, check_machine
from cosyexport.engines.machine import cuda_of_driver
from cosyexport.engines.runner import MEMORY_REMEDY, EngineError, memory_errors
from cosyexport.engines.tensorrt import backend, library
from cosyexport.errors import MachineError


def refusal(tmp_path):
    message = refused("all", "demo", "-o", tmp_path / "bundle")
    assert not list(tmp_path.iterdir())
    return message


@pytest.mark.parametrize(
    ("package", "version", "card", "cuda", "words"),
    [
        ("tensorrt", "11.3.0", T4, 12, ["built for CUDA 13", "tensorrt-cu13-libs &&", "install 'tensorrt-cu12>="]),
        ("tensorrt_rtx", "1.7.1", T4, 12, ["extra for this machine is `rtx-cu12`", "install 'tensorrt-rtx-cu12>="]),
        ("tensorrt_rtx", "1.7.1", H100, 12, ["refuses the NVIDIA H100", "'tensorrt-cu12>=", "rtx-cu12==1.4.*"]),
        ("tensorrt_rtx", "1.7.1", B200, 13, ["refuses the NVIDIA B200", "install 'tensorrt>="]),
        ("tensorrt", "10.13.3", V100, 12, ["Turing", "'.[onnxruntime-gpu]'"]),
        ("tensorrt", "10.13.3", T4, 11, ["Update the NVIDIA driver"]),
    ],
)
def test_a_known_mismatch_is_refused_before_the_export(monkeypatch, tmp_path, package, version, card, cuda, words):
    show_gpu(monkeypatch, card, cuda)
    show_tensorrt(monkeypatch, package, version)
    message = refusal(tmp_path)
    assert [word for word in words if word not in message] == []


def test_a_builder_that_does_not_start_is_refused_before_the_export(monkeypatch, tmp_path):
    def builder(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    show_gpu(monkeypatch, cuda=12)
    show_tensorrt(monkeypatch, "tensorrt", "11.3.0", cuda=None, builder=builder)
    message = refusal(tmp_path)
    assert "does not start" in message and "install 'tensorrt-cu12>=" in message


def test_a_builder_that_lacks_memory_needs_no_other_tensorrt(monkeypatch):
    show_gpu(monkeypatch)
    show_tensorrt(monkeypatch, "tensorrt", "11.3.0", builder=Mock(side_effect=TypeError))
    monkeypatch.setattr(library, "logger", lambda: Mock(errors=["CUDA initialization failure with error: 2."]))
    with pytest.raises(MachineError, match=r"does not start.*Free some memory"):
        check_machine()


@pytest.mark.parametrize(
    ("card", "cause", "remedy"),
    [
        (V100, "no kernel image is available for execution on the device", "whl/cu126"),
        (B200, "no kernel image is available for execution on the device", "whl/cu128"),
        (T4, "out of memory", MEMORY_REMEDY),
        (T4, "CUDA-capable device(s) is/are busy or unavailable", "nvidia-smi"),
    ],
)
def test_a_card_on_which_pytorch_does_not_run_is_refused_before_the_export(monkeypatch, tmp_path, card, cause, remedy):
    show_gpu(monkeypatch, card)
    show_tensorrt(monkeypatch, "tensorrt", "11.3.0")
    monkeypatch.setattr(backends, "run_one_kernel", Mock(side_effect=torch.AcceleratorError(f"CUDA error: {cause}")))
    message = refusal(tmp_path)
    assert cause in message and remedy in message


def test_a_lack_of_memory_is_the_machines_fault_whichever_library_meets_it():
    with pytest.raises(MachineError, match="allocate memory"), memory_errors():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(MachineError, match="CUBLAS"), memory_errors():
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    with pytest.raises(RuntimeError, match="must match"), memory_errors():
        torch.ones(2) + torch.ones(3)


def test_a_card_for_which_nothing_builds_is_a_fault_of_the_machine(monkeypatch):
    def fail():
        raise EngineError("It could not build an engine of one layer.")

    show_gpu(monkeypatch, B200)
    show_tensorrt(monkeypatch, "tensorrt_rtx", "1.4.0")
    monkeypatch.setattr(backend, "try_smallest_engine", fail)
    with pytest.raises(MachineError, match="extra for this machine is `tensorrt`"):
        check_machine()


def test_the_default_install_on_a_cuda_12_driver_gets_both_repairs_at_once(monkeypatch, tmp_path):
    show_gpu(monkeypatch, cuda=12)
    show_tensorrt(monkeypatch, "tensorrt", "11.3.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    message = refusal(tmp_path)
    assert "whl/cu126" in message and "install 'tensorrt-cu12>=" in message
    check_machine(device="cpu")


def test_a_build_for_cuda_12_runs_on_a_later_driver_and_keeps_its_plans_apart(monkeypatch):
    show_gpu(monkeypatch, cuda=13)
    show_tensorrt(monkeypatch, "tensorrt", "11.3.0", cuda=12)
    monkeypatch.setattr(backend, "try_smallest_engine", lambda: None)
    check_machine()
    assert available_backends()[0].name == "tensorrt"
    assert library.library_name() == "TensorRT 11.3.0 for CUDA 12"


@pytest.mark.skipif(onnx_runtime.has_cuda(), reason="needs an ONNX Runtime whose CUDA provider does not start")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_does_not_start_is_refused_before_the_export(monkeypatch, tmp_path):
    show_gpu(monkeypatch, cuda=12)
    monkeypatch.setattr(library, "installed_package", lambda: None)
    monkeypatch.setattr(onnx_runtime, "has_cuda", lambda: True)
    assert "onnxruntime-gpu built for your CUDA version" in refusal(tmp_path)


def test_a_drivers_version_tells_its_cuda():
    versions = "580.65.06", "575.57", "525.60", "470.256", "version unknown"
    assert [cuda_of_driver(version) for version in versions] == [13, 12, 12, 11, None]
