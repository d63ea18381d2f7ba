"""A real WebSocket client against uvicorn."""

import io
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from servers import ENDLESS, SAID, TEXT, assert_same_audio, data_url, exactly, recording, running, samples, wait_until
from websockets.exceptions import ConnectionClosed, InvalidStatus

from cosyexport.errors import SynthesisError
from cosyexport.runtime.acoustic.silence import SilenceTrimmer
from cosyexport.runtime.async_text import running_loop
from cosyexport.serving.protocol import SessionConfig
from cosyexport.text.reader import TextReader

SHORT = {"seed": 0} | exactly(3)
GRANULARITIES = "none", "sentence", "clause", "token"
SPOKEN = ["audio.start", "audio.done", "session.done"]
WORDS = [f"{word} " for word in "The ferry ran again on Monday once the river had fallen and the mud was dry".split()]  # noqa: SIM905


def kinds(messages):
    return [message["type"] for message in messages]


def streamed(tts, text, voice, **options):
    return np.concatenate(list(tts.stream(text, voice, **SHORT | options)))


def close_code(client):
    with pytest.raises(ConnectionClosed) as closed:
        client.receive()
    return closed.value.rcvd.code


def refusal(server, **options):
    with pytest.raises(InvalidStatus) as refused, server.socket(**options):
        pass
    response = refused.value.response
    return response.status_code, json.loads(response.body)["error"]["message"]


def test_by_default_an_utterance_is_one_wav_file(server, tts, ann):
    with server.socket() as client:
        client.send("session.config", model="any", task_type="CustomVoice", language="Auto", speed=1.0, **SHORT)
        client.say("The ferry ran. ", "It was late.")
        start, file, done, end = (client.receive() for _ in range(4))
    position = {"utterance_index": 0, "sentence_index": 0}
    audio = {"sentence_text": "The ferry ran. It was late.", "format": "wav", "sample_rate": 24000, "channels": 1}
    assert start == {"type": "audio.start", **position, **audio}
    assert done == {"type": "audio.done", **position, "total_bytes": len(file), "error": False, "cut_off": False}
    assert end == {"type": "session.done", "utterance_index": 0, "total_sentences": 1}
    assert_same_audio(soundfile.read(io.BytesIO(file))[0], tts.speak(audio["sentence_text"], ann, **SHORT))


@pytest.mark.parametrize(
    ("granularity", "sentences"),
    [("sentence", ["Dr. Lee came, at last.", "好。"]), ("clause", ["Dr. Lee came,", "at last.", "好。"])],
)
def test_sentences_are_spoken_before_the_input_is_done(server, tts, ann, granularity, sentences):
    with server.socket({"split_granularity": granularity}) as client:
        for character in "Dr. Lee came, at last. 好。And":
            client.send("input.text", text=character)
        for index, sentence in enumerate(sentences):
            (start, _), audio = client.until("audio.done")
            assert (start["sentence_text"], start["sentence_index"]) == (sentence, index)
            assert_same_audio(samples(audio), streamed(tts, sentence, ann))
        client.say(" so on")
        (start, _, end), _ = client.until()
    assert (start["sentence_text"], end["total_sentences"]) == ("And so on", len(sentences) + 1)


