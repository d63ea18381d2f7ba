"""Run the command line as a user does."""

import os
import shutil
import subprocess
import sys

import click
from click.testing import CliRunner

from cosyexport.cli import main


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.stderr
    return result


def refused(*arguments, status=2, **options):
    """The one message of a command that fails."""
    message = run(*arguments, status=status, **options).stderr
    assert message.count("Error: ") == 1
    return message


def parse(name, *words):
    """Raises for a command or an option that does not exist. Nothing is run."""
    command = main.commands[name]
    command.make_parser(click.Context(command)).parse_args(list(words))


def start(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "cosyexport", *map(str, arguments)], **pipes, **options)


def copy_bundle(source, target):
    """Graphs and weights are linked, to be quick: replace those rather than write into them."""

    def copy(old, new):
        (os.link if os.path.getsize(old) > 10**7 and same_disk else shutil.copy2)(old, new)  # noqa: PTH202

    same_disk = source.stat().st_dev == target.parent.stat().st_dev
    return shutil.copytree(source, target, copy_function=copy)
