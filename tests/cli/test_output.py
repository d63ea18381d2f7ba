"""What every command shares: its summary in `--help`, and its progress."""

import io
import logging
import sys

import pytest
from click.testing import CliRunner

from cosyexport.cli import main
from cosyexport.progress import bar


@pytest.mark.parametrize("width", [50, 80])
def test_help_shows_each_summary_whole(width):
    shown = "".join(CliRunner().invoke(main, ["--help"], terminal_width=width).output.split())
    for name, command in main.commands.items():
        sentence = " ".join(command.help.split()).split(". ")[0]
        assert name + sentence.replace(" ", "") in shown


@pytest.mark.parametrize("is_terminal", [True, False])
def test_bars_are_drawn_only_on_a_terminal(is_terminal, monkeypatch, caplog):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with caplog.at_level(logging.INFO, "cosyexport"):
        assert list(bar(range(3), "Counting")) == [0, 1, 2]
    assert ("Counting" in stream.getvalue()) == is_terminal