@pytest.fixture
def talker_texts(service, monkeypatch):
    """The text of every prompt that the server's talker is given, with its prefix."""
    texts = []
    talker = service.tts._pipeline.talker
    talk = talker.talk

    def note(prompt, *more):
        ids = list(prompt.text)
        texts.append((service.tokenizer.decode(prompt.prefix), service.tokenizer.decode(ids)))
        return talk(replace(prompt, text=ids), *more)

    monkeypatch.setattr(talker, "talk", note)
    return texts


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("Read [Python: the tutorial](https://docs.python.org/3/) now.", "Read Python: the tutorial now."),
        ("价格如下：25，30。", "价格如下：二十五，三十。"),
        ("Wir haben viele Karten verkauft. 2345. Das ist gut.", "Wir haben viele Karten verkauft. 2345. Das ist gut."),
    ],
    ids=["link", "zh", "de"],
)
def test_every_granularity_gives_the_talker_the_words_of_the_whole_text(
    server, talker_texts, granularity, text, spoken
):
    with server.socket({"split_granularity": granularity} | exactly(1)) as client:
        client.say(*text)
        client.until()
    assert re.findall(r"\w+", " ".join(piece for _, piece in talker_texts)) == re.findall(r"\w+", spoken)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_an_instruction_in_the_text_is_used_or_refused_and_never_spoken(server, talker_texts, granularity):
    instruction = "You are a helpful assistant. Speak softly.<|endofprompt|>"
    with server.socket({"split_granularity": granularity}) as client:
        client.say(*instruction, "It rains.")
        messages, audio = client.until()
    if granularity == "token":
        assert "cannot hold <|endofprompt|>" in messages[1]["message"] and not audio and not talker_texts
    else:
        assert talker_texts == [(instruction, "It rains.")]


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_a_pause_is_silence_at_every_granularity_as_over_http(server, granularity):
    text = 'Wait here. <break time="2s"/> Now go on.<break time="1s"/>'
    with server.socket({"split_granularity": granularity, "trim_silence": False}) as client:
        client.say(*text)
        audio = client.until()[1]
    for heard in samples(audio), samples(server.post({"input": text}).content):
        first, pause, second, last = np.split(heard, np.cumsum([3 * 960, 48000, 3 * 960]))
        assert first.any() and second.any() and not pause.any() and not last.any() and len(last) == 24000


def test_only_an_utterances_first_sentence_loses_its_silence(server, monkeypatch):
    monkeypatch.setattr(SilenceTrimmer, "__call__", lambda _, chunk, last: chunk[:0])
    with server.socket({"split_granularity": "sentence", "stream_audio": True}) as client:
        for _ in range(2):
            client.say("It rains. It snows. It clears.")
            sizes = [message["total_bytes"] for message in client.until()[0] if message["type"] == "audio.done"]
            assert [size > 0 for size in sizes] == [False, True, True]


def test_text_that_is_refused_ends_its_utterance_and_keeps_the_socket(server):
    with server.socket({"split_granularity": "sentence"}) as client:
        client.say("- " * 50 + "deep\n\n", "After.")
        (error, end), audio = client.until()
        assert "nested over" in error["message"] and end["total_sentences"] == 0 and not audio
        client.say(TEXT)
        assert kinds(client.until()[0]) == SPOKEN


@pytest.mark.parametrize("granularity", ["clause", "token"])
def test_the_worst_texts_a_character_at_a_time_keep_nobody_else_waiting(server, tts, ann, monkeypatch, granularity):
    table = "|a" + "|!" * 99 + "|\n" + "|-" * 100 + "|\n" + "|\n" * 200
    loops = set()
    feed = TextReader.feed

    def feed_and_note(reader, text):
        loops.add(running_loop())
        yield from feed(reader, text)

    def flood():
        with server.socket({"split_granularity": granularity} | exactly(1)) as client:
            for text in "a" + ". " * 2000, "a" + "\n" * 1000, table:
                client.say(*text)
                assert "error" not in kinds(client.until()[0])

    monkeypatch.setattr(TextReader, "feed", feed_and_note)
    waits = []
    with ThreadPoolExecutor(1) as pool, server.socket({}) as other:
        flooding = pool.submit(flood)
        other.say(TEXT)
        while not flooding.done():
            waits.append(server.get("/health").elapsed.total_seconds())
            time.sleep(0.05)
        flooding.result()
        assert_same_audio(samples(other.until()[1]), streamed(tts, TEXT, ann))
    assert max(waits) < 1
    assert loops == {None}


