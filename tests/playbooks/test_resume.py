"""Lost connections and preemptions, over a real OpenSSH server."""

import os
import shlex
import signal
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest

from gpulab import GpulabError, open_session
from gpulab.errors import HostUnreachable
from gpulab.hosts.ssh_host import SshHost
from gpulab.session.manifest import Plan, Workload
from playbooks import profile
from playbooks.labs.unfetched_sessions import fetch_sessions
from playbooks.targets.connect import connect
from tests.support.sessions import result_of
from tests.support.stories import story

pytestmark = pytest.mark.linux

KERNEL = "python3 -c " + shlex.quote("import cuda; cuda.init(); cuda.launch('k'); cuda.sync()")
LOG_RUN = 'echo "${CUDA_INJECTION64_PATH:+traced }run" >> runs'


@pytest.fixture
def server(server, tmp_path, plain_build, monkeypatch):
    """The same, with a GPU and the tracer already built."""
    server.stop()
    server.variables |= plain_build.host_variables(tmp_path / "cache")
    monkeypatch.setattr(profile, "PAUSE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    return server.start()


def run_session(server):
    plan = Plan(host=server.target, timeout_seconds=60)
    return profile.profile(Workload(command=f"{LOG_RUN}; {KERNEL}", in_place=True), plan, None)


def cut_connection(monkeypatch, should_cut):
    """The request reaches the host, and the connection dies before its answer is back."""
    real_run = SshHost.run

    def run(host, argv, stdin, stdout, on_line):
        request = b"".join(stdin)
        stdin = [request]
        if not should_cut(argv[-1], request):
            return real_run(host, argv, stdin, stdout, on_line)
        channel = host._connection.transport.open_session()
        channel.exec_command(shlex.join(argv))
        channel.sendall(request)
        channel.shutdown_write()
        host._connection.transport.sock.shutdown(2)
        time.sleep(0.3)
        return real_run(host, argv, stdin, stdout, on_line)

    monkeypatch.setattr(SshHost, "run", run)


def test_a_connection_killed_at_every_step_loses_nothing_and_repeats_nothing(server, monkeypatch):
    cut = []

    def once_for_each_request(verb, stdin):
        step = (verb, b'trace"' in stdin.split(b'"runs"')[0])
        is_new = verb in ("build", "run", "pack", "remove") and step not in cut
        cut.extend([step] * is_new)
        return is_new

    cut_connection(monkeypatch, once_for_each_request)
    monkeypatch.setattr(profile, "MOST_RECOVERIES", 20)

    summary = run_session(server)

    assert len(cut) == 7
    assert summary["kernels"]["count"] == 1
    assert (server.home / "runs").read_text() == "run\ntraced run\n"
    plan = open_session(summary["session"]).manifest.plan
    assert not (server.variables["GPULAB_HOME"] / "sessions" / plan.id).exists()


@pytest.fixture
def abandoned(server, monkeypatch):
    """A session whose trace pass ran on the host, but never came back."""
    with monkeypatch.context() as patch:
        cut_connection(patch, lambda verb, stdin: verb == "pack" and b"/trace" in stdin)
        patch.setattr(profile, "MOST_RECOVERIES", 0)
        with pytest.raises(HostUnreachable, match="invoke profile --resume"):
            run_session(server)
    (folder,) = Path("sessions").glob("2*")
    return folder


def test_resume_fetches_what_finished_meanwhile(server, abandoned):
    with pytest.raises(GpulabError, match="is a session of"):
        profile.resume(None, Workload(command="other"), yes=False)

    summary = profile.resume(None, None, yes=False)

    assert (summary["session"], summary["kernels"]["count"]) == (str(abandoned.absolute()), 1)
    assert (server.home / "runs").read_text() == "run\ntraced run\n"
    with pytest.raises(GpulabError, match="no unfinished"):
        profile.resume(str(abandoned), None, yes=False)


def test_unfetched_sessions_are_fetched_into_their_own_folder(server, abandoned):
    with connect(server.target) as target:
        assert fetch_sessions(target) == [abandoned.absolute()]
        assert fetch_sessions(target) == []

    assert open_session(abandoned).summary["kernels"]["count"] == 1


@story
def stops(record, user, plain_build, tmp_path):
    """In its trace pass a lab is preempted, and then reaches its run limit. The user resumes."""
    cloud = user.makes_a_stack().cloud
    cloud.vm_variables = cloud.vm_variables | plain_build.host_variables(tmp_path / "cache")
    user.types("pulumi up --yes --skip-preview")
    home, record.first_address = cloud.vm.home, cloud.address
    stall = "{ echo $PPID > p; mv p stalled; sleep 600; }"
    command = f'{LOG_RUN}; [ -z "$CUDA_INJECTION64_PATH" ] || [ -e go ] || {stall}; {KERNEL}'

    def stop_the_vm_in_the_trace_pass(after):
        while not (home / "stalled").exists() and task.poll() is None:
            time.sleep(0.1)
        supervisor = int((home / "stalled").read_text())
        (home / "stalled").unlink()
        cloud.started -= after
        cloud.preempt()
        os.kill(supervisor, signal.SIGTERM)

    argv = ["invoke", "profile", "--python=python3", "--in-place", "--command", command]
    options = {"cwd": user.checkout, "env": user.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, **options) as task:
        stop_the_vm_in_the_trace_pass(after=timedelta(minutes=5))
        stop_the_vm_in_the_trace_pass(after=timedelta(hours=4))
        record.said = task.communicate()[1]
    record.status, record.address_at_the_limit = task.returncode, cloud.address

    (home / "go").touch()
    record.resumed = user.tries("invoke profile --json --resume")
    record.last_address, record.runs = cloud.address, (home / "runs").read_text()


def test_a_preemption_is_undone(stops):
    assert stops.said.count("was preempted") == 1


def test_the_run_limit_is_not_undone(stops):
    assert "reached its run limit" in stops.said
    assert (stops.status, stops.address_at_the_limit) == (1, None)


def test_at_the_run_limit_the_user_learns_how_to_resume_and_what_bills(stops):
    assert "invoke profile --resume" in stops.said
    assert "The lab is stopped. Its disk bills" in stops.said


def test_resume_starts_the_lab_and_repeats_only_the_pass_that_was_lost(stops):
    assert result_of(stops.resumed)["kernels"]["count"] == 1
    assert stops.last_address != stops.first_address
    assert stops.runs == "run\n" + "traced run\n" * 3
