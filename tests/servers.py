"""What the tests of the three front ends share."""

import base64
import io
import json
import socket
import time
from contextlib import contextmanager
from urllib.parse import quote

import numpy as np
import openai
import requests
import soundfile
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from cosyexport.artifacts.utterances import RECORDING
from cosyexport.serving.server import listening
from cosyexport.serving.settings import Settings
from cosyexport.serving.state import State

TEXT = "The ferry ran again."
SAID = "The rain."
SAMPLES_PER_TOKEN = 960
STEP = 1 / 32768
GOOD = {"input": TEXT, "response_format": "pcm", "min_tokens": 3, "max_tokens": 3, "seed": 0}
ENDLESS = {"input": "The ferry ran again, and the river fell. " * 90, "min_tokens": 2000, "max_tokens": 2000}


class Server:
    def __init__(self, url, state=None):
        self.url, self.state = url, state

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60)

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    def post(self, body, **options):
        """A dictionary adds to a good request; anything else is sent as it is."""
        content = {"json": GOOD | body} if isinstance(body, dict) else {"data": body}
        return requests.post(f"{self.url}/v1/audio/speech", timeout=60, **content, **options)

    def begin(self, body, version="1.1", missing=0):
        """A connection that has sent a request, but for `missing` bytes, and reads nothing yet."""
        link, content = socket.socket(), json.dumps(GOOD | body).encode()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.settimeout(60)
        link.connect(("127.0.0.1", int(self.url.rpartition(":")[2])))
        head = f"POST /v1/audio/speech HTTP/{version}\r\nHost: test\r\nContent-Length: {len(content) + missing}\r\n\r\n"
        link.sendall(head.encode() + content)
        return link

    @contextmanager
    def socket(self, config=None, **options):
        """`config` adds to a good configuration. Without it, none is sent."""
        url = f"ws{self.url.removeprefix('http')}/v1/audio/speech/stream"
        with connect(url, proxy=None, **options) as link:
            client = SocketClient(link)
            if config is not None:
                client.configure(config)
            yield client

    def upload(self, name, content=None, headers=None, **fields):
        files = {"audio_sample": ("voice.wav", recording() if content is None else content)}
        url = f"{self.url}/v1/audio/voices"
        return requests.post(url, {"name": name} | fields, files=files, headers=headers, timeout=60)

    def delete(self, name, **options):
        return requests.delete(f"{self.url}/v1/audio/voices/{quote(name, safe='')}", timeout=60, **options)

    def is_idle(self):
        return not self.state.active and not len(self.state.service.tts._admission)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        every = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in every if labels.items() <= sample.labels.items())


@contextmanager
def running(service, **settings):
    state = State(Settings(**{"drain_timeout": 1} | settings))
    state.service = service
    with listening(state, "127.0.0.1", 0) as (url, _):
        yield Server(url, state)


class SocketClient:
    def __init__(self, link):
        self.link = link

    def send(self, kind, **fields):
        self.link.send(json.dumps({"type": kind, **fields}))

    def configure(self, config):
        good = {name: value for name, value in GOOD.items() if name != "input"}
        self.send("session.config", **good | {"stream_audio": True} | config)

    def say(self, *pieces):
        for piece in pieces:
            self.send("input.text", text=piece)
        self.send("input.done")

    def receive(self):
        """Audio as bytes, and any other message as a dictionary."""
        message = self.link.recv(60)
        return message if isinstance(message, bytes) else json.loads(message)

    def until(self, kind="session.done"):
        """The messages up to the first of that kind, and the audio among them."""
        messages, audio = [], b""
        while not messages or messages[-1]["type"] != kind:
            if isinstance(message := self.receive(), bytes):
                audio += message
            else:
                messages.append(message)
        return messages, audio


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: "))


def recording(seconds=0.6, start=0.3):
    wave, rate = soundfile.read(RECORDING, dtype="int16")
    file = io.BytesIO()
    soundfile.write(file, wave[int(start * rate) : int((start + seconds) * rate)], rate, format="WAV")
    return file.getvalue()


def data_url(content):
    return "data:audio/wav;base64," + base64.b64encode(content).decode()


def write_voices(folder):
    folder.mkdir(exist_ok=True)
    (folder / "ann.wav").write_bytes(recording())
    (folder / "ann.txt").write_text(SAID, encoding="utf-8")
    (folder / "小明.wav").write_bytes(recording(start=1.2))
    return folder


def exactly(tokens):
    return {"min_tokens": tokens, "max_tokens": tokens}


def samples(pcm):
    return np.frombuffer(pcm, "<i2") * STEP


def assert_same_audio(actual, expected):
    """To the last bit of 16."""
    assert actual.shape == expected.shape
    assert np.abs(expected).max() > 100 * STEP
    np.testing.assert_allclose(actual, expected, rtol=0, atol=STEP)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
