"""Where the talker's fused kernels are tested, and with which tiles. Import it before anything that imports Triton."""

# ruff: noqa: E402
import os

import pytest
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
pytest.importorskip("triton")

from cosyexport.engines.kernels.talker.decoder import KernelConfig
from cosyexport.engines.kernels.talker.thin_step import ThinConfig, Tiling
from cosyexport.engines.kernels.talker.tiled_step import Tile, TiledConfig

TOLERANCE = 2e-3  # relative L2 of each row; one rounding to fp16 is about 3e-4
# The interpreter takes its time for each program, so it gets few, wide ones.
WIDE = Tiling(256, 4)
THIN = ThinConfig(WIDE, WIDE, WIDE, None, WIDE, WIDE, attention_warps=2, attention_positions=16)
TILED = TiledConfig(*[Tile(64, 256, 128)] * 3, Tile(64, 256, 64, splits=2), Tile(64, 8192, 128), 128)
QUICK = KernelConfig(THIN, decode=TILED, prefill=TILED) if DEVICE.type == "cpu" else KernelConfig()
