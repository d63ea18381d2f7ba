"""HiFT's decoder in one kernel for each convolution. Products are fp16, and the residual streams float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from triton import cdiv, next_power_of_2

from cosyexport.checkpoint.dims import VocoderDims
from cosyexport.engines.fused.convolution import activate, convolve
from cosyexport.engines.fused.fourier import analyse, synthesise
from cosyexport.engines.fused.vocoder_weights import CHANNEL_TILE, Block, Conv, Stage, VocoderWeights
from cosyexport.engines.runner import bind
from cosyexport.profiles.spec import FP16_GUARDED, GraphSpec

FRAMES_AT_ONCE = 1024  # more rows than that are no faster together, and each frame takes 0.2 MB
FULL_GRID = 400  # programs


class Tiling(NamedTuple):
    steps: int  # of one program
    warps: int
    stages: int  # loads in flight


# Tuned on an H200. The second is for convolutions that would not fill the GPU with the first.
TILINGS = Tiling(128, 8, 3), Tiling(64, 4, 4)


class _Signal(NamedTuple):
    """A row has `length * per_frame + extra` steps."""

    values: Tensor  # (rows, steps, channels)
    lengths: Tensor
    per_frame: int = 1
    extra: int = 0

    def like(self, dtype: torch.dtype, channels: int | None = None) -> _Signal:
        rows, steps, own = self.values.shape
        return self._replace(values=self.values.new_empty(rows, steps, channels or own, dtype=dtype))


class FusedVocoder:
    """A Runner for the vocoder. Its first call compiles a few kernels, which serve every size."""

    rung = FP16_GUARDED
    capturable = True

    def __init__(
        self,
        spec: GraphSpec,
        dims: VocoderDims,
        weights: VocoderWeights,
        device: torch.device,
        tilings: tuple[Tiling, Tiling] = TILINGS,
    ) -> None:
        self.spec, self.dims, self.device = spec, dims, device
        self._large, self._small = tilings
        self._weights: VocoderWeights = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), weights)
        self._hops_per_frame = dims.samples_per_frame // dims.fft_hop

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes, ready, outputs = bind(self, inputs)
        tensors, rows = (*ready.values(), outputs["audio"]), max(1, FRAMES_AT_ONCE // sizes["frames"])
        with torch.cuda.device_of(outputs["audio"]):
            for some in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
                self._decode(*some)
        return outputs

    def _decode(self, mel: Tensor, source: Tensor, lengths: Tensor, audio: Tensor) -> None:
        weights, first, (rows, bins, frames) = self._weights, self._weights.first, mel.shape
        excitation = self._analyse(source, lengths)
        padded = _Signal(first.weight.new_zeros(rows, frames, first.weight.shape[1]), lengths)
        padded.values[..., :bins] = mel.mT
        x = padded.like(torch.float16, len(first.bias))
        entering = [*(stage.up.activation for stage in weights.stages), weights.last.activation]
        self._convolve(padded, first, table=entering[0], activated=x.values)
        for stage, rate, table in zip(weights.stages, self.dims.upsample_rates, entering[1:], strict=True):
            x = self._stage(stage, rate, x, excitation, table)
        polar = x.like(torch.float32, len(weights.last.conv.bias)).values
        self._convolve(x, weights.last.conv, total=polar)
        self._synthesise(polar, lengths, audio)

    def _stage(self, stage: Stage, rate: int, x: _Signal, excitation: _Signal, leaving: Tensor) -> _Signal:
        """From one stage's activated input to the next one's."""
        rows, steps, _ = x.values.shape
        extra = int(stage is self._weights.stages[-1])  # a centred STFT has one frame more than it has hops
        values = stage.down.bias.new_empty(rows, steps * rate + extra, len(stage.down.bias))
        stream = _Signal(values, x.lengths, x.per_frame * rate, extra)
        self._convolve(x, stage.up.conv, total=values[:, extra:].view(rows, steps, -1))
        if extra:
            values[:, 0] = values[:, 2]
        total, x = torch.empty_like(values), stream.like(torch.float16)
        self._convolve(excitation, stage.down, total=total, table=stage.source[0].activation, activated=x.values)
        self._block(stage.source, x, total, values, adds_up=True)
        for n, block in enumerate(stage.blocks):
            grid = cdiv(values.shape[1] * rows, self._large.steps), values.shape[2] // CHANNEL_TILE
            sizes = values.shape[1] * rows, values.shape[2], self._large.steps, CHANNEL_TILE
            activate[grid](values, block[0].activation, x.values, *sizes, num_warps=8)
            self._block(block, x, values, total, adds_up=n > 0, leaving=leaving if block is stage.blocks[-1] else None)
        return x

    def _block(
        self, block: Block, x: _Signal, stream: Tensor, total: Tensor, adds_up: bool, leaving: Tensor | None = None
    ) -> None:
        """`x` is `stream` after the first activation. It is overwritten, in the end with `total` after `leaving`."""
        inner, own = x.like(torch.float16), torch.empty_like(stream)
        for n in range(0, len(block), 2):
            self._convolve(x, block[n].conv, table=block[n + 1].activation, activated=inner.values)
            if n + 2 < len(block):
                self._convolve(inner, block[n + 1].conv, stream, own, block[n + 2].activation, x.values)
                stream = own
            else:
                self._convolve(inner, block[n + 1].conv, stream, total, leaving, x.values, adds_up)

    def _convolve(
        self,
        x: _Signal,
        conv: Conv,
        residual: Tensor | None = None,
        total: Tensor | None = None,
        table: Tensor | None = None,
        activated: Tensor | None = None,
        adds_up: bool = False,
    ) -> None:
        result, (taps, inputs, outputs) = activated if total is None else total, conv.weight.shape
        assert result is not None
        tiling = self._large if result.numel() >= FULL_GRID * self._large.steps * CHANNEL_TILE else self._small
        # What is switched off gets any tensor of the right type.
        floats = (conv.bias if tensor is None else tensor for tensor in (residual, total, table))
        tensors = x.values, conv.weight, conv.bias, *floats, x.values if activated is None else activated, x.lengths
        sizes = x.per_frame, x.extra, x.values.shape[1], result.shape[1], result.stride(0), inputs, outputs
        reach = taps, conv.behind, conv.dilation, conv.stride
        switches = map(int, (residual is not None, total is not None, adds_up, table is not None))
        grid = cdiv(result.shape[1], tiling.steps), outputs // CHANNEL_TILE, len(result)
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        convolve[grid](*tensors, *sizes, *reach, *switches, tiling.steps, CHANNEL_TILE, **options)

    def _analyse(self, source: Tensor, lengths: Tensor) -> _Signal:
        basis, hops = self._weights.analysis, source.shape[1] // self.dims.fft_hop
        spectrum = source.new_empty(len(source), hops + 1, basis.shape[1], dtype=torch.float16)
        grid = cdiv(hops + 1, self._large.steps), basis.shape[1] // CHANNEL_TILE, len(source)
        analyse[grid](source, basis, spectrum, lengths, hops, *self._fourier_sizes(spectrum), CHANNEL_TILE)
        return _Signal(spectrum, lengths, self._hops_per_frame, 1)

    def _synthesise(self, polar: Tensor, lengths: Tensor, audio: Tensor) -> None:
        weights, hops = self._weights, polar.shape[1] - 1
        tensors = polar, weights.synthesis, weights.window_power, audio, lengths
        sizes = *self._fourier_sizes(polar), next_power_of_2(self.dims.fft_hop)
        grid = cdiv(hops, self._large.steps), len(polar)
        synthesise[grid](*tensors, hops, weights.log_limit, self.dims.audio_limit, *sizes)

    def _fourier_sizes(self, spectrum: Tensor) -> tuple[int, ...]:
        return self._hops_per_frame, self.dims.fft_size, self.dims.fft_hop, spectrum.shape[2], self._large.steps
