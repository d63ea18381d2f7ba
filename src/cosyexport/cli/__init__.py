"""The command line. It parses and prints; each command imports the library only when it runs, so --help is quick."""

from cosyexport.cli import benchmarking, evaluating, exporting, inspecting, serving, sharing, speaking  # noqa: F401 (each adds its commands)
from cosyexport.cli.group import main

__all__ = ["main"]
