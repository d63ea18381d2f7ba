"""Many requests at once: each gets what it would get alone, and none can harm another."""

import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from voices import TEXT, error, exactly, flow_voice

from cosyexport import BusyError, CosyExportError, Synthesizer, Voice
from cosyexport.engines.onnx_runtime import OnnxRuntime
from cosyexport.runtime.acoustic.flow.task import FlowStream, FlowTask
from cosyexport.runtime.acoustic.render import Render
from cosyexport.runtime.acoustic.windows import Window
from cosyexport.runtime.playback import Playback


def together(calls):
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(lambda call=call: (barrier.wait(), call())[1]) for call in calls]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


class Spy:
    """A runner that notes its calls' rows, and may change their outputs."""

    def __init__(self, runner, change=lambda inputs, outputs: None):
        self.runner, self.change, self.rows = runner, change, []

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def __call__(self, inputs):
        outputs = self.runner(inputs)
        self.rows.append(len(next(iter(inputs.values()))))
        self.change(inputs, outputs)
        return outputs


def spy_on(tts, monkeypatch, graph, **options):
    owner, name = {
        "talker": (tts._pipeline.talker_worker.model, "runner"),
        "flow": (tts._pipeline.flow_worker.solver, "_plain"),
        "vocoder": (tts._pipeline.vocoder_worker.vocoder, "_decoder"),
    }[graph]
    monkeypatch.setattr(owner, name, spy := Spy(getattr(owner, name), **options))
    return spy


def requests(tts, golden, count):
    def request(n):
        voice, options = flow_voice(golden, 3 * n), {"seed": n, **exactly(20 + 3 * n)}
        text = TEXT * (1 + n % 2)
        if n % 4 == 3:
            return np.concatenate(list(tts.stream(iter(text) if n % 8 == 3 else text, voice, **options)))
        return tts.speak(text, voice, **options)

    return [lambda n=n: request(n) for n in range(count)]


def test_each_request_gives_what_it_gives_alone(tts, golden, monkeypatch):
    calls = requests(tts, golden, 20)  # more than a batch, so that some wait
    alone = [call() for call in calls]
    spies = [spy_on(tts, monkeypatch, graph) for graph in ("talker", "flow", "vocoder")]
    # Each worker starts when enough work waits for it, so that the batches do not depend on the machine's speed.
    for worker in tts._pipeline.talker_worker, tts._pipeline.flow_worker:
        worker.call(lambda worker=worker: eventually(lambda: len(worker.jobs + worker._arrivals) >= len(calls)))
    for expected, future in zip(alone, together(calls), strict=True):
        assert error(future.result(), expected) < 1e-2
    talker, flow, vocoder = (max(spy.rows) for spy in spies)
    assert talker == 16 and flow > 2 and vocoder > 1


def test_batch_invariant_audio_is_equal_bit_for_bit(fp16_bundle, golden, monkeypatch):
    with Synthesizer.load(fp16_bundle, "onnxruntime", "cpu", batch_invariant=True) as tts:
        calls, shapes = requests(tts, golden, 6), set()
        spy_on(
            tts, monkeypatch, "talker", change=lambda i, _: shapes.add((i["embeddings"].shape[1], i["keys_0"].shape))
        )
        alone = [call() for call in calls]
        for expected, future in zip(alone, together(calls), strict=True):
            assert np.array_equal(future.result(), expected)
        assert len({shape for new, shape in shapes if new == 1}) == 1


def test_batch_invariant_tokens_are_equal_where_a_result_depends_on_its_row(fp32_bundle, golden, monkeypatch):
    def differ_by_row(inputs, outputs):
        outputs["logits"][1:].neg_()

    monkeypatch.setattr(OnnxRuntime, "rows_are_alike", False)
    with Synthesizer.load(fp32_bundle, "onnxruntime", "cpu", batch_invariant=True) as tts:
        spy_on(tts, monkeypatch, "talker", change=differ_by_row)
        voice, worker = flow_voice(golden, 0), tts._pipeline.talker_worker
        calls = [partial(tts.tokens, TEXT, voice, seed=n, **exactly(4 + n)) for n in range(18)]  # two must wait
        alone = [call() for call in calls]
        worker.call(lambda: eventually(lambda: len(worker.jobs + worker._arrivals) == len(calls)))
        for expected, future in zip(alone, together(calls), strict=True):
            assert np.array_equal(future.result(), expected)
        assert len(worker._batches) == 16


