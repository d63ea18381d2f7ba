"""What this machine has, and what is wrong with it. It imports nothing heavy at the top: that may be what is broken."""

from __future__ import annotations

import importlib.util
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

REQUIRED = "numpy", "onnx", "onnxscript", "polygraphy", "safetensors", "soundfile", "tokenizers", "huggingface_hub"
ONNX_RUNTIMES = "onnxruntime", "onnxruntime-gpu"
HOPPER = 9  # the major compute capability of H100, H200 and H20
LAST_RTX_FOR_HOPPER = 1, 4
PROBE_TIMEOUT_S = 120
ONNX_RUNTIME_PROBE = "import onnxruntime as o; o.InferenceSession; print(o.__version__, *o.get_available_providers())"


@dataclass(frozen=True)
class Finding:
    """A warning is something that only makes it slower, or leaves a feature out. A fault stops it from working."""

    topic: str
    text: str
    status: Literal["ok", "absent", "warning", "fault"] = "ok"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    memory: str
    driver: str


def examine() -> Iterator[Finding]:
    yield Finding("cosyexport", f"{_version('cosyexport')}, Python {platform.python_version()}, {platform.platform()}")
    gpus = _gpus()
    yield from _hardware(gpus)
    essentials = [pytorch := _pytorch(bool(gpus)), _onnx_runtime(bool(gpus)), _required()]
    yield from essentials
    yield Finding("TensorRT", "not checked without PyTorch", "absent") if pytorch.status == "fault" else _tensorrt(gpus)
    yield _optional("Triton", "triton", "comes with a CUDA build of PyTorch, and speeds up the talker")
    program = shutil.which("trtllm-build")
    yield Finding("trtllm-build", program or "not on PATH; only talker-trtllm needs it", "ok" if program else "absent")
    yield from _extras()
    if all(finding.status != "fault" for finding in essentials):
        yield _automatic_backend()


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _pip(action: str, *arguments: str) -> str:
    """The command for this very environment, which has no pip if uv made it."""
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return shlex.join(["uv", "pip", action, "--python", sys.executable, *arguments])
    return shlex.join([sys.executable, "-m", "pip", action, *(["-y"] if action == "uninstall" else []), *arguments])


def _run(command: list[str]) -> tuple[bool, str]:
    """Whether it worked, and its output or else the last line of its complaint."""
    try:
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=PROBE_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    complaint = done.stderr.strip().rpartition("\n")[2] or f"it crashed with status {done.returncode}"
    return (False, complaint) if done.returncode else (True, done.stdout.strip())


def _gpus() -> list[Gpu]:
    worked, table = _run(
        ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"]
    )
    rows = [line.rsplit(", ", 3) for line in table.splitlines()] if worked else []
    return [Gpu(*row) for row in rows if len(row) == 4] or _gpus_from_pytorch()


def _gpus_from_pytorch() -> list[Gpu]:
    """A container may have the driver's library and not its tools."""
    try:
        import torch

        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except Exception:  # PyTorch's own finding says why
        return []
    return [Gpu(c.name, f"{c.major}.{c.minor}", f"{c.total_memory >> 20} MiB", "version unknown") for c in cards]


def _hardware(gpus: list[Gpu]) -> Iterator[Finding]:
    if not gpus:
        yield Finding("Driver", "no NVIDIA driver or GPU was found (in a container, pass --gpus all)", "absent")
        return
    yield Finding("Driver", gpus[0].driver)
    for gpu in gpus:
        yield Finding("GPU", f"{gpu.name}, compute capability {gpu.capability}, {gpu.memory}")


def _pytorch(has_gpu: bool) -> Finding:
    try:
        import torch

        about = f"{torch.__version__}, built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'the CPU'}"
        usable = torch.cuda.is_available()
    except Exception as error:  # a broken native library raises anything
        repair = _pip("install", "--force-reinstall", "torch")
        return Finding("PyTorch", f"does not load ({error}). Repair it: {repair}", "fault")
    if has_gpu and not usable:
        remedy = "Install a CUDA build that the driver supports, and check CUDA_VISIBLE_DEVICES"
        return Finding("PyTorch", f"{about}: it cannot use the GPU. {remedy}.", "warning")
    return Finding("PyTorch", about)


