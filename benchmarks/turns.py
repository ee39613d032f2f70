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
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpulab.comparison.statistics import student
from gpulab.errors import GpulabError, last_lines

EXIT_SECONDS = 8
Figures = Mapping[str, Sequence[float]]  # for each contender, one from each of its processes


@dataclass(frozen=True)
class Contender:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    # Even so, identical processes differ by a percent or two. Several are averaged.
    processes: int = 1


@dataclass(frozen=True)
class Turns:
    by_process: dict[str, list[list[int]]]  # for each contender's processes, each round's time
    resident_bytes: dict[str, list[list[int]]]  # and their memory after it
    began_ns: int  # when warming up was over
    ended_ns: int

    @property
    def times(self) -> dict[str, list[int]]:
        """Each contender's mean, in each round."""
        rounds = {name: zip(*each, strict=True) for name, each in self.by_process.items()}
        return {name: [sum(one) // len(one) for one in each] for name, each in rounds.items()}

    @property
    def totals(self) -> Figures:
        return {name: list(map(sum, each)) for name, each in self.by_process.items()}


def ratio(sets: Sequence[Figures], name: str, reference: str) -> list[float]:
    """Return a contender's ratio to another, between the ends of its 95% interval.

    Each process gives one figure, since it keeps its own speed in all rounds. It is compared only
    with those of its own set, which ran beside it. The spread is that between the processes of a
    contender in a set, pooled over all of those.
    """
    logs = [{contender: np.log(each) for contender, each in one.items()} for one in sets]
    groups = [group for one in logs for group in one.values()]
    freedom = sum(len(group) - 1 for group in groups)
    variance = sum(group.var() * len(group) for group in groups) / freedom
    weight = sum(1 / len(one[contender]) for one in logs for contender in (name, reference))
    margin = student(freedom) * math.sqrt(variance * weight) / len(logs)
    change = np.mean([one[name].mean() - one[reference].mean() for one in logs])
    return [round(math.exp(change + offset), 4) for offset in (-margin, 0, margin)]


def take_turns(
    contenders: Mapping[str, Contender],
    folder: Path,
    show: Callable[[str], None],
    rounds: int = 0,
    seconds: float = 0,
) -> Turns:
    """Run a new set of processes, for at least so many rounds and so many seconds."""
    names = [name for name, contender in contenders.items() for _ in range(contender.processes)]
    with contextlib.ExitStack() as running:
        live = []
        for name in names:
            live.append(_Process(name, contenders[name], Path(tempfile.mkdtemp(dir=folder))))
            running.callback(live[-1].close)
        show("warming up")
        for process in live:
            process.answer()
        began_ns, deadline = time.time_ns(), time.monotonic() + seconds
        order = random.Random(0)
        while (done := len(live[0].times)) < rounds or time.monotonic() < deadline:
            show(f"round {done + 1}" + ("" if seconds else f" of {rounds}"))
            for process in order.sample(live, len(live)):
                process.take_turn()
        ended_ns = time.time_ns()
        for process in live:
            process.check_tracer()
            process.send("stop")
    of = {name: [each for each in live if each.name == name] for name in contenders}
    times = {name: [each.times for each in processes] for name, processes in of.items()}
    resident = {name: [each.resident_bytes for each in processes] for name, processes in of.items()}
    return Turns(times, resident, began_ns, ended_ns)


class _Process:
    def __init__(self, name: str, contender: Contender, folder: Path) -> None:
        self.name, self.times = name, list[int]()
        self.resident_bytes = list[int]()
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

    def take_turn(self) -> None:
        self.send("go")
        self.times.append(self.answer())
        pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
        self.resident_bytes.append(pages * os.sysconf("SC_PAGE_SIZE"))

    def check_tracer(self) -> None:
        """A tracer that gave up lets the program run on, and would seem to cost nothing."""
        if "gpulab tracer:" in (log := self._log.read_text(errors="replace")):
            problem = f"The tracer failed in the contender {self.name!r}."
            raise GpulabError(problem, "Follow the advice in its line.", last_lines(log))

    def close(self) -> None:
        self.send("stop")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._requests.close()
        self._answers.close()
