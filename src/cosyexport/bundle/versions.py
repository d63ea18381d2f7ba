"""The versions of the packages that make a bundle."""

from importlib import metadata

TOOLS = "cosyexport", "torch", "onnx", "onnxscript"


def tool_versions() -> dict[str, str]:
    versions = {}
    for name in TOOLS:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions
