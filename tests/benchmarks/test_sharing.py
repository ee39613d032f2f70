"""Jobs that share a machine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from benchmarks.sharing import PYTHONPATH, shared_machine

pytestmark = pytest.mark.linux

WAITING = "print(flush=True); input()"
ASKING = f"import bench_quiet; bench_quiet.begin(); {WAITING}"
PIPES = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)


def is_paused(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def start(machine, job, program):
    return machine.start(job, [sys.executable, "-c", program], {"PYTHONPATH": PYTHONPATH}, **PIPES)


def test_only_other_jobs_are_paused_and_they_go_on_if_the_one_that_asked_is_killed(tmp_path):
    with shared_machine(tmp_path) as machine:
        waiting = [start(machine, job, WAITING) for job in ("other", "timed")]
        waiting.append(subprocess.Popen([sys.executable, "-c", WAITING], **PIPES))
        for process in waiting:
            process.stdout.readline()
        with start(machine, "timed", ASKING) as asking:
            asking.stdout.readline()
            paused = list(map(is_paused, waiting))
            asking.kill()
        for process in waiting:
            process.communicate(b"\n", timeout=20)

    assert paused == [True, False, False]
    assert machine.figures()["timed_while_others_ran"] == "none"


def test_a_job_that_outlasts_the_pause_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.sharing.LONGEST_QUIET_SECONDS", 2)
    with shared_machine(tmp_path) as machine, start(machine, "slow", ASKING) as asking:
        asking.stdout.readline()
        start(machine, "other", "pass").communicate(timeout=20)  # starts once the pause is over
        asking.kill()

    assert machine.figures()["timed_while_others_ran"] == "slow"


def test_no_job_starts_while_another_is_timed(tmp_path):
    with shared_machine(tmp_path) as machine, ThreadPoolExecutor() as pool:
        with start(machine, "timed", ASKING) as asking:
            asking.stdout.readline()
            newcomer = pool.submit(start, machine, "new", WAITING)
            started_meanwhile = wait([newcomer], timeout=0.5).done
            asking.kill()
        printed, _ = newcomer.result(timeout=20).communicate(b"\n", timeout=20)

    assert not started_meanwhile and printed == b"\n"