def test_tokens_are_spoken_as_they_arrive(server, tts, ann):
    pieces = WORDS * 3
    with server.socket({"split_granularity": "token", "stream_audio": None} | exactly(60)) as client:
        for piece in pieces:
            client.send("input.text", text=piece)
        start, first = client.receive(), client.receive()
        assert start["type"] == "audio.start" and isinstance(first, bytes)
        client.send("input.done")
        messages, rest = client.until()
    assert kinds(messages) == SPOKEN[1:]
    assert_same_audio(samples(first + rest), streamed(tts, iter(pieces), ann, **exactly(60)))


def test_a_long_pause_in_the_tokens_frees_the_place_and_loses_no_text(serving, tts, ann):
    server = serving(client_timeout=0.3)
    with server.socket({"split_granularity": "token"}) as client:
        client.send("input.text", text="One moment.")
        assert_same_audio(samples(client.until("audio.done")[1]), streamed(tts, iter(["One moment."]), ann))
        wait_until(server.is_idle)
        client.say(" Found it.")
        (*_, end), audio = client.until()
    assert audio and end["total_sentences"] == 2


@pytest.mark.parametrize("granularity", ["none", "sentence", "token"])
def test_two_utterances_and_a_cancel_leave_no_request_behind(serving, tts, ann, granularity):
    server, config = serving(), {"split_granularity": granularity}
    expected = streamed(tts, iter([TEXT]) if granularity == "token" else TEXT, ann)
    with server.socket(config) as client:
        client.say(TEXT)
        assert_same_audio(samples(client.until()[1]), expected)
        client.configure(config | exactly(2000))
        client.say(ENDLESS["input"])
        client.say("This waits behind it, and goes with it.")
        while not isinstance(client.receive(), bytes):
            pass
        client.send("input.cancel")
        ends = [client.until()[0][-1], client.receive()]
        assert [(end["utterance_index"], end["cancelled"]) for end in ends] == [(1, True), (2, True)]
        assert server.is_idle()
        client.configure(config)
        client.say(TEXT)
        messages, audio = client.until()
        assert kinds(messages) == SPOKEN and messages[-1]["utterance_index"] == 3
        assert_same_audio(samples(audio), expected)
        assert server.is_idle() and server.metric("cosyexport_open_sockets") == 1
    wait_until(lambda: not server.metric("cosyexport_open_sockets"))
    assert [server.metric("cosyexport_requests_total", status=status) for status in ("200", "499")] == [2, 1]
    assert server.metric("cosyexport_first_audio_seconds_count", mode="socket") == 3


@pytest.mark.parametrize("granularity", ["none", "token"])
def test_a_flush_or_a_cancel_with_nothing_spoken_is_still_answered(server, granularity):
    with server.socket({"split_granularity": granularity}) as client:
        client.say(" ")
        assert client.receive() == {"type": "session.done", "utterance_index": 0, "total_sentences": 0}
        client.send("input.cancel")
        assert client.receive()["cancelled"]
        client.send("input.text", text="Never")
        client.send("input.cancel")
        (*_, end), audio = client.until()
        assert end["cancelled"] and not audio and server.is_idle()


def test_close_lets_what_was_flushed_finish(server, tts, ann):
    with server.socket({"ref_audio": data_url(recording()), "ref_text": SAID, "sample_rate": 16000}) as client:
        client.say(TEXT)
        client.send("input.text", text="This was never flushed.")
        client.send("session.close")
        assert_same_audio(samples(client.until()[1]), streamed(tts, TEXT, ann, sample_rate=16000))
        assert client.receive()["cancelled"] and close_code(client) == 1000


def test_more_utterances_than_may_wait_are_all_answered_in_order(server):
    with server.socket({}) as client:
        client.say(TEXT)
        for _ in range(300):
            client.say()
        assert [client.until()[0][-1]["utterance_index"] for _ in range(301)] == list(range(301))


