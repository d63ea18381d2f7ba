"""The Euler steps on the graphs: what a batch is padded to, what it holds, and that it changes no row."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from voices import TOKENS, error, flow_voice

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.registry import graph_trials
from cosyexport.engines.backend import CPU
from cosyexport.engines.onnx_runtime import OnnxRunner
from cosyexport.profiles import flow_cache
from cosyexport.profiles.graphs import runtime_graphs
from cosyexport.profiles.rungs import FP32
from cosyexport.profiles.spec import Limits
from cosyexport.runtime.acoustic.flow.padded_solver import PaddedSolver
from cosyexport.runtime.acoustic.flow.task import FlowStream
from cosyexport.runtime.acoustic.windows import Chunking
from cosyexport.runtime.cuda_graphs import MAX_RECORDINGS
from cosyexport.runtime.pipeline import Pipeline
from cosyexport.runtime.talker.speech_tokens import reader_of


@pytest.fixture(scope="module")
def contents(fp32_bundle):
    return Contents.open(fp32_bundle)


@pytest.fixture(scope="module")
def default_specs(contents):
    return runtime_graphs(contents.dims, Limits())


@pytest.fixture
def runners(contents, monkeypatch):
    """The bundle's graphs, with pasts short enough for it to have a deep profile."""
    monkeypatch.setattr(flow_cache, "BATCH_PROFILES", {"wide": (6, 3), "deep": (3, 5)})
    monkeypatch.setattr(flow_cache, "WIDE_FRAMES", 150)
    specs = runtime_graphs(contents.dims, contents.options.limits)
    return {
        name: OnnxRunner(specs[name], FP32, contents.graph(spec, contents.ladder(spec)[0]), CPU)
        for name, spec in contents.specs.items()
    }


@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 32))
def test_streams_with_half_a_minute_of_past_share_a_call_without_padded_frames(default_specs, requests, chunks, blocks):
    sizes = default_specs["flow_cached"].padded(rows=2 * requests, frames=50 * chunks, blocks=blocks)
    assert (sizes["rows"], sizes["frames"]) == (2 * requests, 50 * chunks)


@given(st.integers(1, 8), st.integers(0, 12))
def test_no_batch_of_streams_is_padded_with_rows(default_specs, requests, blocks):
    assert default_specs["flow_cached"].padded(rows=2 * requests, frames=100, blocks=blocks)["rows"] == 2 * requests


def test_no_call_holds_more_than_96_blocks(default_specs):
    assert max(sizes["rows"] // 2 * sizes["blocks"] for sizes in default_specs["flow_cached"].padded_shapes()) == 96


def solver_for(dims):
    specs = runtime_graphs(dims, Limits())
    plain, cached = (Mock(spec=["spec"], device=torch.device("meta"), rung=FP32, capturable=True) for _ in range(2))
    plain.spec, cached.spec = specs["flow"], specs["flow_cached"]
    return PaddedSolver(dims, plain, cached, None)


def test_the_warm_up_pushes_out_none_of_its_own_recordings(contents, default_specs):
    batches = list(solver_for(contents.dims).usual_batches())
    assert len(batches) + len(default_specs["encoder"].padded_shapes()) < MAX_RECORDINGS


def test_the_warm_up_outgrows_none_of_its_buffers(contents):
    flow = contents.dims.flow
    released = replace(flow, estimator=replace(flow.estimator, width=1024, heads=16, depth=22))
    solver = solver_for(replace(contents.dims, flow=released))
    for lengths, blocks in solver.usual_batches():
        solver._lay_out({"rows": 2 * len(lengths), "frames": lengths[0]} | ({"blocks": blocks} if blocks else {}))
    assert len(solver._memory._blocks) == 1


def test_parity_tries_the_deep_profile_and_unequal_pasts_in_the_widest_batch(contents, runners):
    runner = runners["flow_cached"]
    tried = set()
    for trial in graph_trials(runner, contents.cases, contents.dims, None):
        tried.add((trial.name, trial.sizes["rows"], int(trial.inputs["past"].max())))
        if trial.name.startswith("deep"):
            expected = trial.expected["velocity"]
            judged = ~expected.isnan()
            assert error(runner(trial.inputs)["velocity"][judged], expected[judged]) < 1e-4
    assert {("deep maximum", 6, 5), ("unequal pasts", 12, 3)} <= tried


@pytest.mark.parametrize(("prompts", "rows", "blocks"), [((0, 10, 30, 40, 20), 10, 3), ((90, 5, 45), 6, 5)])
def test_a_batch_of_unequal_pasts_is_solved_in_one_block_of_memory_and_changes_no_row(
    contents, runners, tts, golden, prompts, rows, blocks
):
    voices = [flow_voice(golden, prompt) for prompt in prompts]
    mels = [[] for _ in voices]
    with closing(Pipeline(contents.dims, runners, Mock())) as pipeline, ExitStack() as tables:
        flow = pipeline.flow_worker
        streams = [FlowStream(voice, tables.enter_context(flow.cache.table())) for voice in voices]
        chunking = Chunking(0, 1, 25)
        windows = [pipeline.planner(voice).streaming(reader_of(iter(TOKENS)), chunking) for voice in voices]

        def solve(numbers):
            tasks = [flow.stage.task(streams[n], next(windows[n])) for n in numbers]
            spans = [flow.stage.select([task], math.inf)[0] for task in tasks]
            for n, span, mel in zip(numbers, spans, flow.stage(spans), strict=True):
                mels[n].append(flow.stage.kept(span, mel))
            flow.solver._memory.reserve(0, CPU).fill_(255)  # NaN in every type

        for n in range(len(voices)):
            solve([n])
        for _ in range(2):
            solve(range(len(voices)))
    shapes = [dict(shape) for shape in flow.solver._buffers]
    assert (shapes[-1]["rows"], shapes[-1]["blocks"]) == (rows, blocks)
    tensors = [tensor for buffers in flow.solver._buffers.values() for tensor in buffers.values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    for voice, parts in zip(voices, mels, strict=True):
        mel = torch.cat(parts, dim=1)
        assert error(mel, tts.mel(TOKENS[: mel.shape[1] // 2 + 3], voice, streaming=True)[:, : mel.shape[1]]) < 1e-4