def flow_job(tts, golden, tokens=20, live=False):
    window = Window(0, 0, tokens, tokens, [5] * tokens, True, True)
    return Render(Playback(live=live), FlowTask(tts._dims.flow, FlowStream(flow_voice(golden, 0)), window, False))


def test_first_chunks_go_first(tts, golden):
    order, held = [], threading.Event()
    tts._pipeline.flow_worker.call(held.wait)
    jobs = {}
    for name, tokens in ("offline", 20), ("later", 220), ("first", 90):
        jobs[name] = flow_job(tts, golden, tokens, live=name != "offline")
        if name == "later":
            jobs[name].playback.played(1.0)
        jobs[name].result.add_done_callback(lambda _, name=name: order.append(name))
    tts._pipeline.flow_worker.submit(*jobs.values())
    held.set()
    assert eventually(lambda: len(order) == 3) and order.index("first") < order.index("later")


@pytest.mark.parametrize(("jobs", "is_vocoding", "waits"), [(2, True, True), (2, False, False), (12, True, False)])
def test_only_a_thin_batch_waits_and_only_for_a_busy_vocoder(tts, golden, monkeypatch, jobs, is_vocoding, waits):
    flow, vocoder = tts._pipeline.flow_worker, tts._pipeline.vocoder_worker
    first, late = [flow_job(tts, golden) for _ in range(jobs)], flow_job(tts, golden)
    assert eventually(vocoder.idle.is_set)
    monkeypatch.setattr(vocoder, "idle", threading.Event())
    monkeypatch.setattr(vocoder.idle, "wait", lambda _: batches or flow.submit(late))
    batches, solve = [], flow._solve
    monkeypatch.setattr(flow, "_solve", lambda batch: (batches.append([job for job, _ in batch]), solve(batch)))
    if not is_vocoding:
        vocoder.idle.set()
    flow.submit(*first)
    assert all(job.result.result(120).shape == (80, 40) for job in first)
    assert (late in batches[0]) == waits
    assert not waits or late.result.result(120).shape == (80, 40)


def test_the_vocoder_is_idle_only_without_work(tts, golden, monkeypatch):
    idle, seen = tts._pipeline.vocoder_worker.idle, []
    spy_on(tts, monkeypatch, "vocoder", change=lambda *_: seen.append(idle.is_set()))
    tts.speak(TEXT, flow_voice(golden), **exactly(20))
    assert seen == [False] and idle.wait(120)


@pytest.mark.parametrize("graph", ["talker", "flow", "vocoder"])
def test_a_nan_ends_its_own_request_alone(tts, golden, monkeypatch, graph):
    healthy = requests(tts, golden, 3)
    alone = [call() for call in healthy]
    # This voice overflows float32 in the flow. For the other two, NaN is planted in the rows that are its own.
    voice = Voice([7] * 300, [1] * 4, np.full((80, 8), 3e38 if graph == "flow" else 0), np.ones(192))

    def plant(inputs, outputs):
        own = inputs["past"] > 300 if graph == "talker" else inputs["lengths"] == 22
        next(iter(outputs.values()))[own] = torch.nan
        if graph == "talker":
            outputs["entries"][:, own] = torch.nan

    if graph != "flow":
        spy_on(tts, monkeypatch, graph, change=plant)
    failing, *others = together([lambda: tts.speak(TEXT, voice, **exactly(11)), *healthy])
    with pytest.raises(CosyExportError, match=f"{graph} .* NaN"):
        failing.result()
    assert all(error(future.result(), expected) < 1e-2 for future, expected in zip(others, alone, strict=True))
    assert error(healthy[0](), alone[0]) < 1e-2


@pytest.mark.parametrize("graph", ["talker", "flow", "vocoder"])
def test_a_back_end_that_raises_leaves_the_synthesizer_working(tts, golden, monkeypatch, graph):
    def explode(inputs, outputs):
        if graph != "talker" or inputs["embeddings"].shape[1] == 1:
            raise MemoryError("no room")

    (call,) = requests(tts, golden, 1)
    expected = call()
    with monkeypatch.context() as patch:
        spy_on(tts, patch, graph, change=explode)
        with pytest.raises(CosyExportError, match=r"no room.*--max-batch"):
            call()
    assert np.array_equal(call(), expected)
    tts._pipeline.flow_worker.cache.clear()  # of its shortage


