#!/usr/bin/env python3
"""Write docs/commands.md from the commands' own help. Run it after changing a command or an option."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

from cosyexport.cli import main

PAGE = Path(__file__).parents[1] / "docs/commands.md"
MARKUP = re.compile(r"[\\*|]|<(?!=)")
NOTICE = "<!-- Written by scripts/document_commands.py. Change the command's help, not this page. -->"


def render() -> str:
    root = click.Context(main, info_name="cosyexport", **main.context_settings)
    commands = dict(sorted(main.commands.items()))
    summaries = [f"| [`{name}`](#{name}) | {prose(command.short_help)} |" for name, command in commands.items()]
    blocks = ["# Commands", NOTICE, *describe(root), "\n".join(["| Command | What it does |", "|---|---|", *summaries])]
    for name, command in commands.items():
        blocks += [f"## {name}", *describe(click.Context(command, root, info_name=name))]
    return "\n\n".join(blocks) + "\n"


def describe(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from map(prose, inspect.cleandoc(command.help or "").split("\n\n"))
    options = (parameter for parameter in command.params if isinstance(parameter, click.Option))
    records = filter(None, (option.get_help_record(context) for option in options))
    if rows := [f"| {code(flags)} | {prose(meaning)} |" for flags, meaning in records]:
        yield "\n".join(["| Option | Meaning |", "|---|---|", *rows])


def code(text: str) -> str:
    return "`" + text.replace("|", "\\|") + "`"  # a bare bar would end the table's cell


def prose(text: str) -> str:
    """Help is plain text, except that backticks mark code."""
    parts = " ".join(text.split()).split("`")
    return "".join(code(part) if index % 2 else MARKUP.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
