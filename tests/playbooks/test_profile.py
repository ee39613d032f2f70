"""invoke profile on this machine."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from invoke import Program

from gpulab import GpulabError, open_session
from gpulab.analysis import sources
from gpulab.hosts.local import LocalHost
from gpulab.report.terminal import print_summary
from gpulab.session.folder import create_folder
from gpulab.session.manifest import Manifest, Pass, Workload
from playbooks import flags
from playbooks import profile as playbook
from playbooks.passes.outcome import require_success
from tests.support.processes import is_running
from tests.support.projects import write
from tests.support.sessions import INVOKE, failure_of, invoke, result_of
from tests.support.stories import story

TRAINING = """
import time, cuda
cuda.init()
for step in range(5):
    cuda.push(f"step {step}")
    for _ in range(4 if step else 9):
        cuda.launch("gemm", 1_000_000)
    cuda.sync()
    time.sleep(0.01)
    cuda.pop()
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def with_gpu(plain_build, monkeypatch):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    Path("train.py").write_text(TRAINING)


@pytest.fixture
def typed(monkeypatch, capsys):
    """A command line, in this process."""

    def run(*words):
        argv = ["invoke", *INVOKE[3:], *words]
        monkeypatch.setattr(sys, "argv", argv)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        status = 0
        try:
            Program().run(argv)
        except SystemExit as ending:
            status = ending.code
        return subprocess.CompletedProcess(argv, status, *capsys.readouterr())

    return run


@pytest.fixture
def profile(typed):
    return lambda command, *more: typed(
        "profile", "--command", command, "--out", "out [1]", "--json", *more
    )


@story
def traced(record, profile, with_gpu, plain_build, monkeypatch):
    """A GPU program, with no other flags."""
    monkeypatch.setenv("CUDA_INJECTION64_PATH", str(plain_build.tracer))  # not for the baseline

    record.summary = result_of(profile("python3 train.py"))
    record.folder = Path("out [1]").absolute()


@pytest.mark.linux
class TestAGpuProgram:
    def test_the_trace_has_its_gpu_and_every_kernel(self, traced):
        assert traced.summary["devices"][0]["name"] == "Stand-in GPU"
        assert traced.summary["kernels"] == {"count": 25, "total_ns": 25_000_000}

    def test_its_warm_steps_are_counted_and_timed_by_the_baseline(self, traced):
        steps = traced.summary["steps"]
        assert (steps["count"], steps["kernels"], steps["gpu_busy_ns"]) == (4, 4, 4_000_000)
        assert steps["timed_by"] == "baseline"

    def test_the_cost_of_tracing_is_measured_and_shown(self, traced, capsys):
        summary, steps = traced.summary, traced.summary["steps"]
        print_summary(summary)
        assert summary["tracing"]["slowdown"] == steps["profiled_time_ns"] / steps["time_ns"]
        assert re.search(r"x .*under gpulab's tracer", capsys.readouterr().out)

    def test_only_the_trace_pass_loads_cupti(self, traced):
        session = open_session(traced.folder)
        (cupti,) = session.query("SELECT cupti FROM processes")
        assert session.query("SELECT cupti FROM baseline.processes") == [{"cupti": None}]
        assert re.search(r"libcupti\.so\.13.*\d{6}", cupti["cupti"])

    def test_its_session_is_complete_with_the_summary_and_a_report(self, traced):
        session = open_session(traced.folder)
        assert session.summary == traced.summary
        assert session.manifest.state == "complete"
        assert "gemm" in (traced.folder / "report.html").read_text()


@pytest.mark.linux
def test_a_capture_with_no_kernels_fails_with_likely_causes(profile, with_gpu):
    message = failure_of(profile("echo nothing for the GPU"))

    assert "No GPU work was captured" in message
    assert "Likely causes" in message
    assert not Path("out [1]/report.html").exists()


@pytest.mark.linux
@pytest.mark.parametrize(
    ("variable", "naming"),
    [
        ("STANDIN_FAIL=cuptiSubscribe:39", "already uses CUPTI.*own profiler off"),
        ("GPULAB_CAPTURE=nvtx:typo", "'typo' was never entered.*whole run: --env GPULAB_CAPTURE"),
    ],
    ids=["another profiler", "a range that is never entered"],
)
def test_an_empty_trace_is_explained_and_the_workload_ran_on(profile, with_gpu, variable, naming):
    done = profile("python3 train.py && echo result", "--passes=trace", "--env", variable)

    assert re.search(naming, failure_of(done), re.DOTALL)
    assert Path("out [1]/trace/output.log").read_text().endswith("result\n")


@pytest.mark.linux
def test_passes_are_named_in_any_case_and_with_any_separator(profile, with_gpu):
    summary = result_of(profile("python3 train.py", "--passes=Baseline; TRACE"))

    assert (summary["tracing"]["pass"], summary["kernels"]["count"]) == ("trace", 25)
    assert open_session("out [1]").passes == ["trace", "baseline"]


@pytest.mark.linux
def test_two_sessions_take_turns_on_a_gpu(with_gpu, capsys):
    def session():
        workload = flags.workload(
            None, "mkdir held && until [ -e go ]; do sleep 0.1; done; rmdir held"
        )
        workload.in_place = True
        return playbook.profile(workload, flags.plan("local", None, "baseline"), None)

    with ThreadPoolExecutor() as pool:
        sessions = [pool.submit(session) for _ in range(2)]
        while "Waiting for another" not in capsys.readouterr().err:
            if any(each.done() for each in sessions):
                break
            time.sleep(0.05)
        Path("go").touch()

    assert len({each.result()["session"] for each in sessions}) == 2


