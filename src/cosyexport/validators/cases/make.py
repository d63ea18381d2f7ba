"""Make the parity cases, by running the float32 reference on speech and text."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cosyexport.errors import CosyExportError
from cosyexport.models import hift
from cosyexport.models.as_graphs import FUNCTIONS
from cosyexport.models.peaks import Peaks
from cosyexport.models.reference import Reference, true_float32
from cosyexport.profiles.spec import GraphSpec
from cosyexport.progress import bar
from cosyexport.runtime.text.prompts import Prompt
from cosyexport.runtime.voices.voice import Voice
from cosyexport.validators.cases.store import SCENES, Sample

NETWORKS = "talker", "flow", "hift"
ODD_LENGTHS = 7, 67, 201


@dataclass(frozen=True)
class Scene:
    """Something said in some voice, with the tokens that the reference chose for it."""

    name: str
    voice: Voice
    prompt: Prompt
    tokens: np.ndarray


def make_cases(
    reference: Reference, specs: Mapping[str, GraphSpec], scenes: Sequence[Scene]
) -> tuple[dict[str, list[Sample]], Peaks]:
    """Samples for each graph and for the whole pipeline, and the activations' peaks in the scenes."""
    maker = _Maker(reference, specs)
    with true_float32():
        played, peaks = maker.play(scenes, NETWORKS)
        samples = {graph: list(getattr(maker, graph)(played)) for graph in bar(specs, "Making cases", unit="graph")}
    return {SCENES: played, **samples}, peaks


def make_network_cases(
    reference: Reference,
    specs: Mapping[str, GraphSpec],
    scenes: Sequence[Scene],
    networks: Collection[str],
    talker_positions: int,
) -> tuple[dict[str, list[Sample]], Peaks]:
    """Only the scenes on `networks`, and the talker's samples. On a CPU, all the rest takes many times as long."""
    maker = _Maker(reference, specs)
    with true_float32():
        played, peaks = maker.play(scenes, networks)
        samples = {"talker": list(maker.talker(played, talker_positions))} if "talker" in networks else {}
    return {SCENES: played, **samples}, peaks


def _tiled(tensor: Tensor, length: int, axis: int, start: int = 0) -> Tensor:
    """A scene repeated to any length: realistic activations at the profile's limits."""
    return tensor.index_select(axis, (start + torch.arange(length, device=tensor.device)) % tensor.shape[axis])


