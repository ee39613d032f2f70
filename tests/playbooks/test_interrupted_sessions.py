"""Ctrl-C in `profile`: what it says still runs, what is kept, and how to go on."""

import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.errors import GpulabError, HostUnreachable
from gpulab.hosts.agent import Agent
from gpulab.hosts.local import LocalHost
from gpulab.remote.workspace import setup_command
from gpulab.session.manifest import Manifest, Plan, Pod, Workload
from playbooks import flags, profile
from playbooks.staging import consent
from tests.support.machine import until
from tests.support.processes import is_running
from tests.support.sessions import INVOKE, session_from

ENDLESS = "sleep 600 & echo $! > pid; mv pid child; echo started; wait"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def told_after_ctrl_c(command, host="local"):
    plan = flags.plan(host, None, "baseline")
    with pytest.raises(KeyboardInterrupt) as interrupt:
        profile.profile(Workload(command=command, in_place=True), plan, "my out")
    return "\n".join(interrupt.value.__notes__)


def press(*_arguments, **_options):
    raise KeyboardInterrupt


def instead_of(monkeypatch, **verbs):
    """Each is given the real call, to make or not."""
    real = LocalHost.run

    def run(host, argv, stdin, stdout, on_line):
        def call(on_line=on_line):
            return real(host, argv, stdin, stdout, on_line)

        return verbs.get(argv[-1], lambda call: call())(call)

    monkeypatch.setattr(LocalHost, "run", run)


@pytest.mark.parametrize(
    ("interruption", "times", "naming"),
    [(signal.SIGTERM, 1, "is no longer running"), (signal.SIGINT, 2, "may still run on this")],
)
def test_real_signals_end_the_workload_and_mark_the_session(interruption, times, naming):
    command = ENDLESS
    if times > 1:
        slow_to_end = "trap 'touch ending; until [ -e go ]; do sleep 0.1; done; exit' TERM"
        # The child may be signalled first, and the shell must not end with it.
        command = f"{slow_to_end}; {ENDLESS}; while :; do sleep 0.1; done"
    argv = [*INVOKE, "profile", "--out=out", "--in-place", "--command", command]
    with subprocess.Popen(argv, start_new_session=True, stderr=subprocess.PIPE, text=True) as task:
        for sign in ["child", "ending"][:times]:
            until(Path(sign).exists)
            os.killpg(task.pid, interruption)
        told = task.stderr.read()
    Path("go").touch()

    assert (task.returncode, "Traceback" in told) == (130, False)
    assert naming in told
    assert f"No pass is finished. Go on with: invoke profile --resume {Path.cwd()}/out" in told
    assert not is_running(int(Path("child").read_text()))
    assert open_session("out").manifest.state == "interrupted"


def test_before_the_first_pass_no_session_is_made(monkeypatch):
    instead_of(monkeypatch, installed=press)

    assert "had not started, and no session was made. What was" in told_after_ctrl_c("true")
    assert not Path("my out").exists()


@pytest.mark.linux
def test_a_signal_that_reaches_the_task_alone_ends_its_setup_too(tmp_path):
    workspace = {"root": str(tmp_path / "roots/1"), "name": "code", "data": [], "environments": []}
    workspace["snapshot"] = None
    nothing = {"env": {}, "data_variables": {}, "secrets": {}, "path_first": [], "versions": []}
    setup = f"cd {tmp_path}; {ENDLESS}"

    with pytest.raises(KeyboardInterrupt):
        Agent(LocalHost()).follow(
            press, setup_command.prepare, workspace=workspace, setup=setup, **nothing
        )

    until(lambda: not is_running(int(Path("child").read_text())))


@pytest.mark.linux
def test_over_ssh_the_workload_is_ended_and_its_log_comes_back(server, monkeypatch):
    monkeypatch.setattr("playbooks.passes.run_pass._telling_of_a_wait", lambda _: press)

    assert "is no longer running" in told_after_ctrl_c(ENDLESS, server.target)
    assert not is_running(int((server.home / "child").read_text()))
    assert Path("my out/baseline/output.log").read_text() == "started\n"


def test_a_host_that_is_lost_meanwhile_is_not_tried_again_and_a_command_ends_the_pass(monkeypatch):
    def lose(call):
        raise HostUnreachable("It is gone.", "")

    instead_of(monkeypatch, run=lambda call: call(press), stop=lose)

    told = told_after_ctrl_c(ENDLESS)

    child = int(Path("child").read_text())
    assert is_running(child)
    subprocess.run(re.search("This ends it there: (.*)", told)[1], shell=True, check=True)
    until(lambda: not is_running(child))


def test_while_fetching_or_analysing_no_run_is_lost(monkeypatch):
    with monkeypatch.context() as patch:
        instead_of(patch, pack=press)
        told = told_after_ctrl_c("echo run >> runs")
    assert "The workload has ended. The baseline pass's files are still on this machine" in told
    (stale := Path("my out/baseline/of an earlier attempt")).touch()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as interrupt:
        patch.setattr(profile, "write_report", press)
        profile.resume("my out", None, yes=False)
    assert interrupt.value.__notes__ == [
        "The workload is no longer running.\nFinished passes are kept: baseline. "
        f"Go on with: invoke profile --resume '{Path.cwd()}/my out'"
    ]

    assert profile.resume("my out", None, yes=False)["passes"]["baseline"]["state"] == "exited"
    assert Path("runs").read_text() == "run\n"
    assert not stale.exists()


def test_a_session_that_was_edited_where_it_lies_is_not_resumed_unasked(monkeypatch):
    instead_of(monkeypatch, run=press)
    told_after_ctrl_c("true")
    manifest = Manifest.load(Path("my out"))
    manifest.workload.command = "touch ran"
    manifest.save(Path("my out"))

    with pytest.raises(GpulabError, match="or has been edited"):
        profile.resume("my out", None, yes=False)


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ({"host": "them@localhost"}, "connect to the host: them@localhost"),
        ({"pod": Pod(context="c", namespace="n")}, "context: c\n  run in the namespace: n"),
    ],
    ids=["host", "cluster"],
)
def test_nor_is_even_a_built_in_workload_resumed_in_another_place(capsys, place, shown):
    manifest = Manifest(workload=Workload(model="flan-t5-small"), plan=Plan(timeout_seconds=1))
    consent.remember(manifest)
    manifest.plan = manifest.plan.model_copy(update=place)

    with pytest.raises(GpulabError, match="add --yes"):
        consent.agree_to_resume(Path("out"), manifest, yes=False)
    assert shown in capsys.readouterr().err


def test_ctrl_c_inside_a_query_stays_ctrl_c():
    session = session_from()
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()

    with pytest.raises(KeyboardInterrupt):
        session.query("SELECT sum(hash(range)) FROM range(2_000_000_000)")
    assert session.query("SELECT 1 AS usable") == [{"usable": 1}]
