"""Tokens to mel: windows of unequal length go through the encoder and the Euler steps as one batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cosyexport.checkpoint.config.dims import ModelDims
from cosyexport.engines.runner import Runner
from cosyexport.models.flow import NOISE_FRAMES, starting_noise, time_grid
from cosyexport.runtime.acoustic.windows import Window
from cosyexport.runtime.cuda_graphs import CudaGraphs, upload
from cosyexport.runtime.voices.voice import Voice


@dataclass
class FlowStream:
    """One run of tokens on its way through the flow."""

    voice: Voice
    previous: Tensor | None = None  # (frames, bins): the last window's mel up to the end of what it kept


class FlowSolver:
    def __init__(self, dims: ModelDims, encoder: Runner, estimator: Runner, replay: CudaGraphs) -> None:
        self._dims, self._bins = dims.flow, dims.mel.bins
        self._encoder, self._estimator, self._replay = encoder, estimator, replay
        self._device = device = estimator.device
        self._noise = starting_noise(self._bins).to(device)
        self._steps = torch.arange(dims.flow.steps, dtype=torch.int32, device=device).split(1)
        self._step_sizes = time_grid(dims.flow).diff().to(device)

    def frames(self, stream: FlowStream, window: Window) -> int:
        return (len(stream.voice.tokens) + window.end - window.start) * self._dims.frames_per_token

    def fit(self, requests: int, frames: int) -> tuple[int, int] | None:
        """What a batch is padded to, or None if no profile holds it."""
        sizes = self._estimator.spec.fit(rows=2 * requests, frames=frames)
        return sizes and (sizes["rows"] // 2, sizes["frames"])  # type: ignore[return-value]

    def __call__(self, batch: Sequence[tuple[FlowStream, Window]], steps: int | None = None) -> list[Tensor]:
        """The kept mel (bins, frames) of each window. Fewer `steps` serve only to warm up."""
        fitted = self.fit(len(batch), max(self.frames(*item) for item in batch))
        assert fitted is not None
        rows, frames = fitted
        layout = self._layout(batch, rows, frames)
        mu, spks = self._encode(batch, layout[1])
        positions, visible = upload(layout[0], torch.int64, self._device), upload(layout[1], torch.int32, self._device)
        x = self._noise[positions]
        # The unconditional rows follow the conditional ones.
        conditions = [torch.cat([part, torch.zeros_like(part)]) for part in (mu, self._cond(batch, rows, frames), spks)]
        visible = visible.repeat(2, 1)
        for step in self._steps[:steps]:
            (x,) = self._replay("euler", self._euler_step, x, *conditions, visible, step)
        return [self._keep(x[row], *item) for row, item in enumerate(batch)]

    def warm_up(self, longest: int, most: int) -> None:
        """Record each shape of up to `longest` frames a row and `most` in all."""
        silent = FlowStream(Voice(speaker=np.ones(self._dims.speaker_size)))
        for sizes in self._estimator.spec.largest_first():
            requests, tokens = sizes["rows"] // 2, sizes["frames"] // self._dims.frames_per_token
            if sizes["frames"] <= longest and requests * sizes["frames"] <= most:
                self([(silent, Window(0, 0, tokens, tokens, [0] * tokens, streaming=True, last=True))] * requests, 1)

    def _euler_step(
        self, x: Tensor, mu: Tensor, cond: Tensor, spks: Tensor, visible: Tensor, step: Tensor
    ) -> tuple[Tensor]:
        inputs = {"x": torch.cat([x, x]), "mu": mu, "cond": cond, "spks": spks, "visible": visible, "step": step}
        guided, free = self._estimator(inputs)["velocity"].chunk(2)
        return (x.addcmul(self._step_sizes.index_select(0, step), free.lerp(guided, 1 + self._dims.guidance)),)

    def _encode(self, batch: Sequence[tuple[FlowStream, Window]], visible: np.ndarray) -> tuple[Tensor, Tensor]:
        (rows, frames), per_token = visible.shape, self._dims.frames_per_token
        longest = frames // per_token + self._dims.encoder.lookahead
        sizes = self._encoder.spec.padded(rows=rows, tokens=longest)
        tokens, lengths = np.zeros((rows, sizes["tokens"]), np.int32), np.ones(rows, np.int32)
        speakers = np.ones((rows, self._dims.speaker_size), np.float32)
        for row, (stream, window) in enumerate(batch):
            ids = [*stream.voice.tokens.tolist(), *window.tokens]
            tokens[row, : len(ids)], lengths[row], speakers[row] = ids, len(ids), stream.voice.speaker
        seen = np.ones_like(tokens)
        seen[:, : frames // per_token] = np.maximum(visible[:, per_token - 1 :: per_token] // per_token, 1)
        values = {"tokens": tokens, "lengths": lengths, "speaker": speakers, "visible": seen}
        inputs = (upload(values[t.name], getattr(torch, t.dtype), self._device) for t in self._encoder.spec.inputs)
        mu, spks = self._replay("encoder", self._run_encoder, *inputs)
        return torch.nn.functional.pad(mu, (0, 0, 0, frames - mu.shape[1])), spks

    def _run_encoder(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        names = (tensor.name for tensor in self._encoder.spec.inputs)
        return tuple(self._encoder(dict(zip(names, inputs, strict=True))).values())

    def _layout(self, batch: Sequence[tuple[FlowStream, Window]], rows: int, frames: int) -> tuple[np.ndarray, ...]:
        """Each frame's row of the noise, and how many frames it sees. Both follow its absolute position."""
        positions, visible = np.zeros((rows, frames), np.int64), np.ones((rows, frames), np.int32)
        for row, (stream, window) in enumerate(batch):
            absolute = np.arange(length := self.frames(stream, window))
            absolute[stream.voice.mel.shape[1] :] += window.start * self._dims.frames_per_token
            positions[row, :length], visible[row] = absolute % NOISE_FRAMES, length
            if window.streaming:
                chunks = absolute // self._dims.chunk_frames
                visible[row, :length] = np.searchsorted(chunks, chunks, side="right")
        return positions, visible

    def _cond(self, batch: Sequence[tuple[FlowStream, Window]], rows: int, frames: int) -> Tensor:
        cond = torch.zeros(rows, frames, self._bins, device=self._device)
        for row, (stream, window) in enumerate(batch):
            prompt = stream.voice.mel.shape[1]
            if prompt:
                cond[row, :prompt] = upload(stream.voice.mel, torch.float32, self._device).T
            context = (window.keep_from - window.start) * self._dims.frames_per_token
            if context and stream.previous is not None:
                cond[row, prompt : prompt + context] = stream.previous[-context:]
        return cond

    def _keep(self, x: Tensor, stream: FlowStream, window: Window) -> Tensor:
        prompt, per_token = stream.voice.mel.shape[1], self._dims.frames_per_token
        mel = x[prompt : prompt + (window.keep_to - window.start) * per_token].clone()
        if not window.streaming:
            stream.previous = mel
        return mel[(window.keep_from - window.start) * per_token :].T
