"""Lost connections and preemptions, over a real OpenSSH server."""

import contextlib
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.hosts.base import HostUnreachable
from gpulab.hosts.ssh import SshHost
from gpulab.session.manifest import Plan, Workload
from playbooks import profile
from playbooks.connect import connect
from playbooks.leftovers import fetch_leftovers
from tests.support import sshd
from tests.support.sessions import failure_of, invoke, result_of

pytestmark = pytest.mark.linux

KERNEL = "python3 -c " + shlex.quote("import cuda; cuda.init(); cuda.launch('k'); cuda.sync()")
LOG_RUN = 'echo "${CUDA_INJECTION64_PATH:+traced }run" >> runs'


@pytest.fixture
def server(tmp_path, sandbox, plain_build, monkeypatch):
    private, public = sshd.new_key()
    variables = sandbox | plain_build.gpu_variables | {"GPULAB_HOME": plain_build.tracer.parents[2]}
    server = sshd.Sshd(tmp_path / "server", public, variables).start()
    server.target = f"{sshd.USER}@127.0.0.1:{server.port}"
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{server.port} {server.host_key}\n")
    (tmp_path / ".ssh/id_ed25519").write_text(private)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(profile, "PAUSE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


def run_session(server):
    plan = Plan(host=server.target, timeout_seconds=60)
    return profile.profile(Workload(command=f"{LOG_RUN}; {KERNEL}"), plan, None, yes=False)


def cut_connection(monkeypatch, should_cut):
    """The request reaches the host, and the connection dies before its answer is back."""
    real_run = SshHost.run

    def run(host, argv, stdin, stdout, on_line):
        if not should_cut(argv[-1], stdin):
            return real_run(host, argv, stdin, stdout, on_line)
        channel = host._connection.transport.open_session()
        channel.exec_command(shlex.join(argv))
        channel.sendall(stdin)
        channel.shutdown_write()
        host._connection.transport.sock.shutdown(2)
        time.sleep(0.3)
        return real_run(host, argv, stdin, stdout, on_line)

    monkeypatch.setattr(SshHost, "run", run)


def test_a_connection_killed_at_every_step_loses_nothing_and_repeats_nothing(server, monkeypatch):
    cut = []

    def once_for_each_request(verb, stdin):
        step = (verb, b"/trace" in stdin.split(b",")[0], b"unless" in stdin)
        is_new = verb in ("build", "start", "follow", "pack", "remove") and step not in cut
        cut.extend([step] * is_new)
        return is_new

    cut_connection(monkeypatch, once_for_each_request)
    monkeypatch.setattr(profile, "MOST_RECOVERIES", 20)

    summary = run_session(server)

    assert len(cut) == 10
    assert summary["kernels"]["count"] == 1
    assert (server.home / "runs").read_text() == "run\ntraced run\n"
    plan = open_session(summary["session"]).manifest.plan
    assert not (server.variables["GPULAB_HOME"] / "sessions" / plan.id).exists()


@pytest.fixture
def abandoned(server, monkeypatch):
    """A session whose trace pass ran on the host, but never came back."""
    with monkeypatch.context() as patch:
        cut_connection(patch, lambda verb, stdin: verb == "pack" and b"/trace" in stdin)
        patch.setattr(profile, "MOST_RECOVERIES", 1)
        with pytest.raises(HostUnreachable, match="invoke profile --resume"):
            run_session(server)
    (folder,) = Path("sessions").iterdir()
    return folder


def test_resume_fetches_what_finished_meanwhile(server, abandoned):
    assert "is a session of" in failure_of(invoke("profile", "--command=other", "--resume"))

    summary = result_of(invoke("profile", "--json", "--resume"))

    assert (summary["session"], summary["kernels"]["count"]) == (str(abandoned.absolute()), 1)
    assert (server.home / "runs").read_text() == "run\ntraced run\n"
    assert "no unfinished" in failure_of(invoke("profile", "--resume", abandoned))


def test_leftovers_are_fetched_into_their_own_folder(server, abandoned, monkeypatch):
    plan = open_session(abandoned).manifest.plan
    with connect(server.target) as target:
        real_call = target.agent.call

        def only_ours(verb, *arguments, **options):  # other tests share this host's folder
            answer = real_call(verb, *arguments, **options)
            return (
                [m for m in answer if m["plan"]["id"] == plan.id] if verb == "leftovers" else answer
            )

        monkeypatch.setattr(target.agent, "call", only_ours)
        assert fetch_leftovers(target) == [abandoned.absolute()]
        assert fetch_leftovers(target) == []

    assert open_session(abandoned).summary["kernels"]["count"] == 1


def test_a_preempted_lab_is_restarted_and_only_the_unfinished_pass_is_repeated(user, plain_build):
    cloud = user.makes_a_stack().cloud
    cloud.vm_variables = cloud.vm_variables | plain_build.gpu_variables
    user.types("pulumi up --yes --skip-preview")
    home, first_address = cloud.vm.home, cloud.address
    stall = "{ echo $PPID > p; mv p stalled; sleep 600; }"
    stall_once = f'[ -z "$CUDA_INJECTION64_PATH" ] || [ -e stalled ] || {stall}'
    command = f"{LOG_RUN}; {stall_once}; {KERNEL}"

    argv = ["invoke", "profile", "--python=python3", "--json", "--command", command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, cwd=user.checkout, env=user.env, **pipes) as task:
        while not (home / "stalled").exists() and task.poll() is None:
            time.sleep(0.1)
        cloud.preempt()
        with contextlib.suppress(FileNotFoundError):
            subprocess.run(["kill", f"-{signal.SIGTERM}", (home / "stalled").read_text().strip()])
        stdout, stderr = task.communicate()

    summary = result_of(subprocess.CompletedProcess(argv, task.returncode, stdout, stderr))
    assert "was preempted" in stderr
    assert cloud.address != first_address
    assert summary["kernels"]["count"] == 1
    assert (home / "runs").read_text() == "run\ntraced run\ntraced run\n"
