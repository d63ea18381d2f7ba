import shutil
import subprocess
from pathlib import Path

import pytest
from user_commands import parse

ROOT = Path(__file__).parents[2]
FIGURES = ROOT / "benchmarks"


def test_the_demo_installs_no_extras_and_uses_commands_and_options_that_exist(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "cosyexport"):
        program = tmp_path / ".venv/bin" / name
        program.write_text(f'#!/bin/sh\nprintf "%s|" "$@" >>{name}.calls\necho >>{name}.calls\n')
        program.chmod(0o755)
    subprocess.run([tmp_path / "scripts/demo"], env={"PATH": "/usr/bin:/bin"}, check=True)
    assert (tmp_path / "python.calls").read_text().endswith("--editable|.|\n")
    export, speak = (call.split("|")[:-1] for call in (tmp_path / "cosyexport.calls").read_text().splitlines())
    parse(*export)
    parse(*speak)
    assert export[-1] == speak[1] and speak[-1] == "hello.wav"


def test_pip_runs_only_when_the_project_has_changed_or_it_failed(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".venv/lib/python3/site-packages/torch").mkdir(parents=True)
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


def run_gpu_script(folder, failing, *parts):
    """With programs that only record their arguments, and fail where those hold `failing`."""
    (folder / "bin").mkdir()
    for name in ("cosyexport", "python", "cp"):
        program = folder / "bin" / name
        program.write_text(
            f'#!/bin/sh\necho "{name} $*" >>"{folder}/calls"\n'
            f'case "$*" in *"{failing}"*) exit 1;;\n'
            "serve*) exec sleep 600;; *socket*) echo 8000;; esac\n"
        )
        program.chmod(0o755)
    environment = {"PATH": f"{folder / 'bin'}:/usr/bin:/bin"}
    (folder / "calls").touch()
    done = subprocess.run([ROOT / "scripts/test-gpu", "out", *parts], cwd=folder, env=environment, capture_output=True)
    return done.returncode, (folder / "calls").read_text().splitlines()


def test_the_gpu_script_uses_commands_and_options_that_exist(tmp_path):
    status, calls = run_gpu_script(tmp_path, failing="nothing")
    commands = [call.split()[1:] for call in calls if call.startswith("cosyexport")]
    assert status == 0 and {"demo-model", "all", "bench"} <= {name for name, *_ in commands}
    for command in commands:
        parse(*command)
    assert all((ROOT / word).exists() for call in calls for word in call.split() if word.startswith("tests/"))


@pytest.mark.parametrize(
    ("failing", "test_runs", "benchmarks"),
    [("torch.cuda", 0, 0), ("-o full", 6, 2), ("-al full", 8, 7), ("--url", 8, 6), ("--hot", 7, 7), ("pytest", 8, 7)],
)
def test_a_failure_fails_the_gpu_script_and_stops_only_the_steps_that_need_it(tmp_path, failing, test_runs, benchmarks):
    status, calls = run_gpu_script(tmp_path, failing)
    assert status != 0
    assert sum("pytest" in call for call in calls) == test_runs
    assert sum("cosyexport bench" in call for call in calls) == benchmarks


def test_the_gpu_script_times_every_published_file_after_all_else_has_ended(tmp_path):
    _, calls = run_gpu_script(tmp_path, "nothing")
    first = next(place for place, call in enumerate(calls) if "cosyexport bench" in call)
    assert not any("pytest" in call or "--only runtime" in call for call in calls[first:])
    written, published = ({file.name for file in folder.glob("*.json")} for folder in (tmp_path / "out/logs", FIGURES))
    assert written == published


def test_the_gpu_script_runs_only_the_parts_that_are_named(tmp_path):
    status, calls = run_gpu_script(tmp_path, "nothing", "optimized")
    commands = [call.split()[1:3] for call in calls if call.startswith("cosyexport")]
    assert status == 0
    assert commands == [["demo-model", "optimized-model"], ["all", "optimized-model"], ["bench", "optimized"]]


def test_the_gpu_script_refuses_an_unknown_part(tmp_path):
    assert run_gpu_script(tmp_path, "nothing", "full", "fast") == (2, [])
