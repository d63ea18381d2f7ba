"""The packed solver's tables, on a toy estimator that reads them as the kernels do, at any length and in no time."""

import ctypes
import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from cosyexport import Voice
from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.engines.packed import TILE_FRAMES
from cosyexport.models.flow import starting_noise, time_grid
from cosyexport.profiles.flow_cache import packed_block_shape
from cosyexport.runtime.acoustic.flow.block_manager import Block
from cosyexport.runtime.acoustic.flow.packed_solver import PACKED_FRAMES, PackedSolver
from cosyexport.runtime.acoustic.flow.solver import Encoded
from cosyexport.runtime.acoustic.flow.task import FlowStream, FlowTask, Span
from cosyexport.runtime.acoustic.windows import Chunking, Planner, Window
from cosyexport.runtime.talker.speech_tokens import reader_of

MAX_FRAMES = 500
CHUNK = 50
BINS = 80


def entries(inputs, positions, step):
    """What a frame caches: one fp16 number that depends on all its inputs."""
    return torch.sin(inputs.float().unflatten(1, (4, BINS))[..., 0].sum(1) + 0.1 * positions + step).half()


def velocity(own, seen, visible):
    """(frames, bins): each frame's entry, and the sum of the first `visible` of those that its sequence has."""
    sums = seen.float().cumsum(0)[visible - 1]
    return (own + 0.1 * sums).half()[:, None].expand(-1, BINS)


def at_address(address, count):
    return torch.frombuffer((ctypes.c_int16 * count).from_address(address), dtype=torch.float16)


class ToyEstimator:
    device = torch.device("cpu")

    def __init__(self, dims):
        self.slab_width = packed_block_shape(dims)[-1]
        self.solved = []  # for each call, the rows that it had and those that were in use

    def __call__(self, inputs, step, layout):
        own = entries(inputs, layout.positions, step)
        at_step = 2 * int(step) * layout.step_stride
        result = torch.full((len(inputs), BINS), torch.nan, dtype=torch.float16)
        used = 0
        for first, start, end, first_block, end_block in layout.tiles.tolist():
            assert end - first <= TILE_FRAMES
            blocks = layout.blocks[first_block:end_block].tolist()
            past = [at_address(block + at_step, CHUNK * self.slab_width)[:: self.slab_width] for block in blocks]
            visible = CHUNK * len(past) + layout.visible[first:end]
            result[first:end] = velocity(own[first:end], torch.cat([*past, own[start:]]), visible)
            used += end - first
        for target, bits in zip(layout.targets.tolist(), own.view(torch.int16).tolist(), strict=True):
            if target:
                ctypes.c_int16.from_address(target + at_step).value = bits
        self.solved.append((len(inputs), used))
        return result


class Recorder:
    """Stands for the CUDA graphs. It keeps each name's first work, as a recording would."""

    def __init__(self):
        self.works = {}

    def __call__(self, name, work):
        return self.works.setdefault(name, work)()


def make_solver(folder, guidance=0.7):
    dims = open_checkpoint(folder).dims
    dims = replace(dims, flow=replace(dims.flow, steps=3, guidance=guidance))
    estimator, graphs = ToyEstimator(dims), Recorder()
    return dims, PackedSolver(dims, estimator, MAX_FRAMES, graphs), estimator, graphs


def random_voice(dims, tokens, seed=0):
    random = np.random.default_rng(seed)
    mel = random.standard_normal((BINS, 2 * tokens), np.float32)
    return Voice(None, random.integers(0, 99, tokens), mel, random.standard_normal(dims.flow.speaker_size, np.float32))


def conditions(task):
    """mu (MAX_FRAMES, bins) and spks (bins,)."""
    mu = torch.zeros(MAX_FRAMES, BINS)
    mu[: task.frames] = torch.tensor(task.tokens).repeat_interleave(2)[: task.frames, None] / 50
    return mu, torch.tensor(task.stream.voice.speaker[:BINS])


def solve(solver, dims, spans):
    mu, spks = zip(*(conditions(span.task) for span in spans), strict=True)
    return solver(spans, Encoded(torch.stack(mu), torch.stack(spks)), dims.flow.steps)


def expected_mel(dims, task):
    """The whole window alone, with both rows at every step and no cache."""
    mu, spks = conditions(task)
    cond = torch.zeros(task.frames, BINS)
    cond[: task.prompt_frames] = torch.tensor(task.prompt_mel)
    known = torch.cat([cond, mu[: task.frames], spks.expand(task.frames, -1)], dim=1)
    x = starting_noise(BINS)[task.noise_rows]
    for step, size in enumerate(time_grid(dims.flow).diff()):
        rows = []
        for part in known, 0 * known:
            own = entries(torch.cat([x, part], dim=1).half(), torch.arange(task.frames), step)
            rows.append(velocity(own, own, torch.tensor(task.visible)).float())
        x = x + size * (rows[0] + dims.flow.guidance * (rows[0] - rows[1]))
    return x


