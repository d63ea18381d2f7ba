"""Stands in for trtllm-build. Its "engine" is the checkpoint itself."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("checkpoint_dir", "output_dir"):
    parser.add_argument(f"--{name}", type=Path, required=True)
for name in ("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--gemm_plugin", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--context_fmha", choices=["enable", "disable"])
options = vars(parser.parse_args())
checkpoint, output = options.pop("checkpoint_dir"), options.pop("output_dir")

output.mkdir(exist_ok=True)
shutil.copyfile(checkpoint / "rank0.safetensors", output / "rank0.engine")
if os.environ.get("FAKE_TRTLLM_FAULT") == "build":
    sys.exit("[TRT] [E] out of memory")
config = {"pretrained_config": json.loads((checkpoint / "config.json").read_bytes()), "build_config": options}
(output / "config.json").write_text(json.dumps(config), encoding="utf-8")
