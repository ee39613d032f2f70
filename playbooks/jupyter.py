"""invoke jupyter: JupyterLab beside the GPU, in a browser on this machine."""

import contextlib
import secrets
import socket
import tempfile
import time
from pathlib import Path, PurePosixPath

from gpulab.errors import INVOKE, GpulabError
from gpulab.hosts.local import LocalHost
from gpulab.hosts.ssh_host import SshHost
from gpulab.progress import if_interrupted, say, stage
from gpulab.project import read_sources, workload_sources
from gpulab.remote import files
from gpulab.remote.vm import jupyter_server
from gpulab.remote.vm.jupyter_server import LISTENING, LOOPBACK
from gpulab.remote.workspace import venvs
from playbooks import setup
from playbooks.targets import host_checks, prepare
from playbooks.targets.connect import connect
from playbooks.targets.setup_steps import Machine
from playbooks.targets.target import Target

USUAL_PORT = 8888
FETCHED = Path("notebooks")
STILL_THERE = (
    f"JupyterLab has ended. Your notebooks are on the host, for the next `{INVOKE} jupyter`."
)


def jupyter(host: str | None, port: str | None) -> None:
    _local_port(port)  # refuse a bad one before anything takes minutes
    with connect(host, start=True) as target:
        target = setup.ensure_ready(target)
        python = _environment(target)
        notebooks = read_sources("workloads", "*.ipynb")
        folder = target.agent.call(jupyter_server.notebooks, files=notebooks)
        with contextlib.suppress(KeyboardInterrupt):
            _serve(target, python, folder, _local_port(port))
        with if_interrupted(lambda: STILL_THERE):
            fetch_notebooks(target)
        target.say_what_bills()


def _environment(target: Target) -> str:
    """Install Jupyter's packages over the workload's, so that PyTorch is not installed twice."""
    base = prepare.workload_python(target, prepare.workload_pins(bool(target.facts.gpus)))
    with target.stage("Preparing JupyterLab") as show:
        pins = prepare.pins("jupyter.txt")
        return target.agent.follow(show, venvs.make, name="jupyter", pins=pins, base=base)


def _serve(target: Target, python: str, folder: str, port: int) -> None:
    host, token = target.agent.host, secrets.token_hex(24)
    modules = target.agent.call(files.store, name="workloads", files=workload_sources())
    programs = [python, *host_checks.best_programs(Machine(target)).values()]
    with contextlib.ExitStack() as tunnel:

        def open_tunnel(line: str) -> None:
            if line.startswith(LISTENING):
                if isinstance(host, SshHost):
                    tunnel.enter_context(host.forward(port, int(line.removeprefix(LISTENING))))
                print(f"http://{LOOPBACK}:{port}/lab/tree/flan_t5.ipynb?token={token}", flush=True)
                say("Open that address. Ctrl-C stops JupyterLab and fetches your work.")

        target.agent.follow(
            open_tunnel,
            jupyter_server.jupyter,
            python=python,
            folder=folder,
            port=port if isinstance(host, LocalHost) else 0,
            env={"JUPYTER_TOKEN": token, "PYTHONPATH": modules},
            path_first=[str(PurePosixPath(program).parent) for program in programs],
        )


def fetch_notebooks(target: Target) -> None:
    """Fetch notebooks into a new folder each time, so that no edited copy is overwritten."""
    folder = target.agent.call(jupyter_server.unfetched)
    if not folder:
        return
    FETCHED.mkdir(exist_ok=True)
    destination = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=FETCHED))
    with stage("Fetching notebooks and reports"):
        target.agent.get(folder, destination)
    target.agent.call(jupyter_server.note_fetched)
    say(f"They are in {destination}")


def _local_port(typed: str | None) -> int:
    if typed and not (typed.strip().isdecimal() and 0 < int(typed) < 1 << 16):
        raise GpulabError(f"--port cannot be {typed!r}.", "Give a number, such as 8888.")
    for port in [int(typed)] if typed else [USUAL_PORT, 0]:
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)) as probe:
            return int(probe.getsockname()[1])
    raise GpulabError(f"Port {typed} of this machine is not free.", "Leave out --port.")
