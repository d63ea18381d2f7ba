"""`cosyexport` is not our name on any package index, so nothing may tell a user to install it by that name."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
BY_NAME = re.compile(r"(?<![/\w])cosyexport\[[^\]]*\](?! @)|pip install (?:-\S+ )*['\"]?cosyexport\b(?![\[ ][^\n]*@)")


def texts(*patterns):
    return {path: path.read_text(encoding="utf-8") for pattern in patterns for path in ROOT.glob(pattern)}


def test_nothing_advises_installing_the_project_by_name():
    assert BY_NAME.search("pip install 'cosyexport[eval]'") and BY_NAME.search("pip install -U cosyexport")
    found = texts("src/**/*.py", "src/**/*.jinja", "docs/*.md", "examples/*.*", "README.md")
    assert len(found) > 100
    assert [path.name for path, text in found.items() if BY_NAME.search(text)] == []


def test_every_extra_that_is_advised_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    advised = set(re.findall(r"install_advice\(\W([\w-]+)\W\)", "".join(texts("src/**/*.py").values())))
    assert advised and advised <= extras.keys()
