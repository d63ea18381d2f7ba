"""The manual's links lead somewhere, and its commands exist."""

import itertools
import re
import runpy
import shlex
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from user_commands import parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link or image that stays in the project."""
    for child in (child for token in tokens(page) for child in token.children or ()):
        address = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "other:")
        if not address.scheme:
            yield (page.parent / unquote(address.path or page.name)).resolve(), unquote(address.fragment)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = (text for opening, text in itertools.pairwise(tokens(page)) if opening.type == "heading_open")
    titles = ("".join(child.content for child in heading.children) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


@each_page
def test_examples_use_commands_and_options_that_exist(page):
    scripts = "".join(token.content for token in tokens(page) if token.type == "fence" and token.info == "sh")
    for line in re.findall(r"\bcosyexport +([a-z].*)", scripts.replace("\\\n", " ")):
        parse(*itertools.takewhile(lambda word: word not in ("|", "&&"), shlex.split(line, comments=True)))


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/document_commands.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "Run scripts/document_commands.py"
