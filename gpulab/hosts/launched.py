"""The processes of a program that `launch` started, by the machine on which they run."""

import re
from dataclasses import dataclass

from gpulab.errors import INVOKE, GpulabError, suggest
from gpulab.hosts.agent import Agent
from gpulab.hosts.host import Host
from gpulab.hosts.trace_files import TraceFile, trace_files
from gpulab.progress import OnLine
from gpulab.remote.workspace import trace_folders

NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
KEEP_VARIABLES = (
    "Try again once it uses the GPU. A launcher that clears the environment, as sudo and ssh do, "
    "must keep CUDA_INJECTION64_PATH and the GPULAB_ variables."
)


@dataclass
class Node:
    """One machine's share of the runs of one name. All of their machines see one folder."""

    agent: Agent
    name: str
    host_name: str
    has_schedule = True
    cat = ("cat",)

    @property
    def host(self) -> Host:
        return self.agent.host

    def await_files(self, _show: OnLine) -> list[TraceFile]:
        return self.files()

    def request(self, seconds: int) -> None:
        self.agent.call(trace_folders.request, self.name, self.host_name, seconds)

    def requested_seconds(self) -> int:
        return self.agent.call(trace_folders.requested_seconds, self.name, self.host_name)

    def files(self) -> list[TraceFile]:
        found = trace_files(self.agent.call(trace_folders.files, self.name))
        return [file for file in found if file.host == self.host_name]

    def explain_silence(self, _guess: str, _advice: str) -> GpulabError:
        return GpulabError(
            f"{self.name} does not answer on {self.host_name}.",
            "It may have ended, or still be loading. Else look for `gpulab tracer:` in its output.",
        )


def checked(name: str) -> str:
    if not NAME.fullmatch(name := name.strip()):
        raise GpulabError(f"{name!r} cannot be a name.", "Use letters, digits, dots and dashes.")
    return name


def find(agent: Agent, name: str) -> list[Node]:
    """Return each machine that has run a program of this name."""
    if name not in (known := agent.call(trace_folders.names)):
        guess = [suggest(name, known)] if known else []
        start = f'Start it with: {INVOKE} launch --name {name} --command "python train.py"'
        raise GpulabError(
            f"Nothing named {name} was launched on {agent.host.name}.",
            "\n".join([*guess, start, "For Kubernetes, give KIND/NAME."]),
        )
    if not (files := trace_files(agent.call(trace_folders.files, name))):
        raise GpulabError(
            f"{name} has not started CUDA yet, or has ended without it.", KEEP_VARIABLES
        )
    return [Node(agent, name, machine) for machine in sorted({file.host for file in files})]
