"""The requests that other projects' clients send by default, against a server started as the docs say."""

import base64
import io
import json

import av
import pytest
import requests
from servers import SAMPLES_PER_TOKEN, TEXT, events, exactly

TOKENS = 45  # enough for two chunks
# Recorded from pipecat-ai 1.15.0 and livekit-plugins-openai 1.8.9. Open WebUI's follows its routers/audio.py.
PIPECAT = {"model": "gpt-4o-mini-tts", "input": TEXT, "voice": "alloy", "response_format": "pcm"}
LIVEKIT = PIPECAT | {"voice": "ash", "response_format": "mp3", "speed": 1.0, "stream_format": "sse"}
OPEN_WEBUI = {"model": "tts-1", "input": TEXT, "voice": "alloy"}


@pytest.fixture
def send(serving, service, ann, monkeypatch):
    """Sends a body as it is. The server is held to one length of speech, and must pick the default voice."""
    server, stream = serving(stream_by_default=True), service.tts.stream

    def short(text, voice, **options):
        assert voice == ann
        return stream(text, voice, **options | exactly(TOKENS))

    def send(body):
        answer = requests.post(f"{server.url}/v1/audio/speech", json.dumps(body), stream=True, timeout=60)
        assert answer.ok and answer.headers["transfer-encoding"] == "chunked" and answer.headers["x-request-id"]
        return answer

    monkeypatch.setattr(service.tts, "stream", short)
    return send


def mp3_seconds(content):
    with av.open(io.BytesIO(content), format="mp3") as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode())


def test_pipecat_gets_pcm_in_several_parts(send):
    parts = list(send(PIPECAT).iter_content(None))
    assert len(parts) > 1 and sum(map(len, parts)) == 2 * TOKENS * SAMPLES_PER_TOKEN


def test_livekit_gets_mp3_in_events_and_then_the_usage(send):
    *deltas, done = events(send(LIVEKIT).text.splitlines())
    assert len(deltas) > 1 and done["usage"]["input_tokens"] > 0 and done["usage"]["output_tokens"] == TOKENS
    audio = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert mp3_seconds(audio) == pytest.approx(TOKENS / 25, abs=0.15)


def test_open_webui_gets_mp3(send):
    answer = send(OPEN_WEBUI)
    assert answer.headers["content-type"] == "audio/mpeg"
    assert mp3_seconds(answer.content) == pytest.approx(TOKENS / 25, abs=0.15)
