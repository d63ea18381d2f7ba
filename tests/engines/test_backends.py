"""Choosing a back end, and building real plans with TensorRT-RTX, which needs no GPU for that."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from user_commands import refused

from cosyexport import CosyExportError
from cosyexport.artifacts.contents import Contents
from cosyexport.engines import backends, onnx_runtime
from cosyexport.engines.backends import available_backends
from cosyexport.engines.runner import MEMORY_REMEDY, EngineError
from cosyexport.engines.tensorrt import build as trt_build
from cosyexport.engines.tensorrt import library
from cosyexport.engines.tensorrt.backend import TensorRt
from cosyexport.engines.tensorrt.slicing import count_slices, slice_products
from cosyexport.errors import MachineError
from cosyexport.profiles.graphs import runtime_graphs
from cosyexport.profiles.rungs import BF16, FLOW_LADDER
from cosyexport.profiles.spec import Limits

needs_rtx = pytest.mark.skipif(library.installed_package() != "tensorrt_rtx", reason="needs tensorrt-rtx")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.fixture(scope="module")
def contents(fp16_bundle):
    return Contents.open(fp16_bundle)


@needs_rtx
def test_tensorrt_builds_each_graphs_first_rung_with_the_default_profiles(contents, tmp_path):
    """For a T4. tests/cli/test_build_ahead.py builds for an L4."""
    specs = runtime_graphs(contents.dims, Limits())
    assert len(contents.specs) >= 6
    for name in contents.specs:
        plan = tmp_path / f"引擎 {name}"
        trt_build.build_plan(specs[name], contents.graph(specs[name], specs[name].ladder[0]), plan, card=(7, 5))
        assert plan.read_bytes()[1:4] == b"trt"


@needs_rtx
def test_tensorrt_fuses_the_flows_attention_and_not_the_talkers(contents, tmp_path):
    """Fused, the talker's fails parity where most of a long cache is padding. A plan lists its kernels as text."""
    fused = {}
    for name in "flow", "talker":
        spec = contents.specs[name]
        trt_build.build_plan(spec, contents.graph(spec, spec.ladder[0]), tmp_path / name, card=(7, 5))
        fused[name] = (tmp_path / name).read_bytes().count(b"function={ name=_gemm_mha") / len(spec.profiles)
    assert fused == {"flow": contents.dims.flow.estimator.depth, "talker": 0}


@pytest.mark.parametrize(("shape", "slices"), [((4864, 896), 19), ((896, 1152), 7), ((896, 9728), 1), ((200, 64), 1)])
def test_a_product_is_cut_into_equal_slices_until_it_fills_a_card(shape, slices):
    assert count_slices(*shape) == slices


