"""Jobs that share a machine, and the figures of contenders that take turns on one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.sharing import PYTHONPATH, shared_machine
from benchmarks.turns import Turns

ASKING = "import bench_quiet; bench_quiet.begin(); print(flush=True); input()"


def is_paused(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@pytest.mark.linux
def test_only_other_jobs_are_paused_and_they_go_on_if_the_one_that_asked_is_killed(tmp_path):
    def start(program, variables):
        env = os.environ | variables | {"PYTHONPATH": PYTHONPATH}
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", program], env=env, **pipes)

    with shared_machine(tmp_path) as machine:
        jobs = (machine.variables("other"), machine.variables("timed"), {})
        waiting = [start("print(flush=True); input()", variables) for variables in jobs]
        for process in waiting:
            process.stdout.readline()
        with start(ASKING, machine.variables("timed")) as asking:
            asking.stdout.readline()
            paused = list(map(is_paused, waiting))
            asking.kill()
        for process in waiting:
            process.communicate(b"\n", timeout=20)

    assert paused == [True, False, False]


def test_an_interval_is_as_wide_as_the_processes_differ():
    def ratio(spread):
        times = {"ours": [[110 - spread] * 3, [110 + spread] * 3], "floor": [[100] * 3] * 2}
        return Turns(times, 0).ratio("ours", "floor")

    assert ratio(0) == [1.1, 1.1, 1.1]
    assert ratio(5)[0] < 1 < 1.2 < ratio(5)[2]
