"""A container of a running pod, reached with `kubectl exec`."""

import contextlib
import os
import re
import select
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from gpulab.errors import INVOKE, GpulabError, HostUnreachable
from gpulab.hosts.host import Chunks
from gpulab.kube.kubectl import Cluster, Forbidden, Object, environment
from gpulab.progress import OnLine

# The agent speaks every few seconds, however long its work takes.
SILENCE_SECONDS = 60
# How kubectl tells the program's failure from its own.
PROGRAM_FAILED = re.compile(r"command terminated with exit code \d+")
KILLED = 137
WOULD_RECUR = {
    "OOMKilled": "It ran out of the node's memory. Use less, or a pool of larger machines.",
    "DeadlineExceeded": f"Finished passes are kept, and `{INVOKE} profile --resume` goes on.",
}


@dataclass
class PodHost:
    name: str
    cluster: Cluster
    pod: str
    container: str
    python: str = "python3"
    launcher: Sequence[str] = ()  # what every program is run through

    def run(self, argv: Sequence[str], stdin: Chunks, stdout: IO[bytes], on_line: OnLine) -> int:
        where = ["--stdin", f"--container={self.container}", self.pod]
        command = self.cluster.command("exec", *where, "--", *self.launcher, *argv)
        pipe, last_line, env = subprocess.PIPE, "", environment()
        with subprocess.Popen(command, stdin=pipe, stdout=stdout, stderr=pipe, env=env) as child:
            assert child.stdin and child.stderr
            try:
                with contextlib.suppress(BrokenPipeError), child.stdin:  # its answer says why
                    child.stdin.writelines(stdin)
                for line in self._lines(child.stderr):
                    last_line = line or last_line
                    if not PROGRAM_FAILED.fullmatch(line):
                        on_line(line)
            except BaseException:
                child.kill()
                raise
        if child.returncode:
            self._raise_unless_the_program_failed(child.returncode, last_line)
        return child.returncode

    def close(self) -> None:
        pass

    def _lines(self, stream: IO[bytes]) -> Iterator[str]:
        unfinished = b""
        while select.select([stream], [], [], SILENCE_SECONDS)[0]:
            if not (chunk := os.read(stream.fileno(), 1 << 16)):
                if unfinished:
                    yield unfinished.decode(errors="replace")
                return
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            yield from (line.decode(errors="replace") for line in lines)
        raise self._unreachable("stopped answering", f"nothing for {SILENCE_SECONDS} s")

    def _raise_unless_the_program_failed(self, status: int, last_line: str) -> None:
        if loss := loss_of(self.cluster.get("pod", self.pod), self.container):
            for reason, advice in WOULD_RECUR.items():
                if reason in loss:
                    raise GpulabError(f"Pod {self.pod} {loss}.", advice)
            raise self._unreachable(loss)
        if PROGRAM_FAILED.search(last_line) and status != KILLED:
            return
        if re.search(r"executable file not found|no such file or directory|exec format", last_line):
            raise GpulabError(
                f"The image of pod {self.pod} lacks a program that gpulab needs.",
                "Use an image with sh and python3, 3.9 or newer, on its PATH.",
                last_line,
            )
        if isinstance(error := self.cluster.explain("exec", last_line), Forbidden):
            raise error
        raise self._unreachable("stopped answering", last_line)

    def _unreachable(self, what: str, evidence: str = "") -> HostUnreachable:
        return HostUnreachable(f"Pod {self.pod} {what}.", "Run this again.", evidence)


def loss_of(pod: Object | None, container: str) -> str | None:
    """Say what became of a pod that is going or gone. Return None if it lives."""
    if not pod:
        return "was removed"
    status = pod["status"]
    for condition in status.get("conditions", []):
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            return f"was evicted ({condition.get('reason')})"
    if "deletionTimestamp" in pod["metadata"]:
        return "was deleted"
    states = {each["name"]: each["state"] for each in status.get("containerStatuses", [])}
    ended = states.get(container, {}).get("terminated")
    if ended or status["phase"] in ("Failed", "Succeeded"):
        return f"ended ({status.get('reason') or (ended or {}).get('reason')})"
    return None
