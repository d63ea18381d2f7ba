import json
import os
from pathlib import Path

import torch

from cosyexport.validators.compare.plain_qwen import read_trtllm


class ModelRunnerCpp:
    @classmethod
    def from_dir(cls, engine_dir, *, gather_generation_logits, kv_cache_free_gpu_memory_fraction):
        if os.environ.get("FAKE_TRTLLM_FAULT") == "load":
            raise RuntimeError(f"cannot deserialize {engine_dir}/rank0.engine")
        if os.environ.get("FAKE_TRTLLM_FAULT") == "memory":
            raise RuntimeError("CUDA runtime error in ::cudaMallocAsync: out of memory")
        config = json.loads(Path(engine_dir, "config.json").read_bytes())
        Path("config.json").write_text(json.dumps(config["pretrained_config"]), encoding="utf-8")
        Path("rank0.safetensors").symlink_to(Path(engine_dir, "rank0.engine"))
        runner = cls()
        runner.model, runner.limits = read_trtllm(Path()), config["build_config"]
        return runner

    def generate(
        self, batch_input_ids, *, max_new_tokens, end_id, pad_id, top_k, return_dict, output_generation_logits
    ):
        (ids,) = batch_input_ids
        assert len(ids) + max_new_tokens <= self.limits["max_seq_len"]
        return {"generation_logits": self.model.logits(self.model.embedding[ids], torch.tensor([-1]))[None, None]}
