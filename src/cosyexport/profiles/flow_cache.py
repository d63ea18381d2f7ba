"""What the flow's cache keeps of a chunk: for each attention its keys and values, for each convolution its input."""

from __future__ import annotations

from cosyexport.checkpoint.config.dims import DiTDims, ModelDims

GUIDANCE_ROWS = 2


def cache_block_shape(dims: ModelDims) -> tuple[int, int, int, int, int]:
    """(steps, guidance rows, slabs, chunk frames, channels). A narrower slab is padded."""
    sizes = dims.flow.estimator
    channels = max(sizes.heads * sizes.head_dim, sizes.width)
    if isinstance(sizes, DiTDims):
        convolutions = 2
    else:
        convolutions = 2 * len(sizes.level_names) + 3
        channels = max(channels, 2 * sizes.width, 4 * dims.mel.bins)
    return dims.flow.steps, GUIDANCE_ROWS, convolutions + 2 * len(sizes.block_names), dims.flow.chunk_frames, channels
