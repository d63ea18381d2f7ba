import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cosyexport.checkpoint.config.dims import DiTDims, EncoderDims, MelDims, SamplingDefaults
from cosyexport.checkpoint.config.dims_json import dims_from_json, dims_to_json
from cosyexport.checkpoint.config.read import read_dims
from cosyexport.checkpoint.families import FAMILIES, QWEN_CONFIG
from cosyexport.errors import CosyExportError

YAML = "cosyvoice3.yaml"


@pytest.fixture
def with_yaml(linked, rewrite):
    def read(old, new):
        assert old in (linked / YAML).read_text(encoding="utf-8")
        rewrite(YAML, lambda text: text.replace(old.encode(), new.encode(), 1))
        return read_dims(linked, FAMILIES[3])

    return read


@pytest.fixture
def with_qwen(linked, rewrite):
    def read(changes, without=None):
        kept = lambda text: {key: value for key, value in json.loads(text).items() if key != without}  # noqa: E731
        rewrite(QWEN_CONFIG, lambda text: json.dumps(kept(text) | changes).encode())
        return read_dims(linked, FAMILIES[3])

    return read


def test_reads_sizes_and_fills_in_the_defaults(tiny_checkpoint):
    dims = tiny_checkpoint.dims
    talker, flow, vocoder = dims.talker, dims.flow, dims.vocoder
    assert (talker.width, talker.layers, talker.heads, talker.kv_heads, talker.head_dim) == (128, 2, 4, 2, 32)
    assert (talker.sos, talker.eos, talker.task, talker.fill, talker.head_size) == (6561, 6562, 6563, 6564, 6761)
    assert (talker.text_per_group, talker.speech_per_group, talker.rope_theta) == (5, 15, 1e6)
    assert talker.sampling == SamplingDefaults(0.8, 25, 10, 0.1)
    assert (flow.chunk_frames, flow.guidance, flow.steps, flow.cosine_schedule) == (50, 0.7, 10, True)
    assert (flow.encoder, flow.estimator) == (EncoderDims(6561, 80, 3, 64), DiTDims(128, 2, 2, 64, 256))
    assert (vocoder.harmonics, vocoder.lookahead, vocoder.samples_per_frame) == (9, 4, 480)
    assert dims.mel == MelDims(24000, 80, 1920, 1920, 480, 0, 12000)


@pytest.mark.parametrize("name", [YAML, QWEN_CONFIG])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_what_windows_saves(linked, rewrite, tiny_checkpoint, name, encoding):
    rewrite(name, lambda text: text.decode().replace("\n", "\r\n").encode(encoding))
    assert read_dims(linked, FAMILIES[3]) == tiny_checkpoint.dims


@pytest.mark.parametrize(
    ("spelling", "frames"),
    [
        ("!ref (<chunk_size> + 5) * <token_mel_ratio>", 60),
        ("!ref <sample_rate> / 480 * 2", 100),
        ("!ref <sample_rate> // 7 % 100 - 2 ** 3", 20),
        ("!ref <hift[upsample_rates][0]>", 8),
        ("!copy <hift[base_channels]>", 64),
        ("1e2", 100),
    ],
)
def test_follows_references_and_arithmetic(with_yaml, spelling, frames):
    assert with_yaml("!ref <chunk_size> * <token_mel_ratio>", spelling).flow.chunk_frames == frames


