"""Tables for the terminal and for Markdown, in which a user's text stays text."""

import html
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

MARKUP = re.compile(r"[\\`*_\[\]|~$#!@]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def printable(text: str) -> str:
    """One line with no control character, which XML cannot hold and a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def markdown_text(value: object) -> str:
    """One line of Markdown that renders as these characters."""
    line = " ".join(printable(str(value)).split())
    return html.escape(MARKUP.sub(r"\\\g<0>", line), quote=False)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[markdown_text(cell) for cell in row] for row in rows]
    return tabulate(cells, header, tablefmt="github", disable_numparse=True, stralign=None)
