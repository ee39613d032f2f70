"""Lets several jobs share a machine. While one of them times its steps, the others are paused.

Starting and compiling take most of a run, and need no quiet. A job's processes are known by a
variable. They ask for quiet through a socket, with the code in benchmarks/site.
"""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpulab.project import project_root

SITE = project_root() / "benchmarks/site"
PYTHONPATH = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
SOCKET, JOB = "GPULAB_BENCH_SOCKET", "GPULAB_BENCH_JOB"
DRAIN_SECONDS = 0.1  # for the work that paused jobs have queued on the GPU
LONGEST_QUIET_SECONDS = 30  # or a job that hangs would hold all the others up


class Machine:
    def __init__(self, folder: Path) -> None:
        self.address = f"gpulab-bench-{os.getpid()}"
        self.paused_seconds = 0.0
        self.disturbed = set[str]()  # jobs that were still timing when the others had to go on
        self._folder = folder
        self._no_newcomers = threading.Lock()

    def start(
        self, job: str, argv: Sequence[Any], env: dict[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a process of this job. That waits while any job is timed, or it would not pause."""
        (locks := self._folder / f"{job}.locks").mkdir(exist_ok=True)
        member = {SOCKET: self.address, JOB: job, "GPULAB_LOCKS": str(locks)}
        with self._no_newcomers:
            return subprocess.Popen(argv, env=os.environ | env | member, **options)

    def serve(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):  # it has been shut down
            while True:
                asking, _ = listener.accept()
                asking.settimeout(LONGEST_QUIET_SECONDS)
                with asking, contextlib.suppress(OSError), self._quiet_for(job := asking.recv(256)):
                    asking.send(b"go")
                    try:
                        asking.recv(1)
                    except TimeoutError:
                        self.disturbed.add(job.decode())

    def figures(self) -> dict[str, Any]:
        """Return what a benchmark's result must say about the sharing."""
        return {
            "minutes_of_quiet": round(self.paused_seconds / 60, 1),
            "timed_while_others_ran": ", ".join(sorted(self.disturbed)) or "none",
        }

    @contextlib.contextmanager
    def _quiet_for(self, job: bytes) -> Iterator[None]:
        """Pause the job too at first, so that its loader gains no head start."""
        with self._no_newcomers:
            began, paused = time.monotonic(), dict[int, bytes]()
            try:
                while started := {pid: of for pid, of in self._processes() if pid not in paused}:
                    paused |= started
                    _send(signal.SIGSTOP, list(started))
                    time.sleep(DRAIN_SECONDS)
                _send(signal.SIGCONT, [pid for pid, of in paused.items() if of == job])
                yield
            finally:
                _send(signal.SIGCONT, list(paused))
                self.paused_seconds += time.monotonic() - began

    def _processes(self) -> Iterator[tuple[int, bytes]]:
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found = dict(pair.partition(b"=")[::2] for pair in path.read_bytes().split(b"\0"))
                if found.get(SOCKET.encode()) == self.address.encode():
                    yield int(path.parent.name), found[JOB.encode()]


@contextlib.contextmanager
def shared_machine(folder: Path) -> Iterator[Machine]:
    machine = Machine(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{machine.address}")
        listener.listen(256)
        server = threading.Thread(target=machine.serve, args=[listener])
        server.start()
        try:
            yield machine
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.join()


def _send(number: int, pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
