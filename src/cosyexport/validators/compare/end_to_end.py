"""Check the whole pipeline as the runtime runs it: batched, padded, and on a GPU replayed as CUDA graphs.

Sampling and phase amplify the smallest error, so both sides get the reference's tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cosyexport.engines.kernels.talker.packing import PackedTalker
from cosyexport.engines.runner import Runner
from cosyexport.errors import MachineError, SynthesisError
from cosyexport.models.features import flow_mel
from cosyexport.runtime.acoustic.windows import WHOLE, Chunking
from cosyexport.runtime.pipeline import Pipeline
from cosyexport.runtime.request import Admission
from cosyexport.runtime.talker import sequence
from cosyexport.runtime.talker.packed_batch import USUAL_ROWS
from cosyexport.runtime.talker.sampling import Stops
from cosyexport.runtime.talker.speech_tokens import reader_of
from cosyexport.runtime.voices.voice import Voice
from cosyexport.validators.cases.store import PIPELINE, Cases, Sample
from cosyexport.validators.checks import Outcome, Subject, relative_error
from cosyexport.validators.compare.graphs import graph_tolerance


def check_pipeline(
    pipeline: Pipeline, cases: Cases, backend: str, tf32: bool, outputs: Sequence[str] | None = None
) -> Outcome:
    """Each output for the first utterance alone, and for all as a full batch, of which the worst is reported."""
    utterances = cases.samples(PIPELINE)
    stages = _Stages(pipeline)
    checks = []
    rows = _full_batch(pipeline.runners["talker"])
    batch = [utterances[n % len(utterances)] for n in range(max(rows, len(utterances)))]
    blamed = {output: runner for runner in pipeline.runners.values() for output in runner.spec.blamed_for}
    for output in blamed if outputs is None else outputs:
        runner = blamed[output]
        subject = Subject(PIPELINE, backend, runner.rung.name)
        limit = graph_tolerance(runner, cases, tf32, "waveform" if runner.spec.quantity == "audio" else None)
        # The second time round, a GPU replays what it recorded the first time.
        times = 2 if runner.capturable else 1
        for case, rounds in _rounds(output, utterances, batch, times).items():
            try:
                error = max(_at_once(getattr(stages, output), together) for together in rounds)
                checks.append(subject.judge(case, output, error, limit, len(utterances[0].tensors["tokens"])))
            except MachineError:
                raise
            except SynthesisError as failure:
                checks.append(replace(subject.failed(case, str(failure)), output=output))
    return Outcome(checks, stages.audio.get(utterances[0].label))


def _rounds(output: str, utterances: list[Sample], batch: list[Sample], times: int) -> dict[str, list[list[Sample]]]:
    """For each case, the batches that are run one after another."""
    if output == "spectrum":
        return {"each utterance": [[utterance] for utterance in utterances]}
    first = utterances[:1]
    together = {f"{len(batch)} at once": [batch] * times}
    if output == "mel_cached":
        return {"cache miss": [first], "cache hit": [first] * times} | together
    return {"alone": [first] * times} | together


def _full_batch(talker: Runner) -> int:
    if talker.device.type != "cuda":
        return 1  # a CPU gains nothing from batches, and the graphs' own checks have covered the widest
    return max(talker.spec.longest("rows"), USUAL_ROWS if isinstance(talker, PackedTalker) else 1)


def _at_once(measure: Callable[[Sample], float], utterances: Sequence[Sample]) -> float:
    with ThreadPoolExecutor(len(utterances)) as pool:
        return max(pool.map(measure, utterances)) if len(utterances) > 1 else measure(utterances[0])


class _Stages:
    """One method for each output. It returns the error for an utterance."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._admission = Admission(2**31)
        self.audio: dict[str, np.ndarray] = {}
        self._mels: dict[int, Tensor] = {}  # a CPU takes long to solve an utterance again

    def logits(self, utterance: Sample) -> float:
        ids = utterance.tensors["ids"].tolist()
        tokens = utterance.tensors["tokens"].tolist()
        prompt = ids[: len(ids) - len(tokens) + 1]
        return relative_error(forced_logits(self._pipeline, prompt, tokens), utterance.tensors["logits"])

    def mel(self, utterance: Sample) -> float:
        self._mels.setdefault(id(utterance), mel := self._solve(utterance))
        return relative_error(mel, utterance.tensors["mel"])

    def mel_streaming(self, utterance: Sample) -> float:
        return relative_error(self._solve(utterance, WHOLE), utterance.tensors["mel_streaming"])

    def mel_cached(self, utterance: Sample) -> float:
        """In a stream's chunks, each of which follows the cached ones before it. No other output uses the cache."""
        return relative_error(self._solve(utterance, Chunking(left_context=0)), utterance.tensors["mel_streaming"])

    def waveform(self, utterance: Sample) -> float:
        """Pitch, source and vocoder, from the reference's mel, for one second: the phase drifts after that."""
        with self._admission.enter() as request:
            audio = self._pipeline.vocode(utterance.tensors["mel"].numpy(), None, request)
        second = self._pipeline.dims.mel.sample_rate
        return relative_error(torch.from_numpy(audio[:second]), utterance.tensors["audio"][:second])

    def spectrum(self, utterance: Sample) -> float:
        """From tokens to audio, with the reference's source.

        An error of 1e-3 in the mel shifts the phase, and that alone moves the spectrum by more than any fault would.
        """
        mel = self._mels[id(utterance)] if id(utterance) in self._mels else self._solve(utterance)
        inputs = {"mel": mel[None], "source": utterance.tensors["source"][None], "lengths": torch.tensor(mel.shape[1:])}
        audio = self._pipeline.runners["vocoder"](inputs)["audio"][0].cpu()
        self.audio[utterance.label] = audio.numpy()
        dims = self._pipeline.dims.mel
        return relative_error(flow_mel(audio, dims).exp(), flow_mel(utterance.tensors["audio"], dims).exp())

    def _solve(self, utterance: Sample, chunking: Chunking | None = None) -> Tensor:
        tensors = utterance.tensors
        voice = Voice(None, tensors["voice_tokens"], tensors["voice_mel"], tensors["voice_speaker"])
        planner = self._pipeline.planner(voice)
        read = reader_of(iter(tensors["tokens"].tolist()))
        with self._admission.enter() as request:
            windows = planner.streaming(read, chunking) if chunking else planner.offline(read)
            return torch.from_numpy(self._pipeline.mel(windows, voice, request, cached=chunking is not WHOLE))


def forced_logits(pipeline: Pipeline, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
    """The logits (len(tokens), head_size) from which each of `tokens` would be drawn, after the joint ids `prompt`.

    The prompt's first quarter stands for a voice's prefix, so a second call checks a hit in the prefix cache.
    """
    assert pipeline.talker_worker is not None
    whole = sequence.Sequence((0,), 0.0, len(prompt) + len(tokens), prefix=tuple(prompt[: len(prompt) // 4]))
    generation = sequence.Generation(whole, prompt[len(whole.prefix) :], len(tokens), len(tokens), Stops.NONE, tokens)
    pipeline.talker_worker.submit(generation)
    generation.read(len(tokens) + 1)
    return torch.stack(generation.logits)
