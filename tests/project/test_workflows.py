import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cosyexport.cli import main

ROOT = Path(__file__).parents[2]
WORKFLOWS = ".github/workflows/ci.yml", "examples/parity.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_actionlint(workflow):
    result = subprocess.run(["actionlint", workflow], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_example_uses_options_that_exist():
    calls = re.findall(r"run: cosyexport (\w+) (.*)", (ROOT / WORKFLOWS[1]).read_text(encoding="utf-8"))
    assert [name for name, _ in calls] == ["all", "verify"]
    for name, arguments in calls:
        known = {option for parameter in main.commands[name].params for option in parameter.opts}
        assert set(re.findall(r" (--?[\w-]+)", arguments)) <= known


def test_the_example_installs_into_an_empty_environment():
    """A self-hosted runner keeps its packages, and pip skips a new commit whose version number is the same."""
    steps = yaml.safe_load((ROOT / WORKFLOWS[1]).read_text(encoding="utf-8"))["jobs"]["parity"]["steps"]
    script = next(step["run"] for step in steps if "pip" in step.get("run", ""))
    environment = re.escape(re.search(r'venv --clear "(.+)"', script)[1])
    assert re.search(rf'"{environment}/bin/pip" install', script)
    assert re.search(rf'echo "{environment}/bin" >> "\$GITHUB_PATH"', script)
