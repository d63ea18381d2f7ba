"""How close to the float32 reference each quantity must be, as relative L2 error."""

from __future__ import annotations

from cosyexport.profiles.rungs import Rung
from cosyexport.validators.checks import Tolerance

DEEP_BLOCKS = 12  # rounding adds up from block to block; the released networks have 22 and 24

_FIXED = {"pitch": Tolerance("pitch", 1e-4), "source": Tolerance("source", 2e-3)}


def tolerance(quantity: str, rung: Rung, *, tf32: bool, hot: bool = False, blocks: int = 0) -> Tolerance:
    """`quantity`: "logits", "mel", "pitch", "source", "audio" (for a given source) or "waveform" (from a mel).

    `hot`: the network's activations pass fp16's range. `tf32`: the engine rounds float32 products.
    """
    if quantity in _FIXED:
        return _FIXED[quantity]
    limits = rung.limits
    conditions = (
        ("from mel", quantity == "waveform", limits.waveform),
        ("TF32", tf32, limits.tf32),
        ("audio", quantity == "audio", limits.audio),
        ("hot", hot, limits.hot),
        ("full size", blocks >= DEEP_BLOCKS, limits.deep),
    )
    for condition, is_met, limit in conditions:
        if is_met and limit is not None:
            return Tolerance(limits.label if limit == limits.usual else f"{limits.label}, {condition}", limit)
    return Tolerance(limits.label, limits.usual)
