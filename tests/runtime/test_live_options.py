"""What a voice agent asks of the library: async text and audio, voices by name, other speeds and sample rates."""

import asyncio
import threading

import numpy as np
import pytest
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from servers import wait_until
from voices import TEXT, error, exactly

from cosyexport import CosyExportError
from cosyexport.runtime.acoustic.speed import MelStretcher

SHORT = {"seed": 0, **exactly(8)}
PIECES = ["Hello th", "ere, all is well today."]


async def arriving(pieces=PIECES):
    for piece in pieces:
        await asyncio.sleep(0)
        yield piece


async def collect(stream):
    async with stream:
        return np.concatenate([chunk async for chunk in stream])


def no_request_is_left(tts):
    names = "cosyexport-stream", "cosyexport-text"
    return wait_until(lambda: not tts._admission and all(each.name not in names for each in threading.enumerate()))


@given(st.floats(0.25, 4), st.lists(st.integers(1, 40), min_size=2, max_size=6))
def test_a_mel_stretched_in_parts_has_no_seam(speed, sizes):
    mel = torch.randn(3, sum(sizes), generator=torch.Generator().manual_seed(0))
    stretch = MelStretcher(speed)
    parts = [stretch(part, last=index == len(sizes)) for index, part in enumerate(mel.split(sizes, dim=1), 1)]
    positions = (np.arange(max(1, int(sum(sizes) / speed))) + 0.5) * speed - 0.5
    expected = [np.interp(positions, np.arange(sum(sizes)), row) for row in mel.numpy()]
    np.testing.assert_allclose(torch.cat(parts, dim=1), expected, atol=1e-5)
    assert parts[0].shape[1] >= (sizes[0] - 1) / speed - 1  # nothing is held back that could be given


@pytest.mark.slow
@pytest.mark.parametrize("speed", [0.8, 4])
def test_a_stream_at_another_speed_still_comes_in_chunks(tts, speed):
    options = {"seed": 0, **exactly(60)}
    chunks = list(tts.stream(TEXT, "demo", speed=speed, left_context=0, **options))
    mel = torch.from_numpy(tts.mel(tts.tokens(TEXT, "demo", **options), "demo", streaming=True))
    stretched = torch.nn.functional.interpolate(mel[None], round(120 / speed), mode="linear")[0]
    assert len(chunks) > 1
    assert error(np.concatenate(chunks), tts.vocode(stretched)) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("rate", [8000, 44100])
def test_chunks_at_another_rate_join_to_the_resampled_whole(tts, rate):
    options = {"seed": 0, "first_chunk": 10, "early_first_chunk": True, **exactly(20)}
    native = np.concatenate(list(tts.stream(TEXT, "demo", **options)))
    chunks = list(tts.stream(TEXT, "demo", sample_rate=rate, **options))
    assert len(chunks) > 2 and all(len(chunk) and chunk.dtype == np.float32 for chunk in chunks)
    np.testing.assert_allclose(np.concatenate(chunks), soxr.resample(native, 24000, rate).clip(-1, 1), atol=1e-5)


@pytest.mark.slow
def test_whole_speech_by_a_voices_name_or_path_and_at_another_rate(tts, tmp_path):
    tts.voice("demo").save(path := tmp_path / "saved.safetensors")
    expected = tts.speak(TEXT, tts.voice("demo"), **SHORT)
    assert np.array_equal(tts.speak(TEXT, "demo", sample_rate=24000, **SHORT), expected)
    assert np.array_equal(np.concatenate(list(tts.stream(TEXT, path, offline=True, **SHORT))), expected)
    narrow = tts.speak(TEXT, str(path), sample_rate=16000, **SHORT)
    np.testing.assert_allclose(narrow, soxr.resample(expected, 24000, 16000).clip(-1, 1), atol=1e-5)


@pytest.mark.slow
def test_async_text_and_async_reading_give_the_same_audio(tts):
    expected = np.concatenate(list(tts.stream(iter(PIECES), "demo", **SHORT)))

    async def from_a_queue():
        """The queue belongs to this loop, though the stream is made on another thread."""
        queue = asyncio.Queue()

        async def text():
            while piece := await queue.get():
                yield piece

        reading = asyncio.create_task(collect(await asyncio.to_thread(tts.stream, text(), "demo", **SHORT)))
        for piece in [*PIECES, None]:
            await asyncio.sleep(0.01)
            queue.put_nowait(piece)
        return await reading

    assert np.array_equal(asyncio.run(from_a_queue()), expected)
    assert np.array_equal(np.concatenate(list(tts.stream(arriving(), "demo", **SHORT))), expected)
    assert np.array_equal(tts.tokens(arriving(), "demo", **SHORT), tts.tokens(iter(PIECES), "demo", **SHORT))
    assert no_request_is_left(tts)


@pytest.mark.slow
def test_closing_a_stream_that_waits_for_text_ends_the_reader_and_the_text(tts):
    async def main():
        waiting, cancelled = asyncio.Event(), asyncio.Event()

        async def stalled():
            yield "Hello"
            try:
                waiting.set()
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        stream = tts.stream(stalled(), "demo")
        reader = asyncio.ensure_future(anext(stream, None))
        await waiting.wait()
        await stream.aclose()
        await cancelled.wait()
        assert await reader is None

    asyncio.run(asyncio.wait_for(main(), 30))
    assert no_request_is_left(tts)


@pytest.mark.slow
def test_async_mistakes_are_raised_and_nothing_hangs(tts):
    async def broken():
        yield "Hello"
        raise KeyError("the language model")

    async def main():
        with pytest.raises(KeyError, match="the language model"):
            await collect(tts.stream(broken(), "demo"))
        with pytest.raises(CosyExportError, match="async for"):
            tts.speak(arriving(), "demo")
        with pytest.raises(CosyExportError, match="async for"), tts.stream(arriving(), "demo") as stream:
            next(stream)

    asyncio.run(main())
    assert no_request_is_left(tts)