def test_a_cancel_is_heard_behind_the_sentences_of_a_long_text(server):
    with server.socket(exactly(2000)) as client:
        for _ in range(200):
            client.say(TEXT)
        client.send("input.cancel")
        assert all(client.until()[0][-1]["cancelled"] for _ in range(200))


def test_a_flush_is_answered_though_the_voice_was_refused(server):
    with server.socket({"voice": "Vivian"}) as client:
        client.say(TEXT)
        (refused, _, end), _ = client.until()
    assert refused["param"] == "voice" and end == {"type": "session.done", "utterance_index": 0, "total_sentences": 0}


def test_a_chunks_last_frame_holds_its_rest(serving):
    with serving(client_timeout=10).socket(exactly(10)) as client:
        client.say(TEXT)
        _, first, rest = (client.receive() for _ in range(3))
    assert [len(first), len(rest)] == [16384, 2816]


@pytest.mark.parametrize(("timeout", "rate", "size"), [(30, 24000, 49152), (10, 24000, 16384), (30, 48000, 65536)])
def test_thirty_frames_of_live_audio_play_within_about_the_clients_timeout(serving, timeout, rate, size):
    options = {"initial_codec_chunk_frames": 50, "sample_rate": rate, **exactly(40)}
    with serving(client_timeout=timeout).socket(options) as client:
        client.say(TEXT)
        _, first = (client.receive() for _ in range(2))
    assert len(first) == size


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ("{", "Invalid JSON"),
        ("[1]", "object"),
        ("[" * 5000, "Invalid JSON"),
        (b"\0\1", "binary"),
        ('{"text": "Hi"}', "type"),
        ('{"type": "input.audio"}', "input.cancel"),
        ('{"type": "input.text", "text": 5}', "text: "),
        ('{"type": "input.text", "text": "\\ud800"}', "Invalid JSON"),
        (json.dumps({"type": "input.text", "text": "a" * 4097}), "4096 characters"),
        ('{"type": "session.config", "voice": "nobody"}', "no voice"),
        ('{"type": "session.config", "pitch": 2}', "pitch: "),
        ('{"type": "session.config", "word_timestamps": true}', "word_timestamps: "),
        ('{"type": "session.config", "min_tokens": 9, "max_tokens": 1}', "above max_tokens"),
        ('{"type": "session.config", "ref_audio": "/etc/hostname"}', "inline"),
    ],
    ids=range(14),
)
def test_a_malformed_message_gets_an_error_and_the_socket_goes_on(server, message, said):
    with server.socket({}) as client:
        client.link.send(message)
        error = client.receive()
        assert error["type"] == "error" and said in error["message"]
        client.say()
        assert client.receive()["type"] == "session.done"


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.text(), max_size=2)


@given(st.dictionaries(st.sampled_from(sorted(set(SessionConfig.model_fields) - {"type"})), VALUES, max_size=2))
def test_no_value_of_a_field_is_the_servers_fault(server, fields):
    with server.socket({}) as client:
        client.configure(fields)
        client.say()
        assert {message.get("code") for message in client.until()[0]} <= {None, "bad_request"}


def test_messages_out_of_order_are_refused_and_change_nothing(server, tts, ann):
    with server.socket() as client:
        client.send("input.text", text="Too early.")
        assert "session.config first" in client.receive()["message"]
        client.configure({})
        client.send("input.text", text=TEXT)
        client.configure({"voice": "小明"})
        assert "input.done first" in client.receive()["message"]
        client.send("input.done")
        assert_same_audio(samples(client.until()[1]), streamed(tts, TEXT, ann))


