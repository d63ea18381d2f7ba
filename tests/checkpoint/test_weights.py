import argparse
import enum
import sys
from collections import OrderedDict
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

from cosyexport.checkpoint.shapes import DIRECTION, MAGNITUDE, TEXT_EMBEDDING, TEXT_HEAD
from cosyexport.checkpoint.tensor_files import load_tensors_safely
from cosyexport.checkpoint.weights import read_network
from cosyexport.errors import CosyExportError

BIAS = "conv_pre.bias"


@pytest.fixture(scope="module")
def hift(tiny_folder):
    return torch.load(tiny_folder / "hift.pt", weights_only=True)


@pytest.fixture
def read(tmp_path, tiny_checkpoint):
    def read(saved, network="hift", **options):
        path = tmp_path / "tuned.pt"
        path.unlink(missing_ok=True)
        torch.save(saved, path, **options)
        return read_network(path, network, tiny_checkpoint.dims)

    return read


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def gan(state):
    return prefixed("generator.", state) | {"discriminator.mpd.weight": torch.full((2,), torch.nan)}


WRAPPERS = {
    "epoch and step": lambda state: state | {"epoch": 3, "step": torch.tensor(9)},
    "nested": lambda state: {"module": state, "global_steps": 7},
    "lightning": lambda state: {"state_dict": state, "optimizer_states": [{"lr": torch.ones(1)}]},
    "prefixed": lambda state: prefixed("module.", state),
    "compiled": lambda state: prefixed("module._orig_mod.", state),
    "gan": lambda state: gan(state) | {"epoch": 1},
    "all at once": lambda state: {"module": prefixed("module.", gan(state))},
    "parameters": lambda state: {name: torch.nn.Parameter(tensor) for name, tensor in state.items()},
    "old weight norm": lambda state: {
        name.replace(MAGNITUDE, "weight_g").replace(DIRECTION, "weight_v"): tensor for name, tensor in state.items()
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_strips_training_wrappers(read, hift, wrapper):
    assert same(read(WRAPPERS[wrapper](hift)), hift)


def test_reads_the_legacy_format(read, hift):
    assert same(read(hift, _use_new_zipfile_serialization=False), hift)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_keeps_half_precision(read, hift, dtype):
    half = {name: tensor.to(dtype) for name, tensor in hift.items()}
    weights = read(half)
    assert same(weights, half)
    assert {tensor.dtype for tensor in weights.values()} == {dtype}


def test_tells_formats_by_content(tmp_path, hift, tiny_checkpoint):
    save_file(hift, tmp_path / "a.pt")
    torch.save(hift, tmp_path / "b.safetensors")
    for name in ("a.pt", "b.safetensors"):
        assert same(read_network(tmp_path / name, "hift", tiny_checkpoint.dims), hift)


def test_restores_a_removed_weight_norm(read, hift):
    def effective(state):
        return torch._weight_norm(state[f"conv_pre.{DIRECTION}"], state[f"conv_pre.{MAGNITUDE}"])

    weight = effective(hift)
    weight[0] = 0  # a pruned channel has no direction
    plain = {name: tensor for name, tensor in hift.items() if not name.startswith("conv_pre.param")}
    torch.testing.assert_close(effective(read(plain | {"conv_pre.weight": weight})), weight)


def test_reads_deepspeed_files_without_deepspeed(read, hift, tmp_path, tiny_checkpoint):
    module = ModuleType("deepspeed.runtime")
    module.LossScaler = type("LossScaler", (), {"__module__": module.__name__})
    module.Stage = enum.IntEnum("Stage", ["gradients"], module=module.__name__)
    scaler = module.LossScaler()
    scaler.scale = 2.0
    flat = torch.cat([tensor.flatten() for tensor in hift.values()]).split([tensor.numel() for tensor in hift.values()])
    saved = {
        "module": OrderedDict((name, view.view_as(hift[name])) for name, view in zip(hift, flat, strict=True)),
        "optimizer": {"loss_scaler": scaler, "zero_stage": module.Stage.gradients},
        "param_shapes": [OrderedDict(a=torch.Size([2]))],
        "sparse_tensor_module_names": set(),
        "args": argparse.Namespace(model_dir=Path("exp")),
        "loss": np.float64(0.5),
        "random_state": np.arange(3),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(saved, tmp_path / "states.pt")
    weights = read_network(tmp_path / "states.pt", "hift", tiny_checkpoint.dims)
    assert same(weights, hift)
    assert len({tensor.untyped_storage().data_ptr() for tensor in weights.values()}) == len(weights)


def test_tied_and_strided_tensors_can_be_saved_as_safetensors(read, hift):
    name = f"conv_pre.{DIRECTION}"
    odd = hift | {name: hift[name].mT.contiguous().mT, "f0_predictor.condnet.0.bias": hift[BIAS]}
    assert save(read(odd)) == save({name: tensor.clone().contiguous() for name, tensor in odd.items()})


def test_the_text_head_is_optional_and_may_stand_for_the_embedding(tiny_checkpoint, tmp_path):
    talker = tiny_checkpoint.weights("llm")
    assert TEXT_HEAD not in talker
    for name, tied in ((TEXT_EMBEDDING, None), (TEXT_HEAD, {TEXT_EMBEDDING: TEXT_HEAD})):
        stored = {name if key == TEXT_EMBEDDING else key: tensor for key, tensor in talker.items()}
        save_file(stored, tmp_path / name, tied)
        assert same(read_network(tmp_path / name, "llm", tiny_checkpoint.dims), talker)


def spoiled(value):
    return torch.zeros(64).index_fill(0, torch.tensor(17), value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({BIAS: None}, f"missing tensors: {BIAS}"),
        ({"lora_A.weight": torch.ones(2)}, "extra tensors: lora_A.weight"),
        ({"conv_pre.weight": torch.ones(64, 80, 5)}, "extra tensors: conv_pre.weight"),
        ({BIAS: torch.ones(65)}, rf"{BIAS} has shape \(65,\) instead of \(64,\)"),
        ({BIAS: spoiled(torch.nan)}, f"NaN or infinite values in {BIAS}"),
        ({BIAS: spoiled(torch.nan).half()}, f"NaN or infinite values in {BIAS}"),
        ({BIAS: spoiled(-torch.inf).bfloat16()}, f"NaN or infinite values in {BIAS}"),
        ({BIAS: torch.ones(64, dtype=torch.int8)}, rf"{BIAS} \(torch.int8\)"),
        ({BIAS: torch.ones(64, device="meta")}, "not dense"),
        ({f"module.{BIAS}": torch.ones(64)}, f"{BIAS} twice"),
    ],
)
def test_refuses_wrong_tensors(read, hift, change, message):
    with pytest.raises(CosyExportError, match=f"tuned.pt.*{message}"):
        read(hift | change)


@pytest.mark.parametrize("saved", [{}, [1], torch.ones(1), {"epoch": 1}])
def test_refuses_a_file_without_weights(read, saved):
    with pytest.raises(CosyExportError, match="no named tensors"):
        read(saved)


def test_says_when_the_file_is_another_network(read, hift):
    with pytest.raises(CosyExportError, match="Give it as --hift"):
        read(hift, "flow")


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickles_never_run(read, hift, tmp_path, is_zip):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(CosyExportError, match=r"tuned\.pt is refused.*open"):
        read(hift | {"epoch": Call()}, _use_new_zipfile_serialization=is_zip)
    assert not (tmp_path / "ran").exists()


def test_names_taken_for_metadata_are_not_called_either(read, hift, tmp_path):
    class Call:
        def __reduce__(self):
            return np.savetxt, (str(tmp_path / "ran"), [1])

    assert same(read(hift | {"epoch": Call()}), hift)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("share", [0.00001, 0.001, 0.5, 0.9999])
def test_refuses_a_truncated_file(tmp_path, hift, kind, share):
    path = tmp_path / "cut.pt"
    torch.save(hift, path, _use_new_zipfile_serialization=kind == "zip")
    content = save(hift) if kind == "safetensors" else path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(CosyExportError, match=r"cut\.pt is .*damaged"):
        load_tensors_safely(path)


def test_refuses_a_download_with_a_hole(tmp_path):
    path = tmp_path / "hole.pt"
    torch.save({"a": torch.ones(10_000)}, path)
    content = path.read_bytes()
    path.write_bytes(content[:20_000] + bytes(1000) + content[21_000:])
    with pytest.raises(CosyExportError, match="checksums"):
        load_tensors_safely(path)