@needs_rtx
def test_slices_take_the_place_of_the_talkers_deep_products(contents):
    """Of the tiny talker's products, only each block's last has more than one tile of inputs."""
    spec, talker = contents.specs["talker"], contents.dims.talker
    with trt_build._polygraphy("parse") as polygraphy:
        parsed = polygraphy.network_from_onnx_path(str(contents.graph(spec, spec.ladder[0])), strongly_typed=True)
    slice_products(parsed[1])
    layers = list(parsed[1])
    inputs = [layer.get_input(place) for layer in layers for place in range(layer.num_inputs)]
    read = {tensor.name for tensor in inputs if tensor is not None}
    products = [layer for layer in layers if layer.type.name == "MATRIX_MULTIPLY" and layer.get_output(0).name in read]
    shapes = [tuple(layer.get_input(1).shape) for layer in products]
    assert shapes.count((2, talker.mlp_width // 2, talker.width)) == talker.layers
    assert (talker.mlp_width, talker.width) not in shapes


def test_every_layer_norm_has_a_bias_of_its_scales_shape(contents):
    for name in ("flow", "flow_cached"):
        spec = contents.specs[name]
        graph = onnx.load(contents.graph(spec, spec.ladder[0]), load_external_data=False).graph
        shapes = {weight.name: weight.dims for weight in graph.initializer}
        norms = [node.input for node in graph.node if node.op_type == "LayerNormalization"]
        assert norms and all(len(inputs) == 3 and shapes[inputs[1]] == shapes[inputs[2]] for inputs in norms)


@needs_rtx
def test_a_graph_that_does_not_parse_is_an_engine_error(contents, tmp_path):
    (tmp_path / "junk.onnx").write_bytes(b"\x08\x0a junk")
    with pytest.raises(EngineError, match=r"could not build junk\.onnx"):
        trt_build.build_plan(contents.specs["source"], tmp_path / "junk.onnx", tmp_path / "plan", card=(8, 9))
    assert not (tmp_path / "plan").exists()


@pytest.mark.parametrize(
    ("package", "version", "card", "left_out"),
    [
        ("tensorrt", "11.3.0.9", (8, 9), {"fp32-split"}),
        ("tensorrt", "11.3.0.9", (7, 5), {"bf16", "fp32-split"}),
        ("tensorrt", "10.13.3.9", (8, 0), {"fp16-upcast", "fp32-split"}),
        ("tensorrt_rtx", "1.4.0.76", (7, 5), {"bf16", "fp16-upcast"}),
    ],
)
def test_no_rung_is_offered_that_the_card_or_the_library_lacks(monkeypatch, package, version, card, left_out):
    monkeypatch.setattr(library, "tensorrt", lambda: SimpleNamespace(__name__=package, __version__=version))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    backend = TensorRt(torch.device("cuda", 0))
    assert {rung.name for rung in (*FLOW_LADDER, BF16) if not backend.offers(rung)} == left_out


@without_gpu
def test_tensorrt_without_a_driver_is_refused_before_any_work(fp16_bundle, tmp_path):
    for command in (["all", "demo", "-o", tmp_path / "new"], ["build", fp16_bundle], ["verify", fp16_bundle]):
        assert "Install the driver" in refused(*command, "--backend", "tensorrt")
    assert not list(tmp_path.iterdir())


@without_gpu
@pytest.mark.parametrize(("device", "message"), [("cuda:1", "cannot be used"), ("gpu", "cpu, cuda or cuda:N")])
def test_a_device_that_is_not_there(device, message):
    with pytest.raises(CosyExportError, match=message):
        available_backends("auto", device)


@without_gpu
def test_dropping_to_the_cpu_is_never_silent(monkeypatch, caplog):
    monkeypatch.setattr(backends, "has_driver", lambda: True)
    with caplog.at_level(logging.WARNING, "cosyexport"):
        assert [backend.name for backend in available_backends()] == ["onnxruntime"]
    assert "CPU although there is a GPU" in caplog.text and "CUDA build of PyTorch" in caplog.text


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("auto", None, ["tensorrt", "onnxruntime-cuda", "onnxruntime"]),
        ("auto", "cuda:1", ["tensorrt", "onnxruntime-cuda"]),
        ("auto", "cpu", ["onnxruntime"]),
        ("onnxruntime", "cuda", ["onnxruntime-cuda"]),
        ("tensorrt", None, ["tensorrt"]),
    ],
)
def test_the_fastest_back_end_comes_first(monkeypatch, name, device, expected):
    for function, value in ("is_available", True), ("device_count", 2), ("current_device", 0):
        monkeypatch.setattr(torch.cuda, function, lambda value=value: value)
    monkeypatch.setattr(library, "installed_package", lambda: "tensorrt")
    monkeypatch.setattr(onnx_runtime, "has_cuda", lambda: True)
    found = available_backends(name, device)
    assert [backend.name for backend in found] == expected
    assert [backend.varies_by_shape for backend in found] == [kind != "onnxruntime" for kind in expected]
    assert [backend.rows_are_alike for backend in found] == [kind != "onnxruntime-cuda" for kind in expected]


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_does_not_start_is_refused(contents):
    spec = contents.specs["source"]
    with pytest.raises(MachineError, match="could not start its CUDA provider"):
        onnx_runtime.open_session(contents.graph(spec, spec.ladder[0]), torch.device("cuda", 0))


@pytest.mark.parametrize(("cause", "kind"), [("NO_KERNEL", EngineError), ("out of memory", MachineError)])
def test_a_cuda_error_keeps_its_cause_and_loses_the_machines_name(monkeypatch, tmp_path, cause, kind):
    """Reports hold these messages, and are published."""
    signature = "call.cc:117 std::conditional_t<THRW, void> CudaCall(ERRTYPE, int) [with bool THRW = true; T = void] "

    def refuse(*_, **__):
        raise RuntimeError(f"Conv node: {signature * 2}failure 8: {cause} ; GPU=0 ; hostname=desk ; line=2\n{{[1]}}")

    monkeypatch.setattr("onnxruntime.InferenceSession", refuse)
    with pytest.raises(kind) as raised:
        onnx_runtime.open_session(tmp_path / "flow.onnx", backends.CPU)
    said = str(raised.value).removesuffix(f" {MEMORY_REMEDY}")
    assert said == f"ONNX Runtime cannot load flow.onnx: Conv node: failure 8: {cause} ; GPU=0"


@given(st.builds(Limits, st.integers(16, 15000), st.integers(1, 256), st.integers(128, 32768)), st.data())
def test_any_size_in_a_profile_is_padded_to_a_shape_that_parity_tries(contents, limits, data):
    for spec in runtime_graphs(contents.dims, limits).values():
        profile = data.draw(st.sampled_from(spec.profiles))
        sizes = {axis: data.draw(st.integers(span.minimum, span.maximum)) for axis, span in profile.ranges.items()}
        padded = spec.padded(**sizes)
        assert padded in spec.padded_shapes() and all(padded[axis] >= size for axis, size in sizes.items())
        assert spec.profiles[spec.profile_index(padded)].holds(padded)


def test_a_profile_is_part_of_a_plans_key(contents):
    limits = contents.options.limits
    for changed in (replace(limits, max_frames=600), replace(limits, max_batch=5)):
        assert runtime_graphs(contents.dims, changed)["flow"].profile_hash != contents.specs["flow"].profile_hash