class _Maker:
    def __init__(self, reference: Reference, specs: Mapping[str, GraphSpec]) -> None:
        self._reference, self._specs, self._dims, self._device = reference, specs, reference.dims, reference.device

    def play(self, scenes: Sequence[Scene], networks: Collection[str]) -> tuple[list[Sample], Peaks]:
        peaks = Peaks()
        with ExitStack() as hooks:
            for network in networks:
                hooks.enter_context(peaks.measuring(getattr(self._reference, network), network))
            played = [self._scene(scene, networks) for scene in bar(scenes, "Running the reference", unit="case")]
        for place, peak in peaks.values.items():
            if not np.isfinite(peak):
                raise CosyExportError(
                    f"The checkpoint overflows float32 at {place}. Use one from before its training diverged."
                )
        return played, peaks

    def _scene(self, scene: Scene, networks: Collection[str]) -> Sample:
        talker, prompt = self._dims.talker, scene.prompt
        speech = [talker.text_vocab + token for token in (talker.task, *prompt.speech, *scene.tokens[:-1].tolist())]
        ids = self._tensor([talker.text_vocab + talker.sos, *prompt.prefix, *prompt.transcript, *prompt.text, *speech])
        ids = ids[-self._specs["talker"].longest("context") + 1 :]
        tensors = {name: self._tensor(getattr(scene.voice, name)) for name in ("speaker", "mel", "tokens")}
        tensors = {f"voice_{name}": tensor for name, tensor in tensors.items()}
        tensors |= {"ids": ids, "tokens": self._tensor(scene.tokens)}
        if "talker" in networks:
            tensors["logits"] = self._reference.talker(ids, torch.arange(len(ids) - len(scene.tokens), len(ids)))
        if "flow" in networks:
            for name, streaming in ("mel", False), ("mel_streaming", True):
                tensors[name] = self._reference.flow(*self._flow_inputs(tensors), streaming)
        if "hift" in networks:
            self._audio(tensors["voice_mel"][None])  # for its peaks: a recording may reach further than the flow's mel
            tensors |= self._audio(tensors["mel"][None])
        return Sample(tensors, scene.name)

    def _audio(self, mel: Tensor) -> dict[str, Tensor]:
        source = self._source(mel)
        return {"source": source[0], "audio": self._reference.hift.decoder(mel, source)[0]}

    def _source(self, mel: Tensor) -> Tensor:
        vocoder = self._reference.hift
        f0 = vocoder.pitch(mel)
        return vocoder.source(f0, vocoder.source.cycles(f0), self._noise(mel.shape[2]).flatten(1, 2))

    def talker(self, scenes: Sequence[Sample], positions: int | None = None) -> Iterator[Sample]:
        """The last sequence fills the longest context, or only its first `positions`."""
        context = self._specs["talker"].longest("context")
        for scene in scenes:
            ids, new = scene.tensors["ids"], len(scene.tensors["tokens"])
            yield self._sequence(scene.label, ids, {len(ids) - new, len(ids) - new // 2 - 1, len(ids) - 1})
        first = scenes[0].tensors
        ids = torch.cat([first["ids"], _tiled(first["tokens"], context, 0) + self._dims.talker.text_vocab])[:context]
        ends = {end for n in range(1, 16) for end in (2**n - 1, 3 * 2**n + 4) if end < context}
        ends = {end for end in ends | {context - 1} if end < (positions or context)}
        yield self._sequence("longest context", ids[: max(ends) + 1], ends)

    def _sequence(self, label: str, ids: Tensor, steps: set[int]) -> Sample:
        at, talker = self._tensor(sorted(steps)), self._reference.talker
        entries: list[Tensor] = []
        with ExitStack() as hooks:
            for block in talker.blocks:
                hooks.enter_context(
                    block.register_forward_hook(lambda *call: entries.extend(e[0, :, at] for e in call[2][1]))
                )
            logits = talker(ids, at)
        return Sample({"ids": ids, "steps": at, "logits": logits, "entries": torch.stack(entries)}, label)

    def encoder(self, scenes: Sequence[Sample]) -> Iterator[Sample]:
        for scene, length in self._lengths("encoder", "tokens", scenes):
            tokens, _, speaker = self._flow_inputs(scene)
            inputs = _tiled(tokens, length, 0)[None].int(), self._tensor([length]).int(), speaker[None]
            yield self._sample("encoder", *inputs, self._visible(length))
        if self._dims.flow.encoder.conformer:
            length = min(ODD_LENGTHS[1], length)
            inputs = inputs[0][:, :length], self._tensor([length]).int(), inputs[2]
            for first, label in (0, "chunk mask"), (7, ""):  # unlabelled, it joins batches with borders of its own
                yield self._sample("encoder", *inputs, self._visible(length, first), label=label)

    def _visible(self, tokens: int, first: int | None = None) -> Tensor:
        """Under the chunk mask, from the token `first` on, a row ends in a token that serves only as look-ahead."""
        per_token, streaming = self._dims.flow.frames_per_token, first is not None
        positions = torch.arange((tokens - streaming) * per_token, device=self._device) + (first or 0) * per_token
        return self._reference.flow.visible_tokens(positions, tokens, streaming).int()

    def flow(self, scenes: Sequence[Sample]) -> Iterator[Sample]:
        flow, last = self._reference.flow, self._dims.flow.steps - 1
        tokens, prompt_mel, speaker = self._flow_inputs(scenes[0].tensors)
        positions = torch.arange(len(tokens) * self._dims.flow.frames_per_token, device=self._device)
        conditions = flow.conditions(tokens, prompt_mel, speaker, positions)
        path = list(flow.path(conditions, positions, streaming=False))

        def pair(length: int, step: int, first_frame: int | None = None, label: str = "") -> Iterator[Sample]:
            visible = torch.full((1, length), length, device=self._device)
            if first_frame is not None:
                chunks = first_frame + torch.arange(length, device=self._device)
                visible = flow.attention_mask(chunks, streaming=True).sum(dim=2)
            for mu, cond, spks in zip(*(part.split(1) for part in conditions), strict=True):
                frames = (_tiled(part, length, 1) for part in (path[step], mu, cond))
                yield self._sample("flow", *frames, spks, visible.int(), self._tensor([step]).int(), label=label)

        lengths = [length for _, length in self._lengths("flow", "frames", scenes)]
        for length in lengths:
            yield from pair(length, last // 2)
        length = min(ODD_LENGTHS[-1], max(lengths))
        yield from pair(length, 0, label="first step")
        yield from pair(length, last, label="last step")
        yield from pair(length, last // 2, first_frame=0, label="chunk mask")
        for shift in (14, 37):  # unlabelled: in padded batches they give rows whose borders differ
            yield from pair(length - shift % 5, last // 2, first_frame=shift)

    def pitch(self, scenes: Sequence[Sample]) -> Iterator[Sample]:
        for mel, lengths in self._mels(scenes):
            yield self._sample("pitch", mel, lengths)

    def source(self, scenes: Sequence[Sample]) -> Iterator[Sample]:
        for mel, lengths in self._mels(scenes):
            sample = self._sample(
                "source", self._reference.hift.pitch(mel), lengths * 0.618 % 1, self._noise(mel.shape[2]), lengths
            )
            yield Sample(
                {name: tensor for name, tensor in sample.tensors.items() if name != "noise"}
            )  # large, and fixed

    def vocoder(self, scenes: Sequence[Sample]) -> Iterator[Sample]:
        for mel, lengths in self._mels(scenes):
            yield self._sample("vocoder", mel, self._source(mel), lengths)

    def _mels(self, scenes: Sequence[Sample]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each starts where the pitch is highest: a few unvoiced frames have no relative error to speak of."""
        for scene, length in self._lengths("vocoder", "frames", scenes):
            mel = torch.cat([scene["voice_mel"], scene["mel"]], dim=1)[None]
            start = int(self._reference.hift.pitch(mel).argmax())
            yield _tiled(mel, length, 2, start), self._tensor([length]).int()

    def _lengths(self, graph: str, axis: str, scenes: Sequence[Sample]) -> list[tuple[Mapping[str, Tensor], int]]:
        """Every profile's minimum, optimum and maximum, and some odd lengths, shared out among the scenes."""
        spec = self._specs[graph]
        corners = {size for profile in spec.profiles for size in profile.ranges[axis]}
        lengths = sorted(corners | {length for length in ODD_LENGTHS if length < spec.longest(axis)})
        return [(scenes[n % len(scenes)].tensors, length) for n, length in enumerate(lengths)]

    def _sample(self, graph: str, *inputs: Tensor, label: str = "") -> Sample:
        """Last inputs that the graph does not declare are left out."""
        spec = self._specs[graph]
        inputs = inputs[: len(spec.inputs)]
        outputs = FUNCTIONS[graph](self._reference, *inputs)
        tensors = zip((*spec.inputs, *spec.outputs), (*inputs, *outputs), strict=True)
        return Sample({declared.name: tensor.cpu() for declared, tensor in tensors}, label)

    def _flow_inputs(self, scene: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return torch.cat([scene["voice_tokens"], scene["tokens"]]), scene["voice_mel"], scene["voice_speaker"]

    def _noise(self, frames: int) -> Tensor:
        return hift.noise_from_start(self._dims.vocoder, frames).to(self._device)

    def _tensor(self, values: object) -> Tensor:
        return torch.tensor(values, device=self._device)
