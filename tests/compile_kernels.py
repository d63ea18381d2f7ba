"""Compile the fused kernels at the released widths, without a GPU, and print what each needs, as JSON lines.

    python tests/compile_kernels.py 90 89:thin,flow      # all kernels for sm90, and two of the five sets for sm89
    python tests/compile_kernels.py 89:thin-int8,tiled-fp8      # the talker's sets with 8-bit weights

The real launching code runs, on one layer of each network, with a driver that names the card and launches nothing.
"""

import io
import json
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cosyexport.checkpoint.config.read import read_dims
from cosyexport.checkpoint.families import FAMILIES, QWEN_CONFIG
from cosyexport.checkpoint.standin.config import SIZES, model_config, qwen_config
from cosyexport.engines.kernels import launch
from cosyexport.engines.kernels.flow.dit import FusedDiT
from cosyexport.engines.kernels.flow.runner import FusedFlow
from cosyexport.engines.kernels.flow.unet import FusedUNet
from cosyexport.engines.kernels.talker.decoder import FusedDecoder
from cosyexport.engines.kernels.talker.packing import COLUMNS
from cosyexport.engines.kernels.talker.sampler import sample
from cosyexport.engines.kernels.vocoder.decoder import FusedVocoder
from cosyexport.exporters.kernel_weights.flow import pack_dit
from cosyexport.exporters.kernel_weights.talker import pack_talker
from cosyexport.exporters.kernel_weights.unet import pack_unet
from cosyexport.exporters.kernel_weights.vocoder import pack_vocoder
from cosyexport.models.flow import Flow
from cosyexport.models.hift import Decoder
from cosyexport.models.peaks import Peaks
from cosyexport.models.quantization import FORMATS
from cosyexport.models.talker import Talker
from cosyexport.profiles.graphs import runtime_graphs
from cosyexport.profiles.spec import Limits

CPU = torch.device("cpu")
PEAKS = Peaks(defaultdict(float))


def released_dims(version):
    with tempfile.TemporaryDirectory() as name:
        folder, family = Path(name), FAMILIES[version]
        (folder / QWEN_CONFIG).parent.mkdir()
        (folder / QWEN_CONFIG).write_text(qwen_config(SIZES["full"]))
        (folder / family.config).write_text(model_config(SIZES["full"], family))
        dims = read_dims(folder, family)
    depth = {"depth": 1} if version == 3 else {"middle_levels": 1, "blocks_per_level": 2}
    flow = replace(dims.flow, estimator=replace(dims.flow.estimator, **depth))
    return replace(dims, talker=replace(dims.talker, layers=1, text_vocab=1), flow=flow)


def zeros(spec, **sizes):
    return {tensor.name: torch.zeros(tensor.sized(sizes)) for tensor in spec.inputs}


def run_thin(dims, specs, weights):
    decoder = FusedDecoder(specs["talker"], dims.talker, weights, CPU)
    for rows in 1, 16:  # few rows take other tiles
        x, layout = torch.zeros(rows, dims.talker.width), torch.zeros(rows, COLUMNS, dtype=torch.int64)
        decoder.decode(x, layout, 1024, invariant=False)


def run_tiled(dims, specs, weights):
    decoder = FusedDecoder(specs["talker"], dims.talker, weights, CPU)
    x, layout = torch.zeros(64, dims.talker.width), torch.zeros(64, COLUMNS, dtype=torch.int64)
    decoder.prefill(x, layout, torch.zeros(2, dtype=torch.int64), invariant=False)
    logits = decoder.decode(x, layout, 1024, invariant=False)
    sample(logits, torch.zeros(64, 4), torch.zeros(64, 10, dtype=torch.int64), dims.talker)


def run_8_bit(run, dims, specs, quantization):
    dims = replace(dims, talker=replace(dims.talker, quantization=quantization))
    run(dims, specs, pack_talker(Talker(dims.talker), PEAKS))


