"""What can be checked of TrtRunner without a GPU. tests/test_gpu.py has the rest."""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from cosyexport.engines.tensorrt import runner as trt_run


def test_each_object_is_freed_before_what_it_was_made_from(monkeypatch, tmp_path):
    freed = []

    class Native:
        """Like TensorRT's objects where they do not keep their maker alive."""

        def __init__(self, name):
            self.name = name

        def __getattr__(self, method):
            return lambda *_: method.startswith("set_") or Native(method.rsplit("_")[-1])

        def __del__(self):
            freed.append(self.name)

    monkeypatch.setattr(trt_run, "tensorrt", lambda: Mock(Runtime=lambda _: Native("runtime")))
    monkeypatch.setattr(trt_run, "logger", lambda: None)
    monkeypatch.setattr(trt_run, "is_rtx", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    (tmp_path / "plan").touch()
    spec = SimpleNamespace(specialized=False, profile_index=lambda _: 0)
    runner = trt_run.TrtRunner(spec, None, tmp_path / "plan", None)
    runner._context({}, 0)
    del runner
    assert freed == ["context", "config", "cache", "engine", "runtime"]
