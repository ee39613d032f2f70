"""Jobs that share a machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.sharing import PYTHONPATH, shared_machine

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
