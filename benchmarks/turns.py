"""Compares live processes by letting them take turns.

Processes that run one after another differ by 10% with no tracer at all. Here they all stay
alive, launch from the same core, and run in shuffled order, so that drift hits them alike.

A contender is given a core and two named pipes. It answers once when it is warm, then answers
each "go" with the nanoseconds that its turn took, and exits on "stop". If it has
GPULAB_BENCH_LOADS_LATER, it also understands "load" with variables in JSON. It then takes those on,
loads the tracer that they name, and begins to mark its steps.
"""

import contextlib
import json
import math
import os
import random
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
    later: Mapping[str, str] = field(default_factory=dict)  # the variables that "load" gives it


@dataclass(frozen=True)
class Turns:
    by_process: dict[str, list[list[int]]]  # for each contender's processes, each round's time
    resident_bytes: dict[str, list[list[int]]]  # and their memory after it
    ended: list[float]  # each round, by time.monotonic()

    @property
    def times(self) -> dict[str, list[int]]:
        """Each contender's mean, in each round."""
        rounds = {name: zip(*each, strict=True) for name, each in self.by_process.items()}
        return {name: [sum(one) // len(one) for one in each] for name, each in rounds.items()}

    @property
    def means(self) -> Figures:
        return {name: np.mean(each, axis=1).tolist() for name, each in self.by_process.items()}

    def since(self, earlier: "Turns") -> Figures:
        """Return how much each process has slowed down. Its own speed cancels out in that."""
        return {n: np.divide(each, earlier.means[n]).tolist() for n, each in self.means.items()}


def ratio(figures: Figures, name: str, reference: str) -> list[float]:
    """Return a contender's ratio to another, between the ends of its 95% interval.

    Each process gives one figure, since its turns are not independent. The spread is that between
    the processes of a contender, pooled over all contenders.
    """
    logs = {contender: np.log(each) for contender, each in figures.items()}
    freedom = sum(len(group) - 1 for group in logs.values())
    variance = sum(group.var() * len(group) for group in logs.values()) / freedom
    weight = 1 / len(logs[name]) + 1 / len(logs[reference])
    margin = student(freedom) * math.sqrt(variance * weight)
    change = logs[name].mean() - logs[reference].mean()
    return [round(math.exp(change + offset), 4) for offset in (-margin, 0, margin)]


@contextlib.contextmanager
def running(
    contenders: Mapping[str, Contender], folder: Path, show: Callable[[str], None]
) -> Iterator["Group"]:
    names = [name for name, contender in contenders.items() for _ in range(contender.processes)]
    with contextlib.ExitStack() as closing:
        live = []
        for name in names:
            live.append(_Process(name, contenders[name], Path(tempfile.mkdtemp(dir=folder))))
            closing.callback(live[-1].close)
        show("warming up")
        for process in live:
            process.answer()
        yield Group(live, show)
        for process in live:
            process.check_tracer()
            process.send("stop")


class Group:
    """The contenders' processes, once they are warm."""

    def __init__(self, live: list["_Process"], show: Callable[[str], None]) -> None:
        self._live, self._show, self._order = live, show, random.Random(0)
        self.loaded_at = math.nan

    def take_turns(self, rounds: int = 1, seconds: float = 0, only: Collection[str] = ()) -> Turns:
        """Take turns for at least so many rounds and so many seconds."""
        live = [process for process in self._live if process.name in (only or [process.name])]
        times = {process: list[int]() for process in live}
        sizes = {process: list[int]() for process in live}
        ended, deadline = list[float](), time.monotonic() + seconds
        while len(ended) < rounds or time.monotonic() < deadline:
            self._show(f"round {len(ended) + 1}" + ("" if seconds else f" of {rounds}"))
            for process in self._order.sample(live, len(live)):
                process.send("go")
                times[process].append(process.answer())
                sizes[process].append(process.resident_bytes())
            ended.append(time.monotonic())
        return Turns(_by_contender(times), _by_contender(sizes), ended)

    def load(self) -> None:
        self.loaded_at = time.monotonic()
        for process in self._live:
            process.send(f"load {json.dumps(process.later)}")


def _by_contender(figures: dict["_Process", list[int]]) -> dict[str, list[list[int]]]:
    names = dict.fromkeys(process.name for process in figures)
    return {name: [each for of, each in figures.items() if of.name == name] for name in names}


class _Process:
    def __init__(self, name: str, contender: Contender, folder: Path) -> None:
        self.name, self.later = name, dict(contender.later)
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

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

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
