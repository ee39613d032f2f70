"""`launch` and `capture`, on this machine and over SSH: the real tracer on a stand-in GPU."""

import contextlib
import shlex
import subprocess
import sys
import time

import pytest

from gpulab import open_session
from tests.support.forking import workload_python
from tests.support.sessions import INVOKE, column, failure_of, invoke, result_of

pytestmark = pytest.mark.linux

JOB = """
import os, time, cuda
cuda.init()
os.write(1, b"attached %d\\n" % cuda.calls_of("cuptiSubscribe"))
while not os.path.exists(STOP):
    for name in ("forward", "backward", "update"):
        cuda.launch(name, 2_000_000)
    cuda.sync(); time.sleep(0.01)
raise SystemExit(7)
"""
RANKS = "SELECT DISTINCT rank FROM kernels JOIN processes USING (process) ORDER BY 1"


@pytest.fixture
def gpu(plain_build, tmp_path, monkeypatch):
    variables = plain_build.host_variables(tmp_path / "home")
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return variables


@pytest.mark.parametrize("over_ssh", [False, True], ids=["here", "over ssh"])
def test_every_rank_is_captured_and_the_job_runs_on(gpu, tmp_path, request, over_ssh):
    host = "local"
    if over_ssh:
        server = request.getfixturevalue("server")
        server.stop()
        server.variables |= gpu
        host = server.start().target
    (tmp_path / "job.py").write_text(JOB.replace("STOP", repr(str(tmp_path / "stop"))))
    rank = shlex.join([sys.executable, str(tmp_path / "job.py")])
    command = f"RANK=0 {rank} & RANK=1 {rank}; status=$?; wait; exit $status"
    argv = [*INVOKE, "launch", f"--host={host}", "--name=train", f"--command={command}"]

    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            assert [job.stdout.readline() for _ in range(2)] == [b"attached 0\n"] * 2
            flags = [f"--host={host}", "--seconds=1", f"--out={tmp_path / 'out'}", "--json"]
            summary = result_of(invoke("capture", "train", *flags))
            assert job.poll() is None
        finally:
            (tmp_path / "stop").touch()

    assert job.returncode == 7
    assert (summary["steps"]["basis"], summary["steps"]["kernels"]) == ("step", 3)
    assert summary["top_lines"] and summary["tracing"]["lost_records"] == 0
    assert summary["tracing"]["captured_share"] == 1
    assert column(open_session(tmp_path / "out"), RANKS) == [0, 1]


def test_every_rank_under_torchrun_is_captured(gpu, tmp_path):
    (tmp_path / "job.py").write_text(JOB.replace("STOP", repr(str(tmp_path / "stop"))))
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    argv = [*INVOKE, "launch", f"--command={workload_python()} {torchrun} {tmp_path / 'job.py'}"]

    with subprocess.Popen(argv, stdout=subprocess.PIPE) as job:
        try:
            # Ranks may wait for each other, so each has attached as it started.
            assert [job.stdout.readline() for _ in range(2)] == [b"attached 1\n"] * 2
            result_of(
                invoke("capture", "job", "--seconds=1", f"--out={tmp_path / 'out'}", "--json")
            )
            assert job.poll() is None
        finally:
            (tmp_path / "stop").touch()

    assert column(open_session(tmp_path / "out"), RANKS) == [0, 1]


@contextlib.contextmanager
def running(folder, kernel):
    source = JOB.replace("STOP", "''").replace("forward", kernel)
    (folder / "job.py").write_text(source)
    argv = [*INVOKE, "launch", f"--command={shlex.join([sys.executable, str(folder / 'job.py')])}"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            yield
        finally:
            job.kill()


def test_of_jobs_with_one_name_the_newest_that_still_runs_is_captured(gpu, tmp_path):
    def capture(out):
        done = invoke("capture", "job", "--seconds=1", f"--out={out}")
        names = column(open_session(out), "SELECT DISTINCT name FROM kernels WHERE name LIKE 'of%'")
        return names, "2 jobs of this name" in done.stderr

    with running(tmp_path, "of the first"):
        with running(tmp_path, "of the second"):
            assert capture(tmp_path / "both") == (["of the second"], True)
        assert capture(tmp_path / "one") == (["of the first"], False)


def test_a_second_capture_leaves_the_first_alone(gpu, tmp_path):
    argv = [*INVOKE, "capture", "job", "--seconds=600", f"--out={tmp_path / 'out'}"]

    with running(tmp_path, "forward"), subprocess.Popen(argv) as first:
        try:
            while not list(gpu["GPULAB_HOME"].glob("launched/job/*-requested-*")):
                assert first.poll() is None
                time.sleep(0.1)
            refusal = failure_of(invoke("capture", "job", "--seconds=1"))
        finally:
            first.kill()

    assert "Another capture of this program is under way" in refusal
    (request,) = gpu["GPULAB_HOME"].glob("launched/job/request-*")
    assert int(request.read_text()) / 1000 > time.time() + 300


def test_a_signal_reaches_the_job_itself(gpu):
    job = (
        "import signal, sys; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); input()"
    )
    argv = [*INVOKE, "launch", f"--command=cd / && {shlex.join([sys.executable, '-c', job])}"]

    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launched:
        launched.stdout.readline()
        launched.terminate()

        assert launched.wait() == 9


def test_a_script_gets_the_variables_and_capture_says_what_it_waits_for(gpu):
    printed = invoke("launch", "--name=train").stdout

    assert printed.startswith("export CUDA_INJECTION64_PATH=")
    assert "has not started CUDA yet" in failure_of(invoke("capture", "train"))
    assert "Did you mean train?" in failure_of(invoke("capture", "trian"))
    assert "cannot be a name" in failure_of(invoke("launch", "--name=../up"))


@pytest.mark.parametrize("command", ["", " "])
def test_an_empty_command_does_not_pass_for_a_job_that_succeeded(gpu, command):
    assert "--command is empty" in failure_of(invoke("launch", "--command", command))
