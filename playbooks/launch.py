"""invoke launch: start a program with the tracer asleep, for `capture` to wake."""

import os
import shlex
import signal
import sys
import time

from gpulab.errors import INVOKE, GpulabError
from gpulab.hosts import launched
from gpulab.hosts.ssh_host import SshHost
from gpulab.kube.delivery import INJECTION
from gpulab.progress import say
from gpulab.remote.workspace import trace_folders
from playbooks.targets import prepare
from playbooks.targets.connect import connect

# Unlike dash, bash becomes the command's last program, which then gets any signal.
IN_BASH = 'exec "$(command -v bash || echo sh)" -c "$0"'
MAX_DISK = "2GB"  # for all ranks together


def launch(command: str | None, name: str, host: str) -> None:
    """Become the command, so that its signals and exit status are its own, or print variables."""
    name = launched.checked(name)
    if command is not None and not command.strip():
        advice = "Give it your program, or leave it out to print the tracer's variables."
        raise GpulabError("--command is empty.", advice)
    with connect(host) as target:
        variables = dict.fromkeys(INJECTION, prepare.build_tracer(target)["library"]) | {
            "GPULAB_CAPTURE": "request",
            "GPULAB_TRACE_DIR": target.agent.call(trace_folders.create, name),
            "GPULAB_RUN": str(time.time_ns()),
            "GPULAB_MAX_DISK": MAX_DISK,
        }
        settings = [f"{key}={value}" for key, value in variables.items()]
        reached = target.agent.host
        where = ["--host", host] if isinstance(reached, SshHost) else []
        say(f"To look at it while it runs: {shlex.join([INVOKE, 'capture', name, *where])}")
        if not command:
            print(shlex.join(["export", *settings]))
            return
        argv = ["env", *settings, "sh", "-c", IN_BASH, command]
        if isinstance(reached, SshHost):
            sys.exit(reached.shell(shlex.join(argv)))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the program
    os.execvp(argv[0], argv)
