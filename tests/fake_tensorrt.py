"""Stand-ins for a GPU and for the TensorRT packages that this machine lacks."""

import contextlib
from types import SimpleNamespace

import torch

from cosyexport.engines import backends
from cosyexport.engines.machine import Card
from cosyexport.engines.tensorrt import backend, library, support

T4 = Card("Tesla T4", (7, 5))
V100 = Card("Tesla V100", (7, 0))
H100 = Card("NVIDIA H100", (9, 0))
B200 = Card("NVIDIA B200", (10, 0))


def show_gpu(monkeypatch, card=T4, cuda=13, free=8 * 2**30):
    """PyTorch sees one card, on a driver for that version of CUDA."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": SimpleNamespace(uuid="fake"),
        "mem_get_info": (free, 16 * 2**30),
        "current_stream": SimpleNamespace(cuda_stream=1, synchronize=lambda: None),
    }
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.version, "cuda", None)  # a CUDA build that is installed must not clash with that driver
    monkeypatch.setattr(backends, "run_one_kernel", lambda gpu: None)
    for module in (backends, backend):
        monkeypatch.setattr(module, "driver_cuda", lambda: cuda)
    for check in ("require_working", "_require_match"):  # their answers for this card must not be kept
        monkeypatch.setattr(backend, check, getattr(backend, check).__wrapped__)
    monkeypatch.setattr(backends, "require_working", backend.require_working)


def show_tensorrt(monkeypatch, package, version, cuda=13, builder=lambda logger: None):
    """That TensorRT is installed, from the wheels for that version of CUDA."""
    module = SimpleNamespace(__name__=package, __version__=version, Builder=builder)
    wheels = {f"{package}-cu{cuda}{part}".replace("_", "-") for part in ("", "-bindings", "-libs")}
    monkeypatch.setattr(library, "installed_package", lambda: package)
    monkeypatch.setattr(library, "tensorrt", lambda: module)
    monkeypatch.setattr(library, "logger", lambda: SimpleNamespace(errors=[]))
    for user in (library, support):
        monkeypatch.setattr(user, "installed_version", lambda name: name.replace("_", "-") in wheels and version)
