"""Versions of one program that differ in their fixes: to time, to profile and to prove."""

import contextlib
import functools
import itertools
import json
import math
import statistics
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpulab.comparison.statistics import SLOW_STEP
from gpulab.comparison.timings import STEP, Timings, timings
from gpulab.errors import GpulabError
from gpulab.progress import say
from gpulab.readers.hook_files import PROBED, RESULT
from gpulab.remote.runner.control import LOG
from gpulab.session.manifest import Plan, Workload
from gpulab.session.session import Session, open_session
from playbooks.passes import kind_of
from playbooks.passes.output import first_error
from playbooks.profile import profile
from playbooks.trials import rerun
from playbooks.tuning import agreement, fixes
from playbooks.tuning.agreement import Agreement, Records
from playbooks.tuning.fixes import FIXES, ROUNDING
from playbooks.tuning.signs import Signs

SHORTEST_TIMEOUT_SECONDS = 60
PATIENCE = 2  # for a trial's first run, in runs of the original
USUAL_WARMUP, MOST_FIRST_USES, UNEVEN = 3, 3, 1.1
TOO_LONG_TO_COMPILE = "Compiling needs a larger --budget."
# With a GPU, and without.
PROFILE_PASSES = {True: ["baseline", "trace", "torch"], False: ["baseline", "sample", "torch"]}


@dataclass
class Version:
    fixes: list[str]
    runs: list[Timings] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # the sessions of those
    applied: dict[str, Any] = field(default_factory=dict)  # where each fix changed something
    withdrawn: dict[str, str] = field(default_factory=dict)  # why one left something alone
    chosen: dict[str, Any] = field(default_factory=dict)  # the settings that the fixes took
    # All of each run but the measured steps. The first had cold caches.
    start_ups_ns: list[float] = field(default_factory=list)
    run_seconds: float = 0  # of its latest run, from start to end
    agreement: Agreement | None = None

    @property
    def label(self) -> str:
        return " + ".join(self.fixes) or "as it was"

    def add(self, session: Session) -> Timings:
        timed = counted_timings(session)
        if timed.basis != "step":
            raise GpulabError("No steps were found.", "Mark them, as docs/reference/steps.md says.")
        wall_ns = session.manifest.passes[timed.timed_by].wall_ns or 0
        ranks = session.query(f"SELECT DISTINCT process FROM {timed.timed_by}.steps")
        self.start_ups_ns.append(wall_ns - sum(timed.figures[STEP][0]) / len(ranks))
        self.run_seconds = wall_ns / 1e9
        for probed in _probed(session):
            self.applied |= probed.get("fixes", {})
            self.withdrawn |= probed.get("withdrawn", {})
            self.chosen |= probed.get("chosen", {})
        self.runs.append(timed)
        self.folders.append(session.folder)
        return timed


