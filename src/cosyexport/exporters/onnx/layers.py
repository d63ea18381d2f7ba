"""Products and attention in a rung's precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosyexport.checkpoint.config.dims import Quantization
from cosyexport.models.peaks import Peaks
from cosyexport.models.quantization import quantize
from cosyexport.profiles.rungs import FP16_MAX, Attention, Rung


def dtype_of(rung: Rung) -> torch.dtype:
    return getattr(torch, rung.dtype)


def compute_dtype(rung: Rung) -> torch.dtype:
    return getattr(torch, rung.compute)


def frozen(tensor: Tensor, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    """A copy of `tensor` to be exported as a weight."""
    copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=False)


class Product(nn.Module):
    """`x @ weight`. Split, it is a sum of three products whose operands TF32 holds all but exactly."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, split: bool) -> None:
        super().__init__()
        self.weight = frozen(coarse_part(weight) if split else weight, dtype)
        self.rest = frozen(weight - coarse_part(weight)) if split else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.rest is None:
            return x @ self.weight
        coarse = coarse_part(x)
        return coarse @ self.weight + ((x - coarse) @ self.weight + x @ self.rest)


class EightBitProduct(nn.Module):
    """`x @ weight` for a weight that has been rounded to 8 bits. It is stored so, and widened as it is read."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, quantization: Quantization) -> None:
        super().__init__()
        values, scales = quantize(weight.T, quantization)
        self.values = frozen(values.T, values.dtype)
        self.scales = frozen(scales, dtype)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.scales.dtype
        inputs = self.values, self.scales
        weight = torch.onnx.ops.symbolic("DequantizeLinear", inputs, {"axis": 1}, dtype=dtype, shape=self.values.shape)
        return x.to(dtype) @ weight


class Convolution(nn.Module):
    """A convolution in a rung's precision. Split, its three products are one convolution over three times the channels.

    In TensorRT-RTX 1.4, float32 convolutions that follow each other directly are now and then wrong.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, rung: Rung, pads: tuple[int, int], stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.rung = rung
        self.pads = pads
        self.stride = stride
        self.dilation = dilation
        weight = weight.float()
        if rung.split:
            coarse = coarse_part(weight)
            weight = torch.cat([coarse, coarse, weight - coarse], dim=1)
        self.weight = frozen(weight, dtype_of(rung))
        self.bias = None if bias is None else frozen(bias, dtype_of(rung))

    def forward(self, x: Tensor) -> Tensor:
        """Convolve. The result has the rung's type, or float32 on a guarded rung."""
        x = x.to(self.weight.dtype)
        if self.rung.split:
            coarse = coarse_part(x)
            x = torch.cat([coarse, x - coarse, x], dim=1)
        y = F.conv1d(F.pad(x, self.pads), self.weight, self.bias, self.stride, 0, self.dilation)
        return y.float() if self.rung.guarded else y


def coarse_part(x: Tensor) -> Tensor:
    """As much of `x` as TF32 holds exactly. fp16 has TF32's precision, and unlike bfloat16 every card has it."""
    return x.clamp(-FP16_MAX, FP16_MAX).half().float()


class Dense(nn.Module):
    """The linear layers `names` of `parent`, which read the same input, as one product. A convolution reads `taps`."""

    def __init__(
        self,
        parent: nn.Module,
        names: tuple[str, ...],
        rung: Rung,
        peaks: Peaks,
        rearrange: Callable[[Tensor], Tensor] = lambda outputs: outputs,
        quantization: Quantization | None = None,
    ) -> None:
        """`rearrange` is a linear map of the outputs (..., outputs), to be folded into the weights.

        `quantization` is the one to which the layers' weights have been rounded.
        """
        super().__init__()
        self.guarded = rung.guarded
        dtype = dtype_of(rung)
        layers = {name: attrgetter(name)(parent) for name in names}
        self.input_scale = _scale(peaks[f"{names[0]}:in"], rung)
        scales = torch.cat([torch.full((len(v.weight),), _scale(peaks[f"{k}:out"], rung)) for k, v in layers.items()])
        weight = rearrange(torch.cat([_matrix(layer) for layer in layers.values()]).cpu().T)
        scales = F.pad(scales, (0, weight.shape[1] - len(scales)), value=1.0)
        weight = weight * (self.input_scale / scales)
        self.product: nn.Module
        if quantization and rung.keeps_8_bits:
            self.product = EightBitProduct(weight, dtype, quantization)
        else:
            self.product = Product(weight, dtype, rung.split)
        biases = [layer.bias.cpu() for layer in layers.values() if layer.bias is not None]
        self.bias = frozen(rearrange(torch.cat(biases)) / scales, dtype) if biases else None
        self.output_scales = frozen(scales) if scales.max() > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        """Multiply. The result has the rung's type, or float32 on a guarded rung."""
        y = self.product(x if self.input_scale == 1 else x / self.input_scale)
        if self.bias is not None:
            y = y + self.bias
        if not self.guarded:
            return y
        return y.float() if self.output_scales is None else y.float() * self.output_scales


