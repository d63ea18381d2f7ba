"""HiFT's decoder in one kernel for each layer of convolutions. Products are fp16, and the residual streams float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from triton import cdiv, next_power_of_2

from cosyexport.checkpoint.config.dims import VocoderDims
from cosyexport.engines.kernels.vocoder.convolution import activate, convolve
from cosyexport.engines.kernels.vocoder.fourier import analyse, synthesise
from cosyexport.engines.kernels.vocoder.weights import CHANNEL_TILE, Block, Conv, Stage, VocoderWeights
from cosyexport.engines.runner import bind
from cosyexport.profiles.rungs import FP16_GUARDED
from cosyexport.profiles.spec import GraphSpec

FRAMES_AT_ONCE = 512  # more rows than that are hardly faster together, and each frame takes 0.3 MB
# Of one program. On an H200, larger tiles were slower at every size: many small programs hide each other's loads.
STEPS, STAGES = 64, 3


class _Signal(NamedTuple):
    """A row has `length * per_frame + extra` steps."""

    values: Tensor  # (branches * rows, steps, channels)
    lengths: Tensor
    per_frame: int = 1
    extra: int = 0

    def like(self, dtype: torch.dtype, channels: int | None = None, branches: int = 1) -> _Signal:
        shape = branches * len(self.lengths), self.values.shape[1], channels or self.values.shape[2]
        return self._replace(values=self.values.new_empty(shape, dtype=dtype))


class FusedVocoder:
    """A Runner for the vocoder. Its first call compiles four kernels, which serve every size."""

    rung = FP16_GUARDED
    capturable = True

    def __init__(
        self, spec: GraphSpec, dims: VocoderDims, weights: VocoderWeights, device: torch.device, steps: int = STEPS
    ) -> None:
        self.spec, self.dims, self.device, self._steps = spec, dims, device, steps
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
        x = padded.like(torch.float16, first.bias.shape[1])
        entering = [*(stage.up.activation for stage in weights.stages), weights.last.activation]
        self._convolve(padded, first, table=entering[0], activated=x.values)
        for stage, rate, table in zip(weights.stages, self.dims.upsample_rates, entering[1:], strict=True):
            x = self._stage(stage, rate, x, excitation, table)
        polar = x.like(torch.float32, weights.last.conv.bias.shape[1]).values
        self._convolve(x, weights.last.conv, total=polar)
        self._synthesise(polar, lengths, audio)

    def _stage(self, stage: Stage, rate: int, x: _Signal, excitation: _Signal, leaving: Tensor) -> _Signal:
        """From one stage's activated input to the next one's."""
        rows, steps, _ = x.values.shape
        extra = int(stage is self._weights.stages[-1])  # a centred STFT has one frame more than it has hops
        values = stage.down.bias.new_empty(rows, steps * rate + extra, stage.down.bias.shape[1])
        stream = _Signal(values, x.lengths, x.per_frame * rate, extra)
        self._convolve(x, stage.up.conv, total=values[:, extra:].view(rows, steps, -1))
        if extra:
            values[:, 0] = values[:, 2]
        branches = len(stage.blocks[0].activation)
        x, inner, own = (stream.like(dtype, None, branches) for dtype in (torch.float16, torch.float16, torch.float32))
        alone, alone_inner, source = (one._replace(values=one.values[:rows]) for one in (x, inner, own))
        self._convolve(excitation, stage.down, None, source.values, stage.source[0].activation, alone.values)
        self._block(stage.source, alone, alone_inner, source.values, source.values, add_to=values)
        self._activate(values, stage.blocks[0].activation, x.values)
        self._block(stage.blocks, x, inner, values, own.values)
        self._activate(own.values, leaving, (left := stream.like(torch.float16)).values)
        return left

    def _block(
        self, block: Block, x: _Signal, inner: _Signal, stream: Tensor, own: Tensor, add_to: Tensor | None = None
    ) -> None:
        """`x` is `stream` after the first activation, and is used up. The result is in `own`, or added to `add_to`."""
        for n in range(0, len(block), 2):
            self._convolve(x, block[n].conv, table=block[n + 1].activation, activated=inner.values)
            if n + 2 < len(block):
                self._convolve(inner, block[n + 1].conv, stream, own, block[n + 2].activation, x.values)
                stream = own
        adds_up = add_to is not None
        self._convolve(inner, block[-1].conv, stream, add_to if adds_up else own, adds_up=adds_up)

    def _activate(self, x: Tensor, table: Tensor, activated: Tensor) -> None:
        steps, channels = activated.shape[:2].numel() // len(table), x.shape[2]
        sizes = steps, channels, x.shape[:2].numel() // steps, len(table), self._steps, CHANNEL_TILE
        activate[cdiv(steps, self._steps), channels // CHANNEL_TILE](x, table, activated, *sizes)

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
        result, (_, inputs, outputs) = activated if total is None else total, conv.weight.shape
        assert result is not None
        # What is switched off gets any tensor of the right type.
        floats = (conv.bias if tensor is None else tensor for tensor in (residual, total, table))
        tensors = x.values, conv.weight, conv.bias, conv.reach, *floats, x.values if activated is None else activated
        steps = x.per_frame, x.extra, x.values.shape[1], result.shape[1]
        sizes = len(x.lengths), *steps, result.stride(0), inputs, outputs, conv.stride
        switches = map(int, (0 if residual is None else len(residual), total is not None, adds_up, table is not None))
        grid = cdiv(result.shape[1], self._steps), outputs // CHANNEL_TILE, len(result)
        convolve[grid](*tensors, x.lengths, *sizes, *switches, self._steps, CHANNEL_TILE, num_stages=STAGES)

    def _analyse(self, source: Tensor, lengths: Tensor) -> _Signal:
        basis, hops = self._weights.analysis, source.shape[1] // self.dims.fft_hop
        spectrum = source.new_empty(len(source), hops + 1, basis.shape[1], dtype=torch.float16)
        grid = cdiv(hops + 1, self._steps), basis.shape[1] // CHANNEL_TILE, len(source)
        analyse[grid](source, basis, spectrum, lengths, hops, *self._fourier_sizes(spectrum), CHANNEL_TILE)
        return _Signal(spectrum, lengths, self._hops_per_frame, 1)

    def _synthesise(self, polar: Tensor, lengths: Tensor, audio: Tensor) -> None:
        weights, hops = self._weights, polar.shape[1] - 1
        tensors = polar, weights.synthesis, weights.window_power, audio, lengths
        sizes = *self._fourier_sizes(polar), next_power_of_2(self.dims.fft_hop)
        grid = cdiv(hops, self._steps), len(polar)
        synthesise[grid](*tensors, hops, weights.log_limit, self.dims.audio_limit, *sizes)

    def _fourier_sizes(self, spectrum: Tensor) -> tuple[int, ...]:
        return self._hops_per_frame, self.dims.fft_size, self.dims.fft_hop, spectrum.shape[2], self._steps
