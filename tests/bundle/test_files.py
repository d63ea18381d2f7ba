import errno
import os
from pathlib import Path

import pytest
from bundle_samples import finish, start

from cosyexport.errors import CosyExportError
from cosyexport.files import decode_stream, decode_text, disk_errors, replacing, write_atomically

FULL = Path("/dev/full")


@pytest.mark.parametrize(
    ("code", "words"),
    [(errno.ENOSPC, "full"), (errno.EDQUOT, "quota"), (errno.EROFS, "read-only"), (errno.EACCES, "permission")],
)
def test_disk_faults_become_one_message(code, words):
    with pytest.raises(CosyExportError, match=f"Cannot write out: .*{words}"), disk_errors(Path("out")):
        raise OSError(code, os.strerror(code))


def test_other_errors_pass_through():
    with pytest.raises(KeyError), disk_errors(Path("out")):
        raise KeyError("a bug")


@pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")
def test_torch_on_a_full_disk():
    import torch

    with pytest.raises(CosyExportError, match="disk is full"), disk_errors(FULL):
        torch.save(torch.zeros(100_000), FULL)


def test_safetensors_beyond_the_file_size_limit(tmp_path):
    code = """
        import resource, numpy, safetensors.numpy
        from cosyexport.files import CosyExportError, replacing
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            with replacing(Path(sys.argv[1])) as temporary:
                safetensors.numpy.save_file({"a": numpy.zeros(10_000)}, temporary)
        except CosyExportError as error:
            print(error)
    """
    assert "a.safetensors: the file is larger" in finish(start(code, tmp_path / "a.safetensors"))
    assert list(tmp_path.iterdir()) == []


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    write_atomically(path, "旧")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == "旧".encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_text_is_read_however_it_was_saved(encoding, line_end):
    text = "a|café|你好\n\nb|😀\n"
    assert decode_text(text.replace("\n", line_end).encode(encoding), "list") == text


@pytest.mark.parametrize(("text", "encoding"), [("你好", "gbk"), ("café au lait", "cp1252"), ("こんにちは", "sjis")])
def test_a_legacy_encoding_is_refused_and_not_guessed(text, encoding):
    with pytest.raises(CosyExportError, match="list is not UTF-8"):
        decode_text(text.encode(encoding), "list")
    with pytest.raises(CosyExportError, match="list is not UTF-8"):
        list(decode_stream([text.encode(encoding)], "list"))
