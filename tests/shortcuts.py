"""Work that many tests would repeat on the same bytes is done once. Nothing here changes a result."""

import hashlib
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from filelock import FileLock

LARGE_BYTES = 2**20
_file_digest = hashlib.file_digest
_digests = {}  # by identity, for the files that the session's fixtures share


def identity(file):
    """Hard links have the same one, and a write ends it."""
    status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def hash_once(folder):
    """The folder's large files keep their first SHA-256, in every copy that links to them."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size > LARGE_BYTES:
            _digests.setdefault(identity(path), None)
    hashlib.file_digest = _remembered_digest


def _remembered_digest(file, kind):
    if kind != "sha256" or (key := identity(file.fileno())) not in _digests:
        return _file_digest(file, kind)
    _digests[key] = _digests[key] or _file_digest(file, kind)
    return _digests[key]


@contextmanager
def tracing_once(folder):
    """The same module gives the same bytes, so `folder` keeps them. Not for a test that patches the exporter."""
    from cosyexport.exporters.onnx.repeated import form_of
    from cosyexport.exporters.onnx.write import write_onnx

    def write_once(module, spec, rung, path, **options):
        key = hashlib.sha1(repr((form_of(module), spec.inputs, spec.outputs, path.name)).encode())
        for weight in module.parameters():
            key.update(weight.reshape(-1).view(torch.uint8).numpy())
        kept = folder / key.hexdigest()
        with FileLock(f"{kept}.lock"):
            if not (kept / path.name).exists():
                write_onnx(module, spec, rung, kept / path.name, **options)
        shutil.copytree(kept, path.parent, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cosyexport.artifacts.registry.write_onnx", write_once)
        patch.setattr("cosyexport.exporters.estimator.write_onnx", write_once)
        yield


def skip_unreported_overflow_checks():
    """Triton's interpreter checks each integer operation, and outside its debug mode throws the answer away."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
