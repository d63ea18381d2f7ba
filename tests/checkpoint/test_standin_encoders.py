import math

import numpy as np
import onnx
import onnxruntime
import pytest

from cosyexport.checkpoint.standin.speaker_encoder import write_speaker_encoder
from cosyexport.checkpoint.standin.speech_tokenizer import RELEASED_BLOCKS, write_speech_tokenizer

RELEASED_SPEAKER_ENCODER_MB = 28.3
RELEASED_TOKENIZER_MB = {2: 496, 3: 969}


def test_the_speaker_encoder_has_the_released_size_and_tells_recordings_apart(tmp_path):
    write_speaker_encoder(path := tmp_path / "campplus.onnx", seed=0)
    assert path.stat().st_size / 1e6 == pytest.approx(RELEASED_SPEAKER_ENCODER_MB, rel=0.02)
    fbank = np.random.default_rng(0).standard_normal((2, 30, 80), np.float32) * np.float32([[[1]], [[3]]])
    ((one, other),) = onnxruntime.InferenceSession(path).run(["output"], {"input": fbank})
    assert one.shape == (192,) and np.linalg.norm(one - other) > 0.1 * np.linalg.norm(one)


@pytest.mark.slow
def test_the_speech_tokenizer_has_the_released_size(tmp_path):
    def megabytes(blocks):
        write_speech_tokenizer(tmp_path / "tokenizer.onnx", seed=0, blocks=blocks)
        return (tmp_path / "tokenizer.onnx").stat().st_size / 1e6

    rest = megabytes(0)
    block = megabytes(1) - rest
    for family, blocks in RELEASED_BLOCKS.items():
        assert rest + blocks * block == pytest.approx(RELEASED_TOKENIZER_MB[family], rel=0.01)


@pytest.mark.parametrize("frames", [401, 402, 403, 404])
def test_the_speech_tokenizer_gives_a_varied_token_for_every_four_frames(tmp_path, frames):
    write_speech_tokenizer(path := tmp_path / "tokenizer.onnx", seed=0, blocks=2, width=128)
    onnx.checker.check_model(path, full_check=True)
    mel = np.random.default_rng(0).standard_normal((1, 128, frames), np.float32) / 2
    feed = {"feats": mel, "feats_length": np.array([frames], np.int32)}
    ((tokens,),) = onnxruntime.InferenceSession(path).run(["indices"], feed)
    assert len(tokens) == math.ceil(frames / 4)
    assert all(set(tokens // 3**place % 3) == {0, 1, 2} for place in range(8)) and tokens.max() < 3**8
