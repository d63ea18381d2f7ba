"""How much goes into one batch of the flow or the vocoder."""

from __future__ import annotations

from collections.abc import Sequence

BATCH_FRAMES = 4096  # a larger batch is no faster for each frame, and would hold up first chunks
WARM_FRAMES = 1024  # longer windows are rare, and are recorded when they first come
PADDING = 1.35  # the most that a batch may hold for each frame of its own
FREE_FRAMES = 128  # of padding beyond that, which cost less than a second call


def worth_padding(lengths: Sequence[int], free_frames: int = FREE_FRAMES) -> bool:
    """Whether rows of these lengths, padded to the longest, make a batch that is neither too large nor too empty."""
    padded_frames = len(lengths) * max(lengths)
    return padded_frames <= min(BATCH_FRAMES, PADDING * sum(lengths) + free_frames)
