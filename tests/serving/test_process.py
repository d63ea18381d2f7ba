"""`cosyexport serve` as a process: from its start, through a crowd, to SIGTERM."""

import base64
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import requests
from servers import (
    SAID,
    SAMPLES_PER_TOKEN,
    TEXT,
    Server,
    assert_same_audio,
    data_url,
    events,
    exactly,
    recording,
    samples,
    wait_until,
)

REQUESTS, CLIENTS, KINDS = 500, 32, 24
MALFORMED = [b"{", {"voice": "nobody"}, {"input": ""}, {"speed": 0}, {"ref_audio": data_url(b"text")}]
SOCKETS = 200
MAX_GROWTH_BYTES = 20e6
LISTENING = re.compile(rb"Listening on (\S+)\.\n")  # the whole line: its end is written apart


@pytest.fixture(scope="module")
def started(fp32_bundle, voices_folder, tmp_path_factory):
    """The process, its server, and the statuses of health, readiness and speech while it was cold."""
    log = tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "cosyexport", "serve", fp32_bundle, "--port", "0", "--voices", voices_folder]
    command += ["--default-voice", "ann", "--device", "cpu", "--batch-invariant", "--max-queue", "28"]
    with log.open("wb") as file:
        process = psutil.Popen(command, stderr=file)
    try:
        wait_until(lambda: LISTENING.search(log.read_bytes()) or process.poll() is not None, 120)
        server = Server(LISTENING.search(log.read_bytes())[1].decode())
        cold = [answer.status_code for answer in (server.get("/health"), server.get("/ready"), server.post({}))]
        wait_until(lambda: server.get("/ready").ok, 120)
        yield process, server, cold
        assert b"Traceback" not in log.read_bytes()
    finally:
        if process.poll() is None:
            process.kill()


def test_it_listens_on_loopback_and_is_ready_only_once_warm(started):
    process, _, cold = started
    assert cold == [200, 503, 503]
    assert [link.laddr.ip for link in process.net_connections() if link.status == "LISTEN"] == ["127.0.0.1"]


def good_request(tts, ann, kind):
    """A body, and the audio that the library gives for it."""
    text, mode, options = f"{TEXT[: 5 + kind % 7]}.", (None, "audio", "sse")[kind % 3], exactly(1 + kind // 4)
    body, voice = {"input": text, "seed": kind, "stream_format": mode, **options}, ann
    if kind % 4:
        inline = recording(0.3, start=0.3 + kind / 20)
        body, voice = body | {"ref_audio": data_url(inline), "ref_text": SAID}, tts.voice(inline, SAID)
    if mode is None:
        return body, tts.speak(text, voice, seed=kind, **options)
    return body, np.concatenate(list(tts.stream(text, voice, seed=kind, **options)))


def audio_of(answer):
    if answer.headers["content-type"] != "text/event-stream":
        return samples(answer.content)
    *deltas, done = events(answer.text.splitlines())
    assert done["type"] == "speech.audio.done"
    return samples(b"".join(base64.b64decode(delta["audio"]) for delta in deltas))


def test_a_crowd_gets_its_own_audio_or_429_and_memory_stays_flat(started, tts, ann):
    (process, server, _), good = started, [good_request(tts, ann, kind) for kind in range(KINDS)]
    assert len({audio.tobytes() for _, audio in good}) == KINDS

    def call(number):
        chance = random.Random(number)
        body, expected = chance.choice(good)
        if number % 10 == 0:
            assert server.post(chance.choice(MALFORMED)).status_code in (400, 429)
            return "malformed"
        if number % 10 == 1:
            with server.begin(body | exactly(40), missing=int(number % 30 == 1)) as link:
                if number % 30 == 11 and body["stream_format"]:
                    link.recv(1)
            return "abandoned"
        if (answer := server.post(body)).status_code == 429:
            time.sleep(1)  # or the refused would use up the requests
            return "refused"
        assert_same_audio(audio_of(answer), expected)
        return "served"

    outcomes, memory = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for half in range(REQUESTS // 2), range(REQUESTS // 2, REQUESTS):
            outcomes.update(pool.map(call, half))
            wait_until(lambda: not server.metric("cosyexport_active_requests"))
            memory.append(process.memory_info().rss)
    print(outcomes, memory)
    assert outcomes["malformed"] == outcomes["abandoned"] == 50 and outcomes["served"] > 200
    assert not server.metric("cosyexport_requests_total", status="500")
    assert memory[1] - memory[0] < MAX_GROWTH_BYTES


def test_200_sockets_get_their_own_audio_and_memory_stays_flat(started, tts, ann, voices_folder):
    process, server, _ = started
    other = tts.voice(voices_folder / "小明.wav")
    configs, good = [], []
    for tokens, granularity in enumerate(("none", "sentence", "token"), 1):
        for name, voice in ("ann", ann), ("小明", other):
            configs.append({"voice": name, "split_granularity": granularity} | exactly(tokens))
            text = iter([TEXT]) if granularity == "token" else TEXT
            good.append(np.concatenate(list(tts.stream(text, voice, seed=0, **exactly(tokens)))))
    assert len({audio.tobytes() for audio in good}) == len(good)

    def talk(client, number):
        if number % 5 in (0, 2):  # abandoned, in the middle of the text or of the speech
            client.send("input.text", text=TEXT)
            if number % 10 == 0:
                client.send("input.done")
            client.link.close_socket()
            return
        if number % 5 == 1:
            client.link.send(random.Random(number).choice(["{", b"\0", '{"type": "input.text", "text": []}']))
            assert client.receive()["type"] == "error"
        client.say(TEXT[:7], TEXT[7:])
        assert_same_audio(samples(client.until()[1]), good[number % len(good)])

    memory = []
    for _ in range(2):
        with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
            clients = [stack.enter_context(server.socket(configs[n % len(good)])) for n in range(SOCKETS // 2)]
            list(pool.map(talk, clients, range(len(clients))))
        wait_until(lambda: not server.metric("cosyexport_open_sockets"))
        assert not server.metric("cosyexport_active_requests")
        memory.append((process.memory_info().rss, process.num_fds()))
    assert memory[1][0] - memory[0][0] < MAX_GROWTH_BYTES and memory[1][1] <= memory[0][1] + 2


def test_sigterm_lets_a_stream_finish(started):
    process, server, _ = started
    answer = server.post({"stream_format": "audio"} | exactly(200), stream=True)
    process.terminate()
    assert len(samples(answer.content)) == 200 * SAMPLES_PER_TOKEN
    assert process.wait(30) == 0
    with pytest.raises(requests.ConnectionError):
        server.get("/ready")
