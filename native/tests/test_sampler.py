"""The sampler, in each real interpreter."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from gpulab.analysis.sources import Sources
from gpulab.project import project_root
from tests import programs
from tests.support import sessions
from tests.support.native import TESTS, Build

pytestmark = pytest.mark.linux

PROGRAM = TESTS / "programs/sampled.py"


@pytest.fixture
def sample(plain_build, tmp_path):
    """Runs a scene, and gives its session and what it printed."""

    def run(scene, python=(sys.executable,), build=plain_build, **variables):
        settings = {"library": str(build.tracer), "folder": str(tmp_path), "gate": str(tmp_path)}
        env = {"GPULAB_SAMPLER": json.dumps(settings), "PYTHONPATH": project_root() / "workloads"}
        done = subprocess.run(
            [*python, "-B", PROGRAM, scene],
            env=os.environ | env | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return any(tmp_path.glob("trace-*")) and sessions.read(tmp_path), done.stdout

    return run


def python(version):
    return [programs.location(f"python{version}") / "bin/python"]


def times_by_function(session, column):
    """For each innermost function, its sampled time by a column."""
    found = {}
    for row in session.query("FROM samples JOIN frames ON frame = stack"):
        times = found.setdefault(row["function"].split(".")[-1], Counter())
        times[row[column]] += row["duration_ns"]
    return found


@pytest.mark.parametrize("version", programs.SUPPORTED_PYTHONS)
def test_sampled_stacks_equal_what_traceback_sees(sample, version):
    session, printed = sample("stacks", python(version))

    sources = Sources(session)
    sampled = [
        [[frame["file"], frame["function"].split(".")[-1], frame["line"]] for frame in outwards]
        for outwards in map(sources.outwards, sessions.column(session, "SELECT stack FROM samples"))
    ]
    for stack in json.loads(printed):
        assert stack in sampled


@pytest.mark.parametrize("version", [v for v in programs.SUPPORTED_PYTHONS if "t" not in v])
def test_each_thread_has_its_state(sample, version):
    session, _ = sample("states", python(version))

    states, holding = (times_by_function(session, column) for column in ("state", "holds_gil"))
    commonest = {function: times.most_common(1)[0][0] for function, times in states.items()}
    assert [commonest[name] for name in ("sleep", "read", "lock")] == ["sleep", "io", "blocked"]
    assert commonest["want_the_gil"] == "gil"
    assert commonest["hold_the_gil"] in ("running", "core")
    assert holding["hold_the_gil"][True] > holding["hold_the_gil"][False]
    assert holding["sleep"][True] < holding["sleep"][False]


def test_a_call_that_holds_the_gil_gets_its_share(sample):
    """A sampler that needed the GIL would give nearly all of it to the sleep."""
    session, printed = sample("shares")

    sampled = times_by_function(session, "state")
    for function, seconds in json.loads(printed).items():
        assert sampled[function].total() / 1e9 == pytest.approx(seconds, rel=0.3)


def test_a_thread_that_shares_its_core_is_seen_to_wait_for_it(sample):
    states = times_by_function(sample("crowded")[0], "state")["spin"]

    assert states["core"] > states["running"]


def test_a_forked_worker_is_sampled_though_it_is_killed(sample):
    session, printed = sample("forked")

    in_worker = "FROM samples JOIN processes USING (process) JOIN frames ON frame = stack"
    assert sessions.column(session, f"SELECT DISTINCT pid {in_worker} WHERE function = 'spin'") == [
        int(printed)
    ]


def test_an_unknown_interpreter_runs_on_and_says_why_it_has_no_samples(sample, tmp_path):
    session, printed = sample("shares", python("3.9"))

    assert printed and not session
    assert "unsupported Python" in (tmp_path / "no-samples.txt").read_text()


def test_threads_and_code_that_come_and_go_do_no_harm_under_the_address_sanitizer(sample):
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    session, _ = sample(
        "churn",
        ["setarch", "--addr-no-randomize", sys.executable],
        Build.make("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
        LD_PRELOAD=runtime,
        ASAN_OPTIONS="detect_leaks=0",
        PYTHONMALLOC="malloc",
    )

    assert "made" in times_by_function(session, "state")