@pytest.mark.parametrize("granularity", ["none", "token"])
def test_a_fault_fails_its_sentence_and_keeps_the_socket(server, service, monkeypatch, granularity):
    def fail(*_, **__):
        raise SynthesisError("NaN in /secret/flow.plan")

    with server.socket({"split_granularity": granularity}) as client:
        with monkeypatch.context() as patch:
            patch.setattr(service.tts, "stream", fail)
            client.say(*WORDS)
            (_, error, done, _), _ = client.until()
        assert error["code"] == "internal_server_error" and "secret" not in error["message"] and done["error"]
        client.say(TEXT)
        assert kinds(client.until()[0]) == SPOKEN


def test_sockets_share_the_queue_with_requests_and_an_abandoned_one_leaves_it(serving):
    server = serving(max_queue=1)
    with server.socket(exactly(2000)) as first, server.socket({}) as second:
        first.say(TEXT)
        wait_until(lambda: server.state.active)
        second.say(TEXT)
        assert second.until()[0][1]["code"] == "too_many_requests"
        assert server.post({}).status_code == 429
        first.link.close_socket()
        wait_until(server.is_idle, 5)
        second.say(TEXT)
        assert kinds(second.until()[0]) == SPOKEN


def test_the_number_of_sockets_and_the_size_of_a_message_are_limited(serving):
    server = serving(max_sockets=1, max_body_mb=0.001)
    with server.socket({}) as client:
        assert refusal(server) == (429, "1 sockets are already open. Try again shortly.")
        client.send("input.text", text="a" * 1500)
        assert client.receive()["code"] == "request_too_large"
        client.send("input.text", text="a" * 3000)
        assert close_code(client) == 1009


@pytest.mark.parametrize(("settings", "config"), [({"idle_timeout": 0.2}, {}), ({"client_timeout": 0.2}, None)])
def test_an_idle_socket_is_told_so_and_closed(serving, settings, config):
    with serving(**settings).socket(config) as client:
        assert "idle for 0.2 s" in client.receive()["message"] and close_code(client) == 1000


def test_a_socket_is_not_idle_while_it_speaks(serving, service, monkeypatch):
    stream = service.tts.stream
    monkeypatch.setattr(service.tts, "stream", lambda *given, **named: time.sleep(0.8) or stream(*given, **named))
    with serving(idle_timeout=0.4).socket({}) as client:
        client.say(TEXT)
        assert kinds(client.until()[0]) == SPOKEN


def test_the_key_guards_the_socket(serving):
    server = serving(api_key="sesame")
    assert refusal(server)[0] == refusal(server, subprotocols=["bearer", "sesam"])[0] == 401
    for options in {"additional_headers": {"Authorization": "Bearer sesame"}}, {"subprotocols": ["bearer", "sesame"]}:
        with server.socket({}, **options) as client:
            client.say()
            assert client.receive()["type"] == "session.done"


def test_a_page_of_another_origin_needs_leave(serving):
    server = serving(cors_origin=["https://app.example"])
    for origin in "https://other.example", "null", "http://127.0.0.1:1":
        status, message = refusal(server, origin=origin)
        assert status == 403 and "--cors-origin" in message
    for origin in "https://app.example", server.url:
        with server.socket({}, origin=origin) as client:
            client.say()
            assert client.receive()["type"] == "session.done"


@pytest.mark.parametrize("outlasts", [False, True])
def test_a_shutdown_waits_for_an_utterance_that_has_begun(service, capfd, outlasts):
    shutdown = running(service, drain_timeout=0.5 if outlasts else 30)
    server = shutdown.__enter__()
    with server.socket({}) as idle, server.socket({"split_granularity": "token"}) as busy:
        busy.send("input.text", text=TEXT)
        assert busy.receive()["type"] == "audio.start"
        stopping = threading.Thread(target=shutdown.__exit__, args=(None, None, None))
        stopping.start()
        assert close_code(idle) == 1012
        if outlasts:
            assert busy.receive()["code"] == "service_unavailable"
        else:
            busy.send("input.done")
            assert busy.until()[1]
        assert close_code(busy) == 1012
    stopping.join()
    assert server.is_idle() and "ERROR" not in capfd.readouterr().err