def _matrix(layer: nn.Linear | nn.Conv1d) -> Tensor:
    return tap_weights(layer).T if isinstance(layer, nn.Conv1d) else layer.weight


class Norm(nn.Module):
    """A layer norm in float32. It always has a bias, since TensorRT needs one of the scale's shape."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight = frozen(norm.weight)
        self.bias = frozen(norm.bias)
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), x.shape[-1:], self.weight, self.bias, self.eps)


def _scale(peak: float, rung: Rung) -> float:
    """The power of two that brings `peak` well inside the rung's range. Scaling by it rounds nothing."""
    if not rung.guarded or peak <= rung.safe_peak:
        return 1.0
    return 4.0 * 2 ** math.ceil(math.log2(peak / rung.safe_peak))


def additive_mask(allowed: Tensor, rung: Rung) -> Tensor:
    """(rows, queries, keys) booleans -> (rows, 1, queries, keys) to add to the scores.

    It must keep its query axis. TensorRT-RTX gives this form float32 scores inside one fused kernel, while
    a boolean mask, a mask of keys alone and no mask at all each get a kernel that overflows.
    """
    dtype = compute_dtype(rung)
    return torch.where(allowed, torch.zeros((), dtype=dtype), torch.full((), -math.inf, dtype=dtype))[:, None]


def prefix_mask(visible: Tensor, rung: Rung, cached: Tensor | None = None) -> Tensor:
    """`additive_mask` for queries (rows, queries) that each see their first `visible` keys.

    Further keys, `cached` (rows, keys), are seen by all of a row's queries where that is 0.
    For a fused kernel it is plain arithmetic. From a comparison, TensorRT-RTX 1.4 makes a sparse kernel that
    reads host memory on each call, and so cannot be replayed in a CUDA graph.
    """
    beyond = keys_beyond(visible, torch.arange(visible.shape[1], dtype=torch.int32))
    if cached is not None:
        beyond = torch.cat([beyond, cached[:, None].expand(-1, visible.shape[1], -1)], dim=2)
    if compute_dtype(rung) != torch.half:
        return additive_mask(beyond == 0, rung)
    return (beyond * 1e6).half()[:, None]  # 0, or -inf


def keys_beyond(visible: Tensor, keys: Tensor) -> Tensor:
    """(rows, queries, keys): 0 for a key that the query sees, and -1 or less for any other."""
    return (visible.float()[..., None] - keys.float() - 1).clamp_max(0)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, form: Attention = "plain") -> Tensor:
    """Attend over (rows, heads, length, head_dim), with queries that are already scaled.

    Scores have the mask's type unless upcast.
    """
    if form == "upcast":
        return attend(queries, keys, values.float(), mask.float()).to(values.dtype)
    if form == "centred":
        keys = centred(keys)
    scores = queries.to(mask.dtype) @ keys.to(mask.dtype).transpose(2, 3) + mask
    shares = _written_out_softmax(scores.float()) if form == "unfused" else scores.softmax(dim=-1)
    return shares.to(values.dtype) @ values


def _written_out_softmax(scores: Tensor) -> Tensor:
    """A softmax that an engine does not recognise, and so does not fuse with the products around it."""
    powers = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    return powers / powers.sum(dim=-1, keepdim=True)


def centred(keys: Tensor) -> Tensor:
    """Subtract each head's first key from its keys (rows, heads, length, head_dim)."""
    return keys - keys[:, :, :1]


def taps(x: Tensor, pads: tuple[int, int]) -> Tensor:
    """(rows, length, channels) -> (rows * length, kernel * channels): times `tap_weights`, it is the convolution.

    Float32 convolutions are written so because TensorRT-RTX 1.4 compiles a convolution anew for many lengths,
    and because there, float32 convolutions that follow each other directly are now and then wrong.
    """
    return padded_taps(F.pad(x, (0, 0, *pads)), x.shape[1], sum(pads) + 1)


def padded_taps(padded: Tensor, length: int, kernel: int) -> Tensor:
    return torch.cat([padded[:, n : n + length] for n in range(kernel)], dim=2).flatten(0, 1)


def tap_weights(conv: nn.Conv1d) -> Tensor:
    return conv.weight.cpu().permute(2, 1, 0).flatten(0, 1)


def within_lengths(lengths: Tensor, size: int) -> Tensor:
    """(rows, size), true before each row's length."""
    return torch.arange(size, dtype=torch.int32) < lengths[:, None]


def speaker_vector(speaker: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Normalised and projected: as a sum, since an engine may round a product to TF32."""
    unit = speaker * torch.rsqrt((speaker * speaker).sum(dim=1, keepdim=True).clamp_min(1e-24))
    return (unit[:, None] * weight).sum(dim=2) + bias
