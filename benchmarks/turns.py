"""Compares live processes by letting them take turns.

Processes that run one after another differ by 10% with no tracer at all. Here they all stay
alive, launch from the same core, and run in shuffled order, so that drift hits them alike.

A contender is given a core and two named pipes. It answers once when it is warm, then answers
each "go" with the nanoseconds that its turn took, and exits on any other line.
"""

import contextlib
import os
import random
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpulab.errors import GpulabError, last_lines

EXIT_SECONDS = 8


@dataclass(frozen=True)
class Contender:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    # Even so, identical processes differ by a percent or two. Several are averaged.
    processes: int = 1


@dataclass(frozen=True)
class Turns:
    times: dict[str, list[int]]  # of each contender, in each round
    began_ns: int  # when warming up was over


def take_turns(
    contenders: Mapping[str, Contender], rounds: int, folder: Path, show: Callable[[str], None]
) -> Turns:
    times = {name: [0] * rounds for name in contenders}
    names = [name for name, contender in contenders.items() for _ in range(contender.processes)]
    with contextlib.ExitStack() as running:
        live = []
        for index, name in enumerate(names):
            live.append(_Process(name, contenders[name], folder / str(index)))
            running.callback(live[-1].close)
        show("warming up")
        for process in live:
            process.answer()
        began_ns = time.time_ns()
        order = random.Random(0)
        for number in range(rounds):
            show(f"round {number + 1} of {rounds}")
            for process in order.sample(live, len(live)):
                process.send("go")
                times[process.name][number] += process.answer() // names.count(process.name)
        for process in live:
            process.send("stop")
    return Turns(times, began_ns)


class _Process:
    def __init__(self, name: str, contender: Contender, folder: Path) -> None:
        self.name = name
        folder.mkdir(parents=True)
        pipes = [folder / "requests", folder / "answers"]
        for pipe in pipes:
            os.mkfifo(pipe)
        # Opened both ways, a pipe neither blocks nor ends while its other side is starting.
        self._requests, self._answers = (pipe.open("r+b", buffering=0) for pipe in pipes)
        self._log = folder / "output.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*contender.argv, str(max(os.sched_getaffinity(0))), *pipes],
                env={**os.environ, **contender.env},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def send(self, word: str) -> None:
        self._requests.write(f"{word}\n".encode())

    def answer(self) -> int:
        while not select.select([self._answers], [], [], 1)[0]:
            if self._process.poll() is not None:
                raise GpulabError(
                    f"The contender {self.name!r} ended early.",
                    "Check that the workload runs on this GPU.",
                    last_lines(self._log.read_text(errors="replace")),
                )
        return int(self._answers.readline())

    def close(self) -> None:
        self.send("stop")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._requests.close()
        self._answers.close()
