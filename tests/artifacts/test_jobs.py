"""Jobs side by side, in real processes."""

import multiprocessing
import os
import shlex
import signal
import time
from functools import partial

import pytest
from faulty import crash_at_first
from user_commands import copy_bundle

from cosyexport import CosyExportError
from cosyexport.artifacts.contents import Contents
from cosyexport.bundle.store import Bundle
from cosyexport.jobs import Job, run_jobs, workers_started_ahead


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setenv("COSYEXPORT_JOBS", "2")


def test_jobs_in_processes_give_their_results_in_order(two_workers, fp32_bundle):
    jobs = [
        Job("first", partial(Contents.gigabytes, Contents.open(fp32_bundle), "llm")),
        Job("second", partial(abs, -3)),
    ]
    with workers_started_ahead():
        assert run_jobs(jobs) == [job.call() for job in jobs]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", ["0", "1", "3"])
def test_a_job_gets_the_results_of_those_it_needs(monkeypatch, workers):
    monkeypatch.setenv("COSYEXPORT_JOBS", workers)
    base, exponent = Job("base", partial(abs, -2)), Job("exponent", partial(abs, -5))
    assert run_jobs([exponent, base, Job("power", pow, needs=[base, exponent])]) == [5, 2, 32]


def test_jobs_that_would_not_fit_the_machine_together_take_turns(two_workers, monkeypatch, tmp_path):
    monkeypatch.setattr("cosyexport.jobs.MEMORY_SHARE", 1e-3)
    slow = Job("slow", partial(os.system, f"sleep 2; touch {shlex.quote(str(tmp_path / 'done'))}"))
    assert run_jobs([slow, Job("look", (tmp_path / "done").exists)]) == [0, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [(partial(Bundle.open, "nowhere"), "not a bundle"), (partial(signal.raise_signal, signal.SIGKILL), "Bad died")],
)
def test_a_failing_job_stops_the_others(two_workers, call, message):
    began = time.monotonic()
    with pytest.raises(CosyExportError, match=message):
        run_jobs([Job("Slow", partial(time.sleep, 300)), Job("Bad", call)])
    assert time.monotonic() - began < 200


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_job_that_crashes_once_is_run_again_and_frees_its_bundle(
    workers, fp32_bundle, tmp_path, caplog, capfd, monkeypatch
):
    monkeypatch.setenv("COSYEXPORT_JOBS", workers)
    root = copy_bundle(fp32_bundle, tmp_path / "bundle")
    shaky = Job("Shaky", partial(crash_at_first, root, tmp_path / "tries", 1, signal.SIGABRT))
    assert run_jobs([shaky, Job("next", abs, needs=[shaky])]) == [2, 2]
    assert "Shaky crashed (signal 6" in caplog.text and "in crash_at_first" in capfd.readouterr().err
    (bundle := Bundle.open(root)).check()
    assert bundle.listed("notes") == ["notes/2.txt"]


def test_a_second_crash_ends_the_work_and_is_not_blamed_on_memory(two_workers, fp32_bundle, tmp_path):
    root = copy_bundle(fp32_bundle, tmp_path / "bundle")
    shaky = Job("Shaky", partial(crash_at_first, root, tmp_path / "tries", 9, signal.SIGSEGV))
    with pytest.raises(CosyExportError, match=r"Shaky crashed again \(signal 11") as raised:
        run_jobs([shaky, Job("next", abs, needs=[shaky])])
    assert "memory" not in str(raised.value) and (tmp_path / "tries").read_text() == ".."


def test_an_optional_job_that_dies_ends_no_other(monkeypatch):
    monkeypatch.setenv("COSYEXPORT_JOBS", "1")
    killed = Job("Extra", partial(signal.raise_signal, signal.SIGKILL), optional=True)
    fault, result = run_jobs([killed, Job("next", partial(abs, -3))])
    assert "Extra died" in str(fault) and result == 3