@pytest.mark.parametrize("how", ["close", "drop", "drop unread", "close while waiting for text"])
def test_an_abandoned_stream_frees_its_place(tts, golden, how):
    released = threading.Event()
    text = itertools.chain(["Some words that are long enough to start. "], iter(released.wait, True))
    stream = tts.stream(text if "text" in how else TEXT, flow_voice(golden), seed=0, **exactly(5000))
    if how != "drop unread":
        next(stream)
    if "close" in how:
        stream.close()
        assert list(stream) == []
    del stream
    gc.collect()
    assert len(tts._admission) == 0
    assert eventually(lambda: not tts._pipeline.talker_worker.jobs and not tts._pipeline.flow_worker.jobs)
    released.set()
    assert eventually(lambda: all(thread.name != "cosyexport-stream" for thread in threading.enumerate()))


def test_a_slow_reader_holds_up_nobody_and_piles_up_nothing(tts, golden):
    with tts.stream(TEXT, flow_voice(golden), seed=0, max_chunk=25, **exactly(400)) as unread:
        assert eventually(lambda: len(unread._channel.chunks) == 4 and not tts._pipeline.talker_worker.jobs)
        assert len(tts.speak(TEXT, flow_voice(golden), **exactly(5))) == 5 * 960
        assert len(unread._channel.chunks) == 4
        assert sum(map(len, unread)) == 400 * 960


def test_an_error_in_the_callers_text_reaches_the_caller(tts, golden):
    def text():
        yield "Some words first, "
        raise KeyError("upstream")

    with pytest.raises(KeyError, match="upstream"):
        list(tts.stream(text(), flow_voice(golden)))
    assert len(tts._admission) == 0


def test_a_full_queue_refuses_at_once_and_closing_ends_everything(fp32_bundle, golden):
    tts, voice = Synthesizer.load(fp32_bundle, "onnxruntime", "cpu", max_queue=2), flow_voice(golden)
    streams = [tts.stream(TEXT, voice, **exactly(5000)) for _ in range(2)]
    with pytest.raises(BusyError, match="2 requests"):
        tts.speak(TEXT, voice)
    streams.pop().close()
    assert len(tts.tokens(TEXT, voice, **exactly(3))) == 3
    tts.close()
    with pytest.raises(CosyExportError, match="closed"):
        list(streams[0])
    with pytest.raises(CosyExportError, match="closed"):
        tts.speak(TEXT, voice)


def test_a_dropped_synthesizer_stops_its_threads_but_not_its_streams(fp32_bundle, golden):
    before = set(threading.enumerate())
    stream = Synthesizer.load(fp32_bundle, "onnxruntime", "cpu").stream(TEXT, flow_voice(golden), **exactly(40))
    gc.collect()
    assert sum(map(len, stream)) == 40 * 960
    assert eventually(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


def test_closing_ends_a_stream_that_waits_for_text(fp32_bundle, golden):
    released = threading.Event()
    with Synthesizer.load(fp32_bundle, "onnxruntime", "cpu") as tts:
        stream = tts.stream(iter(released.wait, True), flow_voice(golden))
    with pytest.raises(CosyExportError, match="closed"):
        next(stream)
    released.set()


def test_a_forked_process_is_refused_and_does_not_hang(tts, golden, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(CosyExportError, match="fork"):
        tts.tokens(TEXT, flow_voice(golden))


def test_neither_padding_nor_an_earlier_call_reaches_the_audio(tts, monkeypatch):
    monkeypatch.setattr(tts._pipeline.vocoder_worker.vocoder, "_pads", True)  # as on a GPU
    mel = np.random.default_rng(0).normal(-4, 1, (80, 60))
    expected = tts.vocode(mel[:, :9])
    tts.vocode(mel + 5)

    def spoil_padding(inputs, outputs):
        outputs["audio"][0, 480 * int(inputs["lengths"][0]) :] = torch.nan

    spy_on(tts, monkeypatch, "vocoder", change=spoil_padding)
    assert np.array_equal(tts.vocode(mel[:, :9]), expected)
