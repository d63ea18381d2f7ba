import os
from contextlib import ExitStack, contextmanager

import pytest
import torch
from servers import SAID, Server, recording, write_voices

from cosyexport.serving.server import listening
from cosyexport.serving.service import Service
from cosyexport.serving.settings import Settings
from cosyexport.serving.state import State
from cosyexport.speaking.utterance import Setup


@pytest.fixture(scope="session")
def voices_folder(tmp_path_factory):
    return write_voices(tmp_path_factory.mktemp("served") / '声 "voices"')


@pytest.fixture(scope="session")
def gpu_bundle():
    if not ((bundle := os.environ.get("COSYEXPORT_TEST_GPU_SMALL_BUNDLE")) and torch.cuda.is_available()):
        pytest.skip("needs a GPU and a bundle")
    return bundle


@pytest.fixture(scope="session")
def ann(tts):
    return tts.voice(recording(), SAID)


@pytest.fixture(scope="module")
def service(fp32_bundle, voices_folder):
    service = Service(Setup(str(fp32_bundle), "onnxruntime", "cpu"), Settings(str(voices_folder), "ann"))
    yield service
    service.close()


@contextmanager
def _running(service, **settings):
    state = State(Settings(**{"drain_timeout": 1} | settings))
    state.service = service
    with listening(state, "127.0.0.1", 0) as (url, _):
        yield Server(url, state)


@pytest.fixture(scope="module")
def server(service):
    with _running(service) as server:
        yield server


@pytest.fixture
def serving(service):
    """Starts another server on the same service, with these settings."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(_running(service, **settings))