@pytest.mark.linux
def test_the_tracer_is_built_once_and_a_missing_compiler_is_named(typed, plain_build, monkeypatch):
    built_at = plain_build.tracer.stat().st_mtime_ns

    assert result_of(typed("build", "--json"))["library"] == str(plain_build.tracer)
    assert plain_build.tracer.stat().st_mtime_ns == built_at
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert "apt install g++" in failure_of(typed("build"))


def test_without_a_gpu_or_marks_a_command_is_timed_whole_in_few_calls(profile, monkeypatch):
    verbs, run = [], LocalHost.run
    monkeypatch.setattr(LocalHost, "run", lambda *a: verbs.append(a[1][-1]) or run(*a))

    done = profile("true")

    summary = result_of(done)
    assert "Host: this machine" in done.stderr
    assert (summary["kind"], summary["steps"]["basis"]) == ("timing", "whole-process")
    assert verbs[1:] == ["gather", "installed", "redirect", "build", "run", "pack", "remove"]


def test_sessions_stay_out_of_git_and_the_users_own_files_do_not():
    subprocess.run(["git", "init", "--quiet"], check=True)
    create_folder(None, "python train.py").joinpath("report.html").touch()
    Path("sessions/theirs.py").touch()

    untracked = subprocess.check_output(["git", "status", "--short", "--untracked-files"])

    assert untracked == b"?? sessions/theirs.py\n"


def test_python_comes_first_on_the_path_and_gets_a_hook_that_the_analysis_knows(profile):
    show = 'import sys; print(sys.prefix); print(sys.modules["gpulab_hook.startup"].__file__)'
    result_of(profile(f"python -c '{show}'", "--python", sys.executable))

    prefix, hook = Path("out [1]/baseline/output.log").read_text().splitlines()
    assert prefix == sys.prefix
    assert sources.HOOK.search(hook)


def test_a_failing_workload_shows_its_last_lines_and_keeps_its_log(profile):
    done = profile("seq 100; echo '[red]out of memory' >&2; exit 7")

    assert "exit code 7" in failure_of(done)
    assert "[red]out of memory" in done.stderr
    assert json.loads(done.stdout)["error"]["evidence"].startswith("82\n")
    assert Path("out [1]/baseline/output.log").read_text().startswith("1\n2\n")
    assert open_session("out [1]").manifest.state == "failed"


@pytest.mark.parametrize(
    ("printed", "advice"),
    [
        ("Access to model org/big is restricted. You must have access", "org/big is gated"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "too large for this GPU"),
    ],
    ids=["gated", "too large"],
)
def test_a_commands_trouble_with_its_model_is_named(printed, advice):
    Path("output.log").write_text(printed)

    with pytest.raises(GpulabError, match=advice):
        require_success(
            "baseline",
            Manifest(workload=Workload(), passes={"baseline": Pass(exit_code=1)}),
            Path(),
        )


def test_the_time_limit_ends_the_workload_and_its_children(profile):
    done = profile("sleep 600 & echo $! > child; wait", "--timeout", "1s", "--in-place")

    assert "time limit" in failure_of(done)
    assert not is_running(int(Path("child").read_text()))


def test_odd_paths_and_an_ascii_terminal_need_neither_pulumi_nor_ssh(tmp_path):
    odd = {name: tmp_path / f"{name} é 100%p 'x'" for name in ("HOME", "TMPDIR", "GPULAB_HOME")}
    here = write(odd["HOME"], {"my côde/a.py": "", "dätä set/é": "read"})
    odd["TMPDIR"].mkdir()
    (here / "the pythön").symlink_to(sys.prefix)
    words = ["--sync=my côde", "--data=~/dätä set", "--python=the pythön/bin/python", "--out=ö ut"]
    env = os.environ | odd | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    command = 'python a.py && cat "$GPULAB_DATA"/é'

    done = invoke(
        "profile",
        "--command",
        command,
        *words,
        cwd=here,
        env=env | {"PYTHONPROFILEIMPORTTIME": "1"},
    )

    assert done.returncode == 0, done.stderr[-2000:]
    assert command.replace("é", "?") in done.stdout
    assert (here / "ö ut/baseline/output.log").read_text().endswith("read")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"pulumi", "fabric", "paramiko", "google.auth", "rattler", "ruamel"}


@pytest.mark.parametrize(
    ("words", "naming"),
    [
        ([], "either --model or --command"),
        (["--model=flan-t5", "--command=true"], "either --model or --command"),
        (["--model=flant5"], "Did you mean flan-t5?"),
        (["--model=flan-t5", "--weights=rnadom"], "Did you mean random?"),
        (["--model=flan-t5", "--steps=0"], "--steps"),
        (["--model=flan-t5", "--passes=trace"], "needs a GPU"),
        (["--model=flan-t5", "--passes=basline"], "Did you mean baseline?"),
        (["--model=flan-t5", "--python=/bin/true"], "not a Python interpreter"),
        (["--model=flan-t5", "--out=/usr"], "not an empty folder"),
        (["--model=flan-t5", "--dry"], "no dry run"),
        (["--command=true", "--data", "no such"], "'no such' does not exist"),
        (["--command=true", "--timeout=soon"], "not a length of time"),
        (["--command=true", "--host=me@127.0.0.1:port"], "not a host"),
        (["--command=true", "--host=me@127.0.0.1:99999"], "not a host"),
        (["--command=python", "--", "train.py"], "in one string"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_made(typed, words, naming):
    assert naming in failure_of(typed("profile", *words))
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("task", ["profile", "analyze"])
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_help_is_help(typed, task, flag):
    done = typed(task, flag)

    assert done.returncode == 0
    assert f"Example: invoke {task}" in done.stdout