def _onnx_runtime(has_gpu: bool) -> Finding:
    """The two packages share one folder: each overwrites the other, and removing either breaks the one that stays."""
    installed = [name for name in ONNX_RUNTIMES if _version(name)]
    wanted = "onnxruntime-gpu" if installed == ["onnxruntime-gpu"] or (has_gpu and installed[1:]) else "onnxruntime"
    repair = f"Repair it: {_pip('uninstall', *ONNX_RUNTIMES)} && {_pip('install', wanted)}"
    if installed[1:]:
        both = " and ".join(f"{name} {_version(name)}" for name in installed)
        return Finding("ONNX Runtime", f"{both} are both installed, and overwrite each other. {repair}", "fault")
    worked, answer = _run([sys.executable, "-P", "-c", ONNX_RUNTIME_PROBE])  # apart, as a broken one may crash
    if not worked:
        return Finding("ONNX Runtime", f"does not load ({answer}). {repair}", "fault")
    version, *providers = answer.splitlines()[-1].split()
    return Finding("ONNX Runtime", f"{version}, {'with' if 'CUDAExecutionProvider' in providers else 'without'} CUDA")


def _required() -> Finding:
    for name in REQUIRED:
        try:
            importlib.import_module(name)
        except Exception as error:
            repair = _pip("install", "--force-reinstall", "--no-deps", name)
            return Finding("Libraries", f"{name} does not load ({error}). Repair it: {repair}", "fault")
    return Finding("Libraries", ", ".join(f"{name} {_version(name)}" for name in REQUIRED))


def _tensorrt(gpus: list[Gpu]) -> Finding:
    from cosyexport.engines.tensorrt import build as trt_build

    if trt_build.installed_package() is None:
        text = "not installed. For engines, install the extra `tensorrt` or `rtx`."
        return Finding("TensorRT", text, "warning" if gpus else "absent")
    try:
        library = trt_build.library_name()
    except Exception as error:
        return Finding("TensorRT", str(error), "fault" if gpus else "warning")
    version = tuple(map(int, re.findall(r"\d+", library)[:2]))
    hoppers = [gpu.name for gpu in gpus if gpu.capability.startswith(f"{HOPPER}.")]
    if hoppers and trt_build.is_rtx() and version > LAST_RTX_FOR_HOPPER:
        remedy = f"Install the extra `tensorrt`, or go back to 1.4: {_pip('install', 'tensorrt-rtx==1.4.*')}"
        status: Literal["fault", "warning"] = "fault" if len(hoppers) == len(gpus) else "warning"
        return Finding("TensorRT", f"{library} refuses Hopper cards such as the {hoppers[0]}. {remedy}", status)
    return Finding("TensorRT", library)


def _optional(topic: str, distribution: str, purpose: str) -> Finding:
    version = _version(distribution)
    return Finding(topic, version) if version else Finding(topic, f"not installed; it {purpose}", "absent")


def _extras() -> Iterator[Finding]:
    """From this package's own metadata. The back ends have their own findings."""
    extras: dict[str, list[str]] = {}
    for requirement in (metadata.requires("cosyexport") if _version("cosyexport") else None) or ():
        if match := re.match(r"([\w.-]+).*extra == .([\w-]+)", requirement):
            extras.setdefault(match[2], []).append(match[1])
    for extra in sorted(extras.keys() - {"dev", "tensorrt", "tensorrt-cu12", "rtx", "rtx-cu12", "onnxruntime-gpu"}):
        if missing := [name for name in extras[extra] if not _version(name)]:
            yield Finding(f"Extra {extra}", f"lacks {', '.join(missing)}", "absent")
        else:
            yield Finding(f"Extra {extra}", ", ".join(f"{name} {_version(name)}" for name in extras[extra]))


def _automatic_backend() -> Finding:
    try:
        from cosyexport.engines.backends import available_backends

        return Finding("Back end", f"`auto` takes {available_backends()[0]}")
    except Exception as error:
        return Finding("Back end", f"`auto` cannot choose: {error}", "fault")
