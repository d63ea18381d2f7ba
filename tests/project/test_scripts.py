import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_pip_runs_only_when_the_project_has_changed_or_it_failed(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$2"\n! grep -q broken pyproject.toml\n')
    python.chmod(0o755)

    def modules_run(project):
        (tmp_path / "pyproject.toml").write_text(project)
        done = subprocess.run(
            [tmp_path / "scripts/test"], env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True
        )
        return done.stdout.split()

    assert modules_run("first") == ["pip", "pytest"]
    assert modules_run("first") == ["pytest"]
    assert modules_run("broken") == modules_run("broken") == ["pip"]
    assert modules_run("second") == ["pip", "pytest"]
