"""Where the mean step goes, by cause and by phase. Each cut adds up to the untraced step."""

import copy
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.causes import Charge
from gpulab.analysis.cpu_activity import LOGGED, CpuActivity
from gpulab.analysis.idle import Accounts, account_for_gpu
from gpulab.analysis.sources import Sources
from gpulab.analysis.steps import overfills_step, step_count
from gpulab.session.arrays import groups, intersect, only, union
from gpulab.session.roles import is_untraced
from gpulab.session.session import Session
from gpulab.session.summary_format import Cost, PhaseCost, Steps

# About the most that tracing adds to one launch.
TRACING_A_LAUNCH_NS = 4000
# Two runs differ. Beyond this, the untraced one did something that the profile did not show.
MOST_STRETCH, MOST_EVEN_STRETCH = 1.25, 2
EVEN, AS_UNEVEN = 1.1, 1.25
MOST_LINES, SMALLEST_LINE = 5, 0.02
T = TypeVar("T")

SAMPLED_STEPS = """
SELECT process, step AS occasion, start_ns, start_ns + duration_ns AS end_ns FROM {0}.steps
WHERE NOT is_warmup AND process IN (SELECT process FROM {0}.samples) ORDER BY start_ns
"""
CPU_PACES_COPIES = """
SELECT 1 FROM measured_totals WHERE kind = 'copy'
HAVING sum(total_ns) FILTER (host_memory = 'pageable') > sum(total_ns) / 2
"""
UNEVENNESS = "SELECT stddev_pop(time_ns) / avg(time_ns) AS spread FROM {}.steps WHERE NOT is_warmup"
PAUSES = """
SELECT avg(greatest(0, pause_ns)) AS mean_ns FROM (
    SELECT start_ns - lag(start_ns + duration_ns) OVER (PARTITION BY process ORDER BY start_ns)
        AS pause_ns
    FROM {}.steps WHERE NOT is_warmup
) WHERE pause_ns IS NOT NULL
"""