def whole_span(dims, tokens, streaming=True):
    window = Window(0, 0, tokens, tokens, [1] * tokens, streaming, last=True)
    task = FlowTask(dims.flow, FlowStream(random_voice(dims, 0)), window, cached=False)
    return Span(task, 0, task.frames, [])


@pytest.mark.parametrize("guidance", [0.7, 0])
@pytest.mark.parametrize("seed", range(3))
def test_every_kind_of_window_gives_its_own_mel_in_any_batch(tiny_folder, seed, guidance):
    dims, solver, _, _ = make_solver(tiny_folder, guidance)
    random = np.random.default_rng(seed)
    voices = [random_voice(dims, int(tokens), seed) for tokens in random.integers([0, 30], [30, 110])]
    chunkings = None, Chunking(), Chunking(left_context=25), Chunking(first_chunk=7, early_first_chunk=True)
    streams = []
    for voice, chunking in itertools.product(voices, chunkings):
        planner = Planner(dims.flow, MAX_FRAMES, len(voice.tokens), head_start=True)
        tokens = random.integers(0, 99, random.integers(1, 300) if chunking else 100).tolist()
        read = reader_of(iter(tokens))
        windows = planner.streaming(read, chunking) if chunking else planner.offline(read)
        stream = FlowStream(voice)
        streams.append([FlowTask(dims.flow, stream, window, cached=True) for window in windows])

    cache = {}
    hits = 0
    while streams:
        spans = []
        for number in random.permutation(len(streams))[:4]:
            task = streams[number].pop(0)
            past = list(itertools.takewhile(bool, map(cache.get, task.keys[: task.reusable])))
            fill = [
                Block(torch.full(packed_block_shape(dims), torch.nan, dtype=torch.float16))
                for _ in task.keys[len(past) : task.worth_storing]
            ]
            spans.append(Span(task, CHUNK * len(past), task.frames, past, fill))
        for span, mel in zip(spans, solve(solver, dims, spans), strict=True):
            torch.testing.assert_close(mel, expected_mel(dims, span.task)[span.start :], atol=5e-3, rtol=0)
            cache.update(zip(span.task.keys[len(span.past) :], span.fill, strict=False))
            hits += len(span.past)
        streams = [tasks for tasks in streams if tasks]
    assert hits


def test_the_unconditional_first_step_of_whole_chunks_is_solved_once(tiny_folder):
    dims, solver, estimator, _ = make_solver(tiny_folder)
    first = solve(solver, dims, [whole_span(dims, 60)])[0].clone()
    (second,) = solve(solver, dims, [whole_span(dims, 60)])
    assert torch.equal(first, second)
    solve(solver, dims, [whole_span(dims, 60, streaming=False)])
    streamed = [120 + 20, 240, 240]
    assert [used for _, used in estimator.solved] == [50, 50, *streamed, *streamed, 240, 240, 240]


FIRST_STREAM = """
import sys
from test_packed_solver import make_solver, solve, whole_span

dims, solver, _, _ = make_solver(sys.argv[1])
lengths, _ = next(solver.usual_batches())
solve(solver, dims, [whole_span(dims, lengths[0] // 2)])
warm = set(sys.modules)
solve(solver, dims, [whole_span(dims, 60)])
print(*set(sys.modules) - warm)
"""


def test_the_first_stream_after_a_warm_up_waits_for_no_import(tiny_folder):
    command = [sys.executable, "-c", FIRST_STREAM, tiny_folder]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, encoding="utf-8", check=True)
    assert done.stdout.split() == []


@pytest.mark.parametrize("guidance", [0.7, 0])
def test_the_usual_batches_record_every_step_of_any_batch_that_fits(tiny_folder, guidance):
    dims, solver, estimator, graphs = make_solver(tiny_folder, guidance)
    dims = replace(dims, flow=replace(dims.flow, steps=1))
    for lengths, _ in solver.usual_batches():
        solve(solver, dims, [whole_span(dims, lengths[0] // 2)] * len(lengths))
    recorded = set(graphs.works)
    assert len(recorded) == len(estimator.solved)

    random = np.random.default_rng(0)
    dims = replace(dims, flow=replace(dims.flow, steps=2))
    for longest, most in itertools.product([2, 40, 250], [1, 3, 10, PACKED_FRAMES]):
        spans = []
        while len(spans) < most:
            span = whole_span(dims, int(random.integers(1, longest)))
            if not solver.fits([*spans, span]):
                break
            spans.append(span)
        solve(solver, dims, spans)
    assert set(graphs.works) == recorded