class Versions:
    """Runs them as sessions in one folder."""

    def __init__(self, workload: Workload, plan: Plan, folder: Path) -> None:
        self.workload, self.plan, self.folder = workload, plan, folder
        self.deadline = float("inf")
        self.precision = "float32"  # the program's own
        self.original = Version(list(workload.fixes))
        self._fail_anyway: set[str] = set()  # the optional passes that the original fails too
        self._numbers = itertools.count(1)
        self._rounded = functools.cache(lambda unit: self._record(self.original, unit))

    def learn_from(self, signs: Signs, deadline: float = float("inf")) -> None:
        """Take over what a profile of the original has shown."""
        self.deadline, self.precision = deadline, signs.lowest_precision
        self.plan.best_steps = rerun.best_steps(signs.session)

    def profile(self, version: Version, has_gpu: bool) -> Session:
        session = self._run(version, "profile", PROFILE_PASSES[has_gpu])
        version.add(session)
        for name, outcome in session.manifest.passes.items():
            if version is self.original and outcome.exit_code:
                self._fail_anyway.add(name)
            elif outcome.exit_code and name not in self._fail_anyway:  # it may run more steps
                problem = f"With it, the program failed in the {name} pass."
                raise GpulabError(problem, "", first_error(session.folder / name / LOG))
        # Its first pass may have had to compile.
        walls = (each.wall_ns for each in session.manifest.passes.values() if each.wall_ns)
        version.run_seconds = min(walls) / 1e9
        return session

    def outlast_first_uses(self) -> None:
        """Warm up for longer if the original stalled now and then, as for a shape that is new.

        Such a stall is paid once, and is no part of the gain. One that recurs is met again.
        """
        steps, warmup = self.original.runs[-1].figures[STEP][0], self.workload.warmup
        usual_ns = statistics.median(steps)
        slow = [number for number, ns in enumerate(steps, 1) if ns > SLOW_STEP * usual_ns]
        if not 0 < len(slow) <= MOST_FIRST_USES or statistics.fmean(steps) < UNEVEN * usual_ns:
            return
        self.workload.warmup = (USUAL_WARMUP if warmup is None else warmup) + slow[-1]
        with contextlib.suppress(GpulabError):
            session = self._run(self.original, "time", ["baseline"])
            if len(timings(session).figures.get(STEP, [[]])[0]) >= len(steps):
                self.original = Version(self.original.fixes)
                self.original.add(session)
                return
        self.workload.warmup = warmup  # the program ends too soon for that

    def time(self, version: Version, to_compile_seconds: float = math.inf) -> Timings:
        """Time one run. A first one that is plainly too slow is given up."""
        patience, complaint = math.inf, ""
        if not version.runs and fixes.compiles(version.fixes):
            patience, complaint = to_compile_seconds, TOO_LONG_TO_COMPILE
        elif not version.runs and self.original.runs:
            patience = PATIENCE * self.original.run_seconds
            complaint = f"It took over {PATIENCE} times as long, and was ended."
        began = time.monotonic()
        try:
            return version.add(self._run(version, "time", ["baseline"], most_seconds=patience))
        except GpulabError as error:
            was_ended = time.monotonic() - began > max(patience, SHORTEST_TIMEOUT_SECONDS)
            if type(error) is GpulabError and was_ended:
                raise GpulabError(complaint, "") from error
            raise

    @functools.cached_property
    def reference(self) -> tuple[Records, Records]:
        """Two runs of the original, whose difference is the noise floor."""
        return self._record(self.original), self._record(self.original)

    def prove(self, version: Version) -> Agreement:
        if not version.agreement:
            precisions = [self.precision, *(FIXES[name].precision for name in version.fixes)]
            unit = max(
                ROUNDING.get(precision or "", ROUNDING["float32"]) for precision in precisions
            )
            trial = {} if agreement.why_unprovable(*self.reference) else self._record(version)
            rounded = functools.partial(self._rounded, unit)
            version.agreement = agreement.judge(*self.reference, trial, unit, rounded)
        return version.agreement

    def _record(self, version: Version, rounding: float = 0) -> Records:
        env = {"GPULAB_ROUNDING": str(rounding)} if rounding else {}
        return agreement.read_records(self._run(version, "proof", ["proof"], env).folder / "proof")

    def _run(
        self,
        version: Version,
        purpose: str,
        passes: list[str],
        env: dict[str, str] | None = None,
        most_seconds: float = math.inf,
    ) -> Session:
        say(f"\n{purpose.capitalize()}: {version.label}", "bold")
        workload = self.workload.model_copy(deep=True, update={"fixes": version.fixes})
        workload.env |= env or {}
        # What confirms a result may overrun the deadline, but a run that hangs is ended.
        cold_seconds = next(iter(version.start_ups_ns), 0) / 1e9
        longest = PATIENCE * max(cold_seconds, self.original.run_seconds)
        left = min(most_seconds, max(longest, self.deadline - time.monotonic()))
        left = max(SHORTEST_TIMEOUT_SECONDS, left)
        plan = Plan.model_validate(
            self.plan.model_dump(exclude={"id", "folder", "repeats"})
            | {"passes": passes, "optional": [n for n in passes if kind_of(n).is_extra]}
            | {"timeout_seconds": round(min(self.plan.timeout_seconds, left))}
        )
        name = f"{next(self._numbers):02}-{purpose}-{(version.fixes or ['original'])[-1]}"
        try:
            profile(workload, plan, str(self.folder / name))
        finally:
            if workload.code:  # later runs get this content, though its folder be edited meanwhile
                self.workload.code = workload.code.model_copy(update={"host_folder": None})
        return open_session(self.folder / name)


def counted_timings(session: Session) -> Timings:
    """Add the model's calls, if the session counted them."""
    calls = sum(probed.get("calls_per_step", 0) for probed in _probed(session))
    return replace(timings(session), calls_per_step=calls or None)


def _probed(session: Session) -> list[dict[str, Any]]:
    folder = session.folder / "baseline"
    return [json.loads(path.read_bytes()) for path in (*folder.glob(RESULT), *folder.glob(PROBED))]
