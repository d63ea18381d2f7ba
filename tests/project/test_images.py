"""Each Docker image's packages can be installed together. uv resolves them from their metadata, in seconds."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text(encoding="utf-8").replace("\\\n", " ")
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)$(.*?)(?=^FROM |\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))


def resolved(stage):
    """The version of each package that the stage's `pip install` commands leave."""
    for name, default in re.findall(r"^ARG (\w+)=(.*)", stage, re.MULTILINE):
        stage = stage.replace(f"${{{name}}}", default)
    versions = {}
    for command in re.findall(r"pip install ([^&\n]*)", stage):
        words = shlex.split(command.replace("/opt/cosyexport", "."))
        options = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39", "--system-certs"]
        options += [word for word in words if word == "--no-deps"]
        done = subprocess.run(
            [find_uv_bin(), "pip", "compile", "-", *options],
            input="\n".join(word for word in words if not word.startswith("-")),
            cwd=ROOT,
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == 0, done.stderr
        versions |= re.findall(r"^([\w.-]+)==(\S+)", done.stdout, re.MULTILINE)
    return versions


@pytest.mark.slow
@pytest.mark.parametrize("image", STAGES)
def test_an_images_packages_resolve(image):
    versions = resolved(STAGES[image])
    assert {"torch", "tensorrt", "wetext", "py3langid"} <= versions.keys()
    assert versions["numpy"].startswith("1.") == (image == "triton")
