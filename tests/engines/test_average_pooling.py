"""A speaker vector is the original's, whichever form of pooling its file has and whichever ONNX Runtime runs it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from cosyexport.checkpoint.standin.speaker_encoder import write_speaker_encoder
from cosyexport.models.features import kaldi_fbank
from cosyexport.runtime.voices.encoders import SPEAKER_ENCODER, PromptEncoders, with_pinned_pooling

POOL = "AveragePool<ceil_mode = 1, kernel_shape = [100], strides = [100], pads = [0, 0]"
# The opset, and what PyTorch has exported for `avg_pool1d(x, 100, 100, ceil_mode=True)`.
FORMS = {
    "pad": (14, f"none = Constant<value = int64[6] {{0, 0, 0, 0, 0, 0}}>() same = Pad(x, none) y = {POOL}>(same)"),
    "pad, opset 10": (10, f"same = Pad<pads = [0, 0, 0, 0, 0, 0]>(x) y = {POOL}>(same)"),
    "count": (14, f"y = {POOL}, count_include_pad = 1>(x)"),
    "count, opset 10": (10, f"y = {POOL}, count_include_pad = 1>(x)"),
    "count, opset 19": (19, f"y = {POOL}, count_include_pad = 1>(x)"),
}
RUN = """
import sys, numpy, onnxruntime
features = numpy.load(sys.argv[1])
outputs = [onnxruntime.InferenceSession(path).run(None, {"input": features})[0].ravel() for path in sys.argv[2:]]
numpy.save(sys.argv[1] + ".out.npy", numpy.concatenate(outputs))
print(onnxruntime.__version__)
"""


def write_pooling(path, form):
    opset, nodes = FORMS[form]
    graph = f"""<ir_version: 7, opset_import: ["" : {opset}]>
        pooling (float[1, frames, 80] input) => (float[1, 80, windows] y) {{
            moved = Transpose<perm = [0, 2, 1]>(input) x = Abs(moved) {nodes} }}"""
    onnx.save(onnx.parser.parse_model(graph), path)
    return path


def the_originals(form, fbank):
    """What ONNX Runtime 1.18 computes: PyTorch's means in one form, and sums over 100 in the other."""
    x = fbank.T.abs()
    if form.startswith("count"):
        x = F.pad(x, (0, -x.shape[1] % 100))
    return F.avg_pool1d(x, 100, 100, ceil_mode=True).ravel().numpy()


def noise(frames):
    return torch.rand(240 + 160 * frames, generator=torch.Generator().manual_seed(0)) - 0.5


@pytest.mark.parametrize("frames", [8, 100, 110, 299])
@pytest.mark.parametrize("form", FORMS)
def test_the_last_window_is_divided_as_in_the_original(tmp_path, form, frames):
    write_pooling(tmp_path / SPEAKER_ENCODER, form)
    actual = PromptEncoders(tmp_path, None).speaker(noise(frames))
    np.testing.assert_allclose(actual, the_originals(form, kaldi_fbank(noise(frames))), rtol=1e-5)


@pytest.mark.slow
def test_other_versions_give_what_the_originals_own_gives(tmp_path):
    if not (versions := os.environ.get("COSYEXPORT_TEST_ONNXRUNTIMES")):
        pytest.skip("COSYEXPORT_TEST_ONNXRUNTIMES does not name a folder with ONNX Runtime in 1.18/ and 1.23/")
    fbank = kaldi_fbank(noise(220))
    np.save(features := tmp_path / "features.npy", fbank[None].numpy())
    files = [write_pooling(tmp_path / f"{form}.onnx", form) for form in FORMS]
    write_speaker_encoder(tmp_path / "campplus.onnx", seed=0, layers=(1, 1))
    files.append(tmp_path / "campplus.onnx")
    pinned = [file.with_suffix(".pinned.onnx") for file in files]
    for file, copy in zip(files, pinned, strict=True):
        copy.write_bytes(with_pinned_pooling(file))

    def outputs(version, paths):
        environment = os.environ | ({"PYTHONPATH": str(Path(versions, version))} if version else {})
        ran = subprocess.check_output([sys.executable, "-c", RUN, features, *paths], env=environment, text=True)
        assert ran.startswith(version)
        return np.load(f"{features}.out.npy")

    original = outputs("1.18", files)
    np.testing.assert_allclose(original[:-192], np.concatenate([the_originals(f, fbank) for f in FORMS]), rtol=1e-5)
    for version in ("", *(folder.name for folder in Path(versions).iterdir())):
        np.testing.assert_allclose(outputs(version, pinned), original, atol=1e-5, rtol=1e-5, err_msg=version)
    assert not np.allclose(outputs("1.23", files)[-192:], original[-192:], atol=1e-3)
