"""`install`."""

from __future__ import annotations

from pathlib import Path

import click

from cosyexport.cli.group import PATH, main


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--into", type=PATH, required=True, metavar="MODEL_DIR", help="The checkpoint's folder.")
def install(bundle: Path, into: Path) -> None:
    """Put the estimator and the vLLM talker where the original, vllm-omni and sglang-omni look for them.

    What they replace, and engines built from it, stay in the folder under other names.
    """
    from cosyexport.artifacts.contents import Contents
    from cosyexport.commands.install import install_bundle

    done = install_bundle(Contents.open(bundle), into)
    for name, kept in done.kept.items():
        click.echo(f"Set aside  {name}, as {kept}")
    for name in done.installed:
        click.echo(f"Installed  {name}")
    for name in done.unchanged:
        click.echo(f"Up to date {name}")