class Budget:
    """`costs` are one step's, and `between_steps` those of the pause after it."""

    def __init__(self, session: Session, steps: Steps) -> None:
        self._session, self._steps = session, steps
        self.schema = session.profile if session.work.lanes else session.pass_for("samples")
        self.sources = Sources(session, self.schema)
        self.accounts, self.step_count, traced_ns = Accounts(), step_count(session), 0.0
        if session.work.lanes:
            self.accounts, traced_ns = account_for_gpu(session), steps["profiled_mean_ns"] or 0
        elif steps["basis"] == "step" and not session.has_rows("measured_totals"):
            found = account_for_cpu(session, self.sources, self.schema)
            self.accounts, self.step_count, traced_ns = found
        self._discount_logging(traced_ns)
        self.scales = self._scales(traced_ns)  # from all steps' traced time to one's untraced
        charges = self.accounts.work + self.accounts.idle
        self.costs = {charge: ns * self.scales[charge.cause] for charge, ns in charges.items()}
        if steps["basis"] == "whole-process" and session.work.lanes:
            self._add_start_up(traced_ns)
        rest = steps["mean_ns"] - sum(self.costs.values())
        self.costs[Charge(causes.UNEXPLAINED, phase=causes.UNEXPLAINED)] = max(0, rest)
        # What the untraced steps spent on something that the profiled ones did not do.
        self.unseen_ns = max(0, min(rest, steps["mean_ns"] - traced_ns)) if traced_ns else 0
        self.between_steps = self._between_steps()

    @property
    def steps_of_a_process(self) -> int:
        processes = len({lane.owner for lane in self._session.work.lanes})
        return max(1, round(self.step_count / max(1, processes)))

    def by_cause(self) -> list[Cost]:
        """List the costliest cause first: its costliest lines, and then the rest of it."""
        groups: dict[str, list[tuple[int | None, float]]] = defaultdict(list)
        for charge, ns in self.costs.items():
            groups[charge.cause].append((charge.stack, ns))
        rows, least = [], SMALLEST_LINE * self._steps["mean_ns"]
        for cause, costs in sorted(groups.items(), key=lambda group: -_total(group[1])):
            lines = [(line, ns) for line, ns in self.sources.by_line(costs) if line and ns >= least]
            rest = _total(costs) - _total(lines[:MOST_LINES])
            rows += [((cause, line), ns) for line, ns in [*lines[:MOST_LINES], (None, rest)]]
        return [Cost(cause=c, ns=ns, source=line) for (c, line), ns in self._rounded(rows)]

    def by_phase(self) -> list[PhaseCost]:
        totals = dict.fromkeys(causes.PHASES, 0.0)
        for charge, ns in self.costs.items():
            totals[charge.phase] += ns
        is_a_token = (self._steps["found_by"] or "").startswith("tokens")
        if totals[causes.PREFILL] or is_a_token:
            totals[causes.DECODE] += totals.pop(causes.GENERATION)
        return [PhaseCost(phase=phase, ns=ns) for phase, ns in self._rounded(totals.items())]

    def _rounded(self, rows: Iterable[tuple[T, float]]) -> list[tuple[T, int]]:
        """Round so that the sum stays what it is, and drop what is then nothing."""
        names, times = zip(*rows, strict=True)
        edges = np.r_[0, np.cumsum(times[:-1]).round(), self._steps["mean_ns"]].astype(int)
        return [(name, ns) for name, ns in zip(names, np.diff(edges).tolist(), strict=True) if ns]

    def _discount_logging(self, traced_ns: float) -> None:
        """Take what the profile has beyond the untraced step off the lines that were logged."""
        logged = {c: ns for c, ns in self.accounts.idle.items() if c.detail == LOGGED}
        if not (total := sum(logged.values())):
            return
        excess = (traced_ns - self._steps["mean_ns"]) * self.step_count
        share = min(1, max(0, excess / total)) if is_untraced(self._steps["timed_by"]) else 1
        self.accounts = copy.copy(self.accounts)
        self.accounts.idle = idle = self.accounts.idle.copy()
        for charge, ns in logged.items():
            idle[charge] -= round(ns * share)
            idle[Charge(causes.PROFILER)] += round(ns * share)

    def _scales(self, traced_ns: float) -> Mapping[str, float]:
        """Fit the traced times into the untraced step. Kernels take as long in both."""
        steps, count = self._steps, self.step_count
        if overfills_step(steps):
            return defaultdict(float)
        busy = self.accounts.work.total() / count
        share = steps["gpu_busy_share"]
        fitted = min(busy, steps["mean_ns"] * (1 if share is None else share))
        idle: dict[str, float] = defaultdict(float)
        for charge, ns in self.accounts.idle.items():
            idle[charge.cause] += ns / count
        idle[causes.UNEXPLAINED] = max(0, traced_ns - busy - sum(idle.values()))
        left, room = dict(idle), steps["mean_ns"] - fitted
        if is_untraced(steps["timed_by"]):
            left[causes.PROFILER] = 0
            _cut(left, room, self._stalls_of_the_profile())
            launching = {cause: idle.get(cause, 0) for cause in (causes.LAUNCH, causes.SYNC)}
            _cut(left, room, launching, self.accounts.launches / count * TRACING_A_LAUNCH_NS)
        scales: dict[str, float] = defaultdict(float)
        scales.update(dict.fromkeys(causes.ON_GPU * bool(busy), fitted / max(1, busy) / count))
        if room > sum(left.values()) and self._session.query(CPU_PACES_COPIES):
            copies = (ns for c, ns in self.accounts.work.items() if c.cause == causes.COPIES)
            idle[causes.COPIES] = left[causes.COPIES] = sum(copies) / count
            room += idle[causes.COPIES]
        stretch = min(self._most_stretch(), room / max(1, sum(left.values())))
        scales.update({c: left[c] * stretch / ns / count for c, ns in idle.items() if ns})
        return scales

    def _most_stretch(self) -> float:
        """Let a run's CPU be much slower only if it has no stall that the profile lacks."""
        steps, session = self._steps, self._session
        if steps["count"] < 2 or not (session.baselines and self.schema):
            return MOST_STRETCH
        timed, profiled = (
            session.query(UNEVENNESS.format(name))[0]["spread"] or 0
            for name in (session.baselines[0], self.schema)
        )
        is_alike = steps["mean_ns"] <= EVEN * steps["median_ns"] or timed <= AS_UNEVEN * profiled
        return MOST_EVEN_STRETCH if is_alike else MOST_STRETCH

    def _stalls_of_the_profile(self) -> dict[str, float]:
        """Return by cause the rare stalls, as far as the untraced steps were too even for them."""
        by_step: dict[str, Counter[int]] = defaultdict(Counter)
        for charge, ns in self.accounts.idle.items():
            if charge.occasion is not None and self._steps["basis"] == "step":
                by_step[charge.cause][charge.occasion] += ns
        count = self.steps_of_a_process
        rare = {}
        for cause, times in by_step.items():
            usual = statistics.median([*times.values(), *[0] * (count - len(times))])
            rare[cause] = max(0, times.total() - usual * count) / self.step_count
        allowed = self._steps["mean_ns"] - self._steps["min_ns"]
        share = max(0, 1 - allowed / max(1, sum(rare.values())))
        return {cause: ns * share for cause, ns in rare.items()}

    def _add_start_up(self, traced_ns: float) -> None:
        ran = [lane.measured for lane in self._session.work.lanes]
        working_ns = max((w["start_ns"] + w["duration_ns"]).max() - w["start_ns"][0] for w in ran)
        outside = max(0, traced_ns - working_ns) * self.scales[causes.UNEXPLAINED]
        room = self._steps["mean_ns"] - sum(self.costs.values())
        self.costs[Charge(causes.START_UP)] = max(0, min(float(outside), room))

    def _between_steps(self) -> dict[Charge, float]:
        session, charges = self._session, self.accounts.between_steps
        if not charges.total() or session.query("FROM processes WHERE capture = 'duty-cycle'"):
            return {}
        processes = len({lane.owner for lane in session.work.lanes}) or 1
        traced = charges.total() / max(1, self.step_count - processes)
        untraced = (session.query(PAUSES.format(name))[0]["mean_ns"] for name in session.baselines)
        known = [ns for ns in untraced if ns is not None]
        each = min(traced, statistics.fmean(known)) if known else traced
        return {charge: ns * each / charges.total() for charge, ns in charges.items()}


