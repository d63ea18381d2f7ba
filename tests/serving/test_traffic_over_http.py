import json
from contextlib import closing

import pytest
from user_commands import run

from cosyexport.benchmark import traffic
from cosyexport.benchmark.speech_api import length_fields
from cosyexport.benchmark.speech_socket import SpeechSocket
from cosyexport.benchmark.traffic import LOADS, LoadSpec
from cosyexport.errors import BusyError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_requests(monkeypatch):
    monkeypatch.setattr(traffic, "SPEECH_TOKENS", (14, 21))
    monkeypatch.setattr(traffic, "VOICE_SECONDS", (0.5, 1.0))


def test_traffic_on_a_server_that_refuses_some_of_it(serving, monkeypatch):
    monkeypatch.setitem(LOADS, "known_16", LoadSpec(3))
    asked = "bench", "--traffic", "--url", serving(max_queue=2).url, "--seconds", 0.2
    results = json.loads(run(*asked, "--load", "known_16", "--load", "recorded_1", "--json").stdout)
    measured = {name for name, value in results["headline"].items() if value is not None}
    assert measured == {"known_16_x", "known_16_first_audio_p95_ms", "recorded_1_first_audio_ms", "underruns"}
    assert results["loads"][0]["refusals"] > 0
    monkeypatch.setitem(LOADS, "exact_16", LoadSpec(1, exact=True))
    assert "first sound" in run(*asked, "--load", "exact_16").stdout
    assert results["workload"]["known_voices_uploaded"] is False


def test_known_voices_are_uploaded_where_that_is_allowed_and_deleted_again(serving_folder, folder):
    before = sorted(folder.iterdir())
    asked = "bench", "--traffic", "--url", serving_folder().url, "--seconds", 0.1, "--load", "known_1"
    assert json.loads(run(*asked, "--json").stdout)["workload"]["known_voices_uploaded"]
    assert sorted(folder.iterdir()) == before


def socket_url(server):
    return server.url.replace("http", "ws")


def test_traffic_over_a_socket(serving_folder):
    url = socket_url(serving_folder())
    results = json.loads(
        run("bench", "--traffic", "--url", url, "--seconds", 0.1, "--load", "known_1", "--json").stdout
    )
    assert results["url"] == f"{url}/v1/audio/speech/stream" and results["workload"]["known_voices_uploaded"]
    assert results["headline"]["known_1_first_audio_ms"] > 0


def test_a_socket_that_is_refused_for_now_can_be_tried_again(serving):
    few_sockets, short_queue = serving(max_sockets=1), serving(max_queue=1)
    with few_sockets.socket(), short_queue.state.place():
        for server in few_sockets, short_queue:
            with closing(SpeechSocket(socket_url(server), None)) as client, pytest.raises(BusyError):
                list(client.speak({"input": "Hello.", "voice": "ann"}, streaming=True))


def test_a_socket_gives_all_of_the_audio_and_its_errors(serving, monkeypatch):
    url = socket_url(serving(api_key="secret")) + "/v1/audio/speech/stream"
    asked = "bench", "--url", url, "--model", "any", "-c", 1, "--rounds", 1, "--tokens", 5
    assert "COSYEXPORT_API_KEY" in run(*asked, status=2).stderr
    monkeypatch.setenv("COSYEXPORT_API_KEY", "secret")
    assert "nobody" in run(*asked, "--voice", "nobody", status=2).stderr
    body = {"input": "Hello.", "voice": "ann", "trim_silence": False, **length_fields(40)}
    with closing(SpeechSocket(url, "secret")) as client:
        streamed = [chunk.seconds for chunk in client.speak(body, streaming=True)]
        (whole,) = client.speak(body, streaming=False)
    assert len(streamed) > 1 and sum(streamed) == pytest.approx(1.6) == whole.seconds


def test_a_socket_is_kept_for_the_next_request_unless_its_answer_was_left(serving):
    server = serving()
    body = {"input": "Hello.", "voice": "ann", "trim_silence": False, **length_fields(40)}
    with closing(SpeechSocket(socket_url(server), None)) as client:
        list(client.speak(body, streaming=True))
        first = set(server.state.sockets)
        list(client.speak(body, streaming=True))
        assert len(first) == 1 and server.state.sockets == first
        with closing(client.speak(body, streaming=True)) as left:
            next(left)
        assert sum(chunk.seconds for chunk in client.speak(body, streaming=True)) == pytest.approx(1.6)
