"""Tunes each public program, then times it without gpulab: plain, with the file, and by hand."""

import re
import shlex
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import profiling
from benchmarks.analysis import Result, Show
from benchmarks.sharing import PYTHONPATH, Machine, shared_machine
from benchmarks.tuning import public
from gpulab.errors import GpulabError, last_lines
from gpulab.progress import say
from gpulab.remote import commands
from gpulab.units import format_time

ROUNDS, BY_HAND = 3, "by-hand"
# More than the usual ten minutes, since the jobs share the cores, and each is paused while another
# is timed.
BUDGET = "15m"


@dataclass
class Job:
    program: public.Program
    python: str
    folder: Path
    machine: Machine

    @property
    def command(self) -> list[str]:
        words = shlex.split(self.program.arguments)
        arguments = (word.format(data=self.folder / "data") for word in words)
        return [self.python, self.program.script, *arguments]

    def make_data(self) -> None:
        (self.folder / "data").mkdir(parents=True)
        argv = [f"{public.PROGRAMS}/make_data.py", self.program.name, f"{self.folder}/data"]
        commands.run([self.python, *argv], "The data could not be made.", profiling.NEEDS)

    def tune(self) -> Any:
        code, out = self.program.copy(self.folder / "unedited", []), self.folder / self.program.name
        flags = ["--sync=.", f"--steps={self.program.steps}", f"--budget={BUDGET}"]
        command = shlex.join(self.command)
        return profiling.invoke("tune", self.python, command, code, out, *flags, on=self.machine)

    def timed_copy(self, version: str, edits: list[public.Edit], *files: Path) -> Path:
        program = self.program
        clock = [{"after": program.imports_end, "text": "import stopwatch"}, program.stopwatch]
        code = program.copy(self.folder / version, [*clock, *edits])
        for file in files:
            shutil.copy(file, code)
        return code

    def time_in_turns(self, copies: list[Path]) -> list[float]:
        """Return each one's mean step, in the middle one of its runs. The host's speed drifts."""
        with ThreadPoolExecutor(len(copies)) as pool:
            rounds = [list(pool.map(partial(self.time, number=n), copies)) for n in range(ROUNDS)]
        return [statistics.median(runs) for runs in zip(*rounds, strict=True)]

    def time(self, code: Path, number: int) -> int:
        steps = "{skipped} {timed}".format(**self.program.stopwatch)
        env = {"PYTHONPATH": PYTHONPATH, "GPULAB_STOPWATCH": steps}
        if code.name == BY_HAND:  # or it would spare `tune` some of its compiling
            env["TORCHINDUCTOR_CACHE_DIR"] = str(code / "compiled")
        job = f"{self.program.name}-{code.name}-{number}"
        with (log := code / f"{number}.log").open("w") as output:
            self.machine.start(
                job, self.command, env, cwd=code, stdout=output, stderr=output
            ).wait()
        if not (timed := re.search(r"^stopwatch: (\d+)", log.read_text(), re.MULTILINE)):
            problem = f"{self.program.name} failed, as {code.name}."
            raise GpulabError(problem, profiling.NEEDS, last_lines(log.read_text()))
        return int(timed[1])


@dataclass
class Outcome:
    tuned: Any  # what `tune` printed
    plain_ns: float
    with_file_ns: float
    by_hand_ns: float

    @property
    def gain(self) -> float:
        return self.plain_ns / self.with_file_ns

    @property
    def is_inside_interval(self) -> bool:
        return bool(self.tuned["interval"][0] <= self.gain <= self.tuned["interval"][1])

    def __str__(self) -> str:
        kept = [f"{fix['id']} ({fix['agreement']})" for fix in self.tuned["fixes"] if fix["kept"]]
        return (
            "printed {:.2f}x ({:.2f} to {:.2f}), ".format(
                self.tuned["gain"], *self.tuned["interval"]
            )
            + f"apart {self.gain:.2f}x, from {format_time(self.plain_ns)} to "
            f"{format_time(self.with_file_ns)}; by hand {format_time(self.by_hand_ns)}, a share of "
            f"{self.by_hand_ns / self.with_file_ns:.0%}; kept {', '.join(kept) or 'nothing'}"
        )


def measure(python: str, folder: Path, show: Show) -> Result:
    programs = public.programs()
    with shared_machine(folder) as machine, ThreadPoolExecutor(len(programs)) as pool:
        jobs = [Job(program, python, folder / program.name, machine) for program in programs]
        show("making data")
        list(pool.map(Job.make_data, jobs))
        show("tuning")
        outcomes = dict(pool.map(_row, jobs))
    return summary(outcomes) | machine.figures()


def summary(outcomes: dict[str, Outcome | str]) -> Result:
    """One program's failure leaves the others' rows, but no figure for them all."""
    rows = {name: str(outcome) for name, outcome in outcomes.items()}
    done = [outcome for outcome in outcomes.values() if isinstance(outcome, Outcome)]
    if len(done) < len(outcomes):
        return rows
    # Where nothing was handed over, the gain is 1 on both sides and proves nothing.
    inside = [outcome.is_inside_interval for outcome in done if outcome.tuned["file"]]
    return {
        "geometric_mean_gain": f"{statistics.geometric_mean(o.gain for o in done):.2f}x",
        "inside_the_printed_interval": f"{sum(inside)} of {len(inside)}",
    } | rows


def _row(job: Job) -> tuple[str, Outcome | str]:
    """Tell each outcome at once, so that it is not lost if the rest is interrupted."""
    try:
        outcome: Outcome | str = _outcome(job)
    except GpulabError as error:
        outcome = f"{error.cause}\n{error.evidence}"
    say(f"{job.program.name}: {outcome}")
    return job.program.name, outcome


def _outcome(job: Job) -> Outcome:
    plain = job.timed_copy("plain", [])
    by_hand = job.timed_copy(BY_HAND, job.program.by_hand, public.PROGRAMS / "by_hand.py")
    with ThreadPoolExecutor() as pool:
        pool.submit(job.time, by_hand, 0)  # only to compile it meanwhile
        tuned = job.tune()
    if not tuned["file"]:
        plain_ns, by_hand_ns = job.time_in_turns([plain, by_hand])
        return Outcome(tuned, plain_ns, plain_ns, by_hand_ns)
    imported = [{"after": job.program.imports_end, "text": "import tuned"}]
    with_file = job.timed_copy("with-file", imported, Path(tuned["file"]))
    return Outcome(tuned, *job.time_in_turns([plain, with_file, by_hand]))
