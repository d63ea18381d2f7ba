"""A worker whose thread dies leaves nobody waiting."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from cosyexport.errors import CosyExportError
from cosyexport.runtime.worker import Worker


class Job(Future):
    fail = Future.set_exception


def lose_the_card(*_):
    raise RuntimeError("the card is lost")


@pytest.mark.parametrize("where", ["at its start", "while it clears up"])
def test_jobs_and_calls_fail_when_the_thread_dies(monkeypatch, where):
    worker, job, reported = Worker("test", torch.device("cpu")), Job(), Future()
    monkeypatch.setattr(threading, "excepthook", lambda failure: reported.set_result(failure.exc_value))
    worker.submit(job)
    call = worker.call(lambda: None)
    worker.advance = worker.abandon = lose_the_card
    if where == "at its start":
        worker._stream = SimpleNamespace(device=0)
        monkeypatch.setattr(torch.cuda, "set_device", lose_the_card)
    worker._thread.start()

    assert str(reported.result(10)) == "the card is lost"
    assert "closed" in str(job.exception(0))
    assert isinstance(call.exception(0), CosyExportError) == (where == "at its start")
    with pytest.raises(CosyExportError, match="closed"):
        worker.submit(Job())
