"""Compares live processes by letting them take turns.

Processes that run one after another differ by 10% with no tracer at all. Here they all stay
alive, launch from the same core, and run in shuffled order, so that drift hits them alike.

A contender is given a core and two named pipes. It answers once when it is warm, then answers
each "go" with the nanoseconds that its turn took, and exits on any other line.
"""

import contextlib
import math
import os
import random
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpulab.comparison.statistics import student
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
    by_process: dict[str, list[list[int]]]  # for each contender's processes, each round's time
    began_ns: int  # when warming up was over

    @property
    def times(self) -> dict[str, list[int]]:
        """Each contender's mean, in each round."""
        rounds = {name: zip(*each, strict=True) for name, each in self.by_process.items()}
        return {name: [sum(one) // len(one) for one in each] for name, each in rounds.items()}

    def ratio(self, name: str, reference: str) -> list[float]:
        """Return the ratio of total times, between the ends of its 95% interval.

        Each process gives one figure, since it keeps its own speed in all rounds. The spread is
        that between the processes of a contender, pooled over all of the contenders.
        """
        logs = {contender: np.log(np.sum(each, 1)) for contender, each in self.by_process.items()}
        freedom = sum(len(each) - 1 for each in logs.values())
        variance = sum(each.var() * len(each) for each in logs.values()) / freedom
        error = math.sqrt(variance * (1 / len(logs[name]) + 1 / len(logs[reference])))
        change, margin = logs[name].mean() - logs[reference].mean(), student(freedom) * error
        return [round(math.exp(change + offset), 4) for offset in (-margin, 0, margin)]


def take_turns(
    contenders: Mapping[str, Contender], rounds: int, folder: Path, show: Callable[[str], None]
) -> Turns:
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
                process.times.append(process.answer())
        for process in live:
            process.send("stop")
    times = {name: [each.times for each in live if each.name == name] for name in contenders}
    return Turns(times, began_ns)


class _Process:
    def __init__(self, name: str, contender: Contender, folder: Path) -> None:
        self.name, self.times = name, list[int]()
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