def account_for_cpu(
    session: Session, sources: Sources, schema: str, processes: list[int] | None = None
) -> tuple[Accounts, int, float]:
    """Share out the steps of a run without a GPU. Return their number and their mean too."""
    accounts, steps = Accounts(), session.arrays(SAMPLED_STEPS.format(schema))
    steps = steps if processes is None else only(steps, np.isin(steps["process"], processes))
    for process, places in groups(steps["process"]):
        cpu, own = CpuActivity(session, sources, schema, process), only(steps, places)
        pauses = only(own, slice(1, None)) | {"start_ns": own["end_ns"][:-1]}
        pauses["end_ns"] = own["start_ns"][1:]
        pauses = intersect(pauses, union(own).outside())
        for pieces, account in ((own, accounts.idle), (pauses, accounts.between_steps)):
            pieces = cpu.take_events(pieces, account)
            cpu.take_samples(pieces, pieces["end_ns"] - pieces["start_ns"], account)
    count = max(1, len(steps["process"]))
    return accounts, count, float((steps["end_ns"] - steps["start_ns"]).sum() / count)


def _cut(
    times: dict[str, float], room: float, parts: dict[str, float], most: float = np.inf
) -> None:
    """Take up to these parts off the times, as far as those exceed the room."""
    whole = sum(parts.values())
    share = max(0, min(sum(times.values()) - room, whole, most)) / max(1, whole)
    for cause, ns in parts.items():
        times[cause] = max(0, times.get(cause, 0) - ns * share)


def _total(costs: Iterable[tuple[object, float]]) -> float:
    return sum(ns for _, ns in costs)