def test_takes_other_supported_settings(with_yaml):
    assert not with_yaml("t_scheduler: cosine", "t_scheduler: linear").flow.cosine_schedule
    assert with_yaml("fmax: null", "fmax: 8000").mel.high_hz == 8000
    assert with_yaml("ff_mult: 2", "ff_mult: 1.5").flow.estimator.mlp_width == 192


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ff_mult: 2", "long_skip_connection: true", "long_skip_connection` is True"),
        ("solver: euler", "solver: heun", "solver` is 'heun'"),
        ("t_scheduler: cosine", "t_scheduler: cosin", "t_scheduler` is 'cosin'"),
        ("sample_rate: 24000", "sample_rate: 22050", "sine generator"),
        ("fmin: 0", "fmin: 0\n    center: true", "center` is True"),
        ("generator.CausalHiFTGenerator", "generator.HiFTGenerator", "only CausalHiFTGenerator"),
        ("ras_sampling", "nucleus_sampling", "only ras_sampling"),
        ("depth: 2", "dpeth: 2", "dpeth` is not a setting"),
        ("depth: 2", "depth: 2.5", "depth` has 2.5"),
        ("depth: 2", "depth: yes", "depth` has True"),
        ("depth: 2", "depth: 1000000000", "depth` has 1000000000"),
        ("depth: 2", "depth: 2\n            depth: 3", r"line \d+: `depth` is given twice"),
        ("depth: 2", "depth: [2", "not valid YAML"),
        ("top_p: 0.8", "top_p: 80", "top_p` has 80"),
        ("inference_cfg_rate: 0.7", "inference_cfg_rate: .nan", "inference_cfg_rate` has nan"),
        ("llm_input_size: 128", "llm_input_size: 896", "is 896, but `hidden_size`"),
        ("hop_size: 480", "hop_size: 256", "480 samples a frame"),
        ("[16, 11, 7]", "[16, 11, 7]\n    istft_params: {n_fft: 12, hop_len: 4}", "even multiple of `hop_len`"),
        ("[16, 11, 7]", "[16, 11]", "has 2 entries where 3"),
        ("    speech_token_size: 6561\n", "", "llm.speech_token_size` is missing"),
        ("chunk_size: 25", "chunk_size: !ref <chunk_size>", "refers to itself"),
        ("chunk_size: 25", "chunk_size: !ref <nowhere>", "<nowhere>, which is not defined"),
        ("chunk_size: 25", "chunk_size: !ref 1 / 0", "does not compute a number"),
        ("chunk_size: 25", "chunk_size: !ref 9 ** 9 ** 9 ** 9", "does not compute a number"),
    ],
)
def test_refuses_yaml_that_it_cannot_honour(with_yaml, old, new, message):
    with pytest.raises(CosyExportError, match=f"{YAML}.*{message}"):
        with_yaml(old, new)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6}},
        {"use_sliding_window": True},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"hidden_act": "gelu"},
        {"model_type": "qwen3"},
        {"num_key_value_heads": 3},
        {"rms_norm_eps": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refuses_a_qwen_that_it_cannot_honour(with_qwen, change):
    with pytest.raises(CosyExportError, match=f"config.json: `{next(iter(change))}"):
        with_qwen(change)


def test_reads_a_qwen_config_saved_by_transformers_5(with_qwen, tiny_checkpoint):
    saved = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "layer_types": ["full_attention"] * 2}
    assert with_qwen(saved, without="rope_theta").talker == replace(tiny_checkpoint.dims.talker, rope_theta=5e5)


@pytest.mark.parametrize(
    "call", ["!apply:os.mkdir [{}]", "!!python/object/apply:os.mkdir [{}]", "!ref __import__('os').mkdir({})"]
)
def test_tags_never_run(with_yaml, tiny_checkpoint, tmp_path, call):
    call = call.format(json.dumps(str(tmp_path / "ran")))
    assert with_yaml("allowed_special: all", f"allowed_special: {call}") == tiny_checkpoint.dims
    with pytest.raises(CosyExportError, match="depth"):
        with_yaml("depth: 2", f"depth: {call}")
    assert not (tmp_path / "ran").exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    line=st.integers(0, 68),
    value=st.sampled_from(
        ["", "-1", "0", "[]", "[[]]", "{}", "x", "!ref", "!ref <llm>", "!ref <flow[0]>", "!new:a.b", "!!int x", "1e999"]
    ),
)
def test_any_wrong_value_is_read_or_clearly_refused(linked, rewrite, tiny_folder, line, value):
    lines = (tiny_folder / YAML).read_text(encoding="utf-8").splitlines()
    lines[line] = f"{lines[line].partition(':')[0]}: {value}"
    rewrite(YAML, lambda _: "\n".join(lines).encode())
    try:
        dims = read_dims(linked, FAMILIES[3])
    except CosyExportError as error:
        assert YAML in str(error)
    else:
        assert dims_from_json(dims_to_json(dims)) == dims


def test_dims_survive_json(tiny_checkpoint):
    assert dims_from_json(json.loads(json.dumps(dims_to_json(tiny_checkpoint.dims)))) == tiny_checkpoint.dims


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mel": {}}, "mel.bins` is missing"),
        ({"family": "3"}, "family` cannot be '3'"),
        ({"new": 1}, "new` is unknown"),
    ],
)
def test_damaged_dims_are_refused(tiny_checkpoint, change, message):
    with pytest.raises(CosyExportError, match=message):
        dims_from_json(dims_to_json(tiny_checkpoint.dims) | change)