def run_flow(dims, specs, weights):
    flow = FusedFlow(specs["flow"], FusedDiT(dims.flow.estimator, dims.flow.chunk_frames, weights, CPU))
    for frames in 128, 512:  # the product rotates few frames itself. Still fewer take narrower tiles
        flow(zeros(specs["flow"], rows=2, frames=frames))


def run_unet(dims, weights):
    spec = runtime_graphs(dims, Limits())["flow"]
    flow = FusedFlow(spec, FusedUNet(dims, weights, CPU))
    for frames in 64, 512:  # small tiles, and large ones
        flow(zeros(spec, rows=2, frames=frames))


def run_vocoder(dims, specs, weights):
    FusedVocoder(specs["vocoder"], dims.vocoder, weights, CPU)(zeros(specs["vocoder"], rows=1, frames=4))


def stalled_loops(ttgir):
    """How many loops wait for all their copies to shared memory, and so fetch nothing while they compute."""
    loops = re.findall(r"^( +)[^\n]*scf\.for(.*?)^\1}", ttgir, re.MULTILINE | re.DOTALL)
    return sum(bool(re.search(r"async_wait.*num = 0", body)) for _, body in loops)


def describe(function, kernel, ptxas_log):
    return {
        "triton": triton.__version__,
        "kernel": f"{function.__module__.partition('kernels.')[2]}.{function.__name__}",
        "constants": [value for value in kernel.src.constants.values() if isinstance(value, int)],
        "registers": int(re.search(r"Used (\d+) registers", ptxas_log)[1]),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill stores", ptxas_log))),
        "shared": kernel.metadata.shared,
        "barriers": kernel.asm["ptx"].count("bar.sync"),
        "shuffles": kernel.asm["ptx"].count("shfl.sync"),
        "two_byte_accesses": len(re.findall(r"\b(?:ld|st)\.global[\w.:]*(?<!\.v\d)\.b16", kernel.asm["ptx"])),
        "stalled_loops": stalled_loops(kernel.asm["ttgir"]),
        "fp_fusion": kernel.metadata.enable_fp_fusion,
    }


def compile_for(card, runs):
    """A description of each kernel that `runs` launch on that card."""
    target = GPUTarget("cuda", card, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: card, get_current_stream=int)
    )
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    launch.capability = lambda device: divmod(card, 10)
    described = []

    def compile_only(function, grid):
        def compile_kernel(*arguments, **options):
            with redirect_stdout(io.StringIO()) as log:
                kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            if log.getvalue():  # or it has been compiled already
                described.append({"card": card} | describe(function, kernel, log.getvalue()))

        return compile_kernel

    triton.JITFunction.__getitem__ = compile_only
    for run in runs:
        run()
    return described


@torch.no_grad()
def main(wanted):
    dims = released_dims(3)
    unet_dims = released_dims(2)
    specs = runtime_graphs(dims, Limits())
    talker = pack_talker(Talker(dims.talker), PEAKS)
    runs = {
        "thin": partial(run_thin, dims, specs, talker),
        "tiled": partial(run_tiled, dims, specs, talker),
        "flow": partial(run_flow, dims, specs, pack_dit(Flow(dims), PEAKS, 256)),
        "unet": partial(run_unet, unet_dims, pack_unet(Flow(unet_dims), PEAKS)),
        "vocoder": partial(run_vocoder, dims, specs, pack_vocoder(Decoder(dims.vocoder, dims.mel.bins))),
    }
    usual = ",".join(runs)
    for quantization in FORMATS:
        runs[f"thin-{quantization}"] = partial(run_8_bit, run_thin, dims, specs, quantization)
        runs[f"tiled-{quantization}"] = partial(run_8_bit, run_tiled, dims, specs, quantization)
    for each in wanted:
        card, _, names = each.partition(":")
        for description in compile_for(int(card), [runs[name] for name in (names or usual).split(",")]):
            print(json.dumps(description), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
