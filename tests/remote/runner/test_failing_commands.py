"""Any program of a command that crashes fails the pass, and a failure says what to do."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpulab import GpulabError, compare, open_session
from gpulab.hosts.agent import Agent
from gpulab.hosts.local import LocalHost
from gpulab.remote.runner import background, control, logs
from gpulab.remote.runner.exit_codes import WATCHED
from gpulab.remote.runner.launcher import Launcher
from playbooks import flags, sweep
from playbooks.passes.output import first_error
from playbooks.profile import profile
from tests.support.machine import until
from tests.support.processes import is_running
from tests.support.projects import write
from tests.support.sessions import INVOKE, failure_of

PROGRAMS = {
    "crash.py": "raise MemoryError('CUDA out of memory')",
    "exit3.py": "raise SystemExit(3)",
    "segv.py": "import os; os.kill(os.getpid(), 11)",
    "probing.py": "import subprocess, sys; subprocess.run([sys.executable, 'crash.py'])",
    "slow.py": "import time; time.sleep(1); print('the end')",
    "exit1.py": "import sys; sys.exit(1)",
    "killed.py": "import os; os.kill(os.getpid(), 9)",
    "caught.py": "import sys\ntry: sys.exit(2)\nexcept SystemExit: pass",
    "abrupt.py": "import os; os._exit(0)",
    "again.py": "import os; os.execlp('true', 'true')",
    "killed.sh": "python3 killed.py | tee run.log",
    "exit1.sh": "python3 exit1.py | tee run.log",
    "probes.sh": "if python3 crash.py 2> /dev/null; then :; fi\npython3 caught.py",
    "run.sh": "python3 crash.py 2>&1 | tee run.log",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "project", PROGRAMS))


def run(command, passes="baseline"):
    return profile(flags.workload(None, command), flags.plan("local", None, passes), "out")


def job(folder, command):
    runs = [{"argv": ["sh", "-c", command]}]
    asked = {"runs": runs, "env": {}, "path_first": [], "gpus": [], "timeout_seconds": 60}
    return {"folder": str(folder), "job": asked}


@pytest.mark.parametrize(
    ("command", "naming"),
    [
        ("python3 crash.py 2>&1 | tee run.log", "crash.py` failed with exit code 1"),
        ("python3 exit3.py | cat | cat; echo done", "`python3 exit3.py` failed with exit code 3"),
        ("A=1 python3 -u exit3.py && echo ok\necho done", "`python3 exit3.py` failed"),
        ("python3 segv.py || true", "`python3 segv.py` was killed by signal 11"),
        ("python3 crash.py || true", "`crash.py` failed"),
        ("python3 exit3.py & wait", "`python3 exit3.py` failed"),
        ("python3 exit3.py & sleep 1", "`python3 exit3.py` failed"),
        pytest.param("(sleep 0.5; exit 4) &", "exit code 4", marks=pytest.mark.linux),
        ("no-such-program; true", "`no-such-program` failed with exit code 127"),
        ("sh run.sh", "`crash.py` failed"),
        ("sh killed.sh", "`killed.py` was killed"),
        ("sh exit1.sh", "`exit1.py` failed with exit code 1"),
        ("(python3 segv.py) 2>&1 | tee log", "segv.py` was killed"),
        ("for s in 1; do python3 exit3.py; done | tee log", "`python3 exit3.py` failed"),
        ("f() { python3 exit3.py; :; }; f; :", "`python3 exit3.py` failed"),
        ("python3 segv.py | tee log & wait", "segv.py` was killed"),
        ("mkdir .; sh -c 'exit 1'; echo done", "exit code 1"),
        ('cd . || exit 1; python3 exit3.py; echo "exit $?"', "`python3 exit3.py` failed"),
        ("pkill -x absent; python3 killed.py --kill_after 3 | cat", "killed by signal 9"),
    ],
)
def test_a_crash_that_the_shell_would_hide_fails_the_pass(command, naming):
    with pytest.raises(GpulabError, match=naming):
        run(command)

    assert open_session("out").manifest.state == "failed"
    with pytest.raises(GpulabError, match="no finished pass"):
        compare("out", "out")


@pytest.mark.parametrize(
    "command",
    [
        "yes | head -1 && test -e crash.py",
        "mkdir .; grep -q nothing crash.py; echo a | cat",
        "python3 exit3.py || echo handled",
        "python3 -c 'import absent' 2> /dev/null || true",
        "sleep 600 & sleep 0.5; kill $!; wait",  # bash can lose a signal that comes before exec
        "set -eu; true & wait $!; mkdir a && cd $_",
        "python3 probing.py",
        "python3 crash.py || true; python3 caught.py",
        "if python3 exit1.py; then :; else python3 abrupt.py; fi; python3 again.py",
        "sh probes.sh",
        "python3 -m http.server --help > /dev/null; python3 slow.py & kill -9 $!; wait",
    ],
)
def test_an_exit_code_that_is_no_crash_does_not(command):
    assert run(command)["passes"]["baseline"] == {"state": "exited", "problem": None}


def test_a_sweep_does_not_pick_the_variant_that_ran_out_of_memory():
    workload = flags.workload(None, "python3 $SCRIPT.py 2>&1 | tee run.log")
    request = sweep.Request(vary=["SCRIPT=slow,crash"], goals=["latency=100s"], out="out")

    result = sweep.run(workload, flags.plan("local", None, "baseline"), request)

    assert [row["state"] for row in result["rows"]] == ["ok", "out of memory"]
    assert result["goal"]["choice"] == 0


@pytest.mark.linux
@pytest.mark.parametrize("command", ["python3 slow.py &", "sh -c 'setsid python3 slow.py &'"])
def test_a_program_in_the_background_is_waited_for(command):
    summary = run(command)

    assert Path("out/baseline/output.log").read_text().endswith("the end\n")
    assert summary["steps"]["time_ns"] >= 10**9


@pytest.mark.linux
def test_one_that_does_not_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "PATIENCE_SECONDS", 0)
    launcher = Launcher(tmp_path, {**os.environ, WATCHED: str(tmp_path / ".control")}, [], None)
    endless = launcher.start(["sleep", "600"])

    try:
        with pytest.raises(GpulabError, match="left `sleep` running in the background"):
            list(background.wait(launcher, endless, 0))
    finally:
        endless.process.kill()


@pytest.mark.linux
def test_the_workload_ends_when_its_supervisor_is_killed(tmp_path):
    pids = tmp_path / "pids"
    command = (
        f"(setsid sleep 600 & echo $! >> {pids}); env -i sleep 600 & echo $! $$ >> {pids}; wait"
    )

    with ThreadPoolExecutor() as pool:
        status = pool.submit(
            Agent(LocalHost()).call, control.run, **job(tmp_path / "pass", command)
        )
        until(lambda: pids.exists() and len(pids.read_text().split()) == 3)
        os.kill(int((tmp_path / "pass/.alive").read_text()), signal.SIGKILL)

        assert status.result()["state"] == "lost"
    assert not any(map(is_running, pids.read_text().split()))


def test_a_flood_of_output_keeps_its_start_and_its_end():
    run("echo first; head -c 130000000 /dev/zero; echo last")

    log = Path("out/baseline/output.log").read_bytes()
    before, _, rest = log.partition(b"\n[gpulab left out ")
    count, _, after = rest.partition(b" bytes of output here]\n")
    assert (before[:6], after[-5:]) == (b"first\n", b"last\n")
    assert len(log) <= logs.MOST_BYTES
    assert len(before) + int(count) + len(after) == 130_000_011


@pytest.mark.linux
@pytest.mark.parametrize(
    ("small", "command"),
    [
        ("GPULAB_HOME", "head -c 20000000 /dev/zero"),
        ("GPULAB_HOME", "head -c 20000000 /dev/zero > ckpt.pt"),
        ("OUT", "head -c 20000000 /dev/zero"),
    ],
)
def test_a_full_disk_is_named_with_the_way_to_resume(tmp_path, small, command):
    disk = tmp_path / "small"
    disk.mkdir()
    env = {**os.environ, "OUT": str(tmp_path), small: str(disk)}
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', disk]
    words = ["profile", "--command", command, "--out", f"{env['OUT']}/out"]

    told = failure_of(
        subprocess.run([*mount, *INVOKE, *words], env=env, capture_output=True, text=True)
    )

    assert f"Error: The disk that holds {disk}" in told
    assert f"invoke profile --resume {env['OUT']}/out" in told


@pytest.mark.linux
def test_a_failure_under_the_profiler_alone_is_called_so_and_the_baseline_is_kept(
    plain_build, monkeypatch
):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    Path("t.py").write_text(
        "import atexit, os\nif 'CUDA_INJECTION64_PATH' in os.environ:\n"
        "    atexit.register(print, 'Failed to unload module\\n' * 50)\n"
        "    raise RuntimeError('CUDA_ERROR_LAUNCH_FAILED in jit_step')"
    )

    with pytest.raises(GpulabError, match="failed only under gpulab's tracer") as failure:
        run("python3 t.py", "baseline,trace")

    assert "CUDA_ERROR_LAUNCH_FAILED in jit_step" in failure.value.evidence
    assert failure.value.evidence.count("Failed to unload") == 1
    summary = open_session("out").summary
    assert (summary["steps"]["timed_by"], summary["passes"]["baseline"]["problem"]) == (
        "baseline",
        None,
    )
    assert "failed only under" in Path("out/report.html").read_text().replace("&#39;", "'")


def test_the_first_traceback_is_shown_with_the_last_error():
    def traceback(error):
        return f'Traceback (most recent call last):\n  File "t.py", line 1\n{error}\n'

    Path("log").write_text(
        "step\n" + traceback("KeyError: 1") + "noise\n" * 50 + traceback("Last: 2")
    )

    assert first_error(Path("log")) == traceback("KeyError: 1") + "...\nLast: 2"


@pytest.mark.linux
def test_a_pass_shows_its_steps_without_a_terminal(plain_build, monkeypatch, capsys):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("gpulab.progress.TICK_SECONDS", 0.1)
    Path("t.py").write_text(
        "import cuda, time\nwhile 1: cuda.push('step'); time.sleep(0.5); cuda.pop()"
    )
    workload = flags.workload(None, "python3 t.py")
    flags.add_steps(workload, "3")

    profile(workload, flags.plan("local", None, "baseline"), "out")

    assert re.search(r"s: step \d of 4", capsys.readouterr().err)


@pytest.mark.linux
def test_a_worker_that_took_steps_and_crashed_fails_the_pass(plain_build, monkeypatch):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    Path("crash.py").write_text("import cuda; cuda.push('step'); cuda.pop(); 1 / 0")

    with pytest.raises(GpulabError, match=r"`crash\.py` failed"):
        run("python3 probing.py")
