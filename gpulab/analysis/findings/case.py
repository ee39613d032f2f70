"""What a rule is given, and what it gives back."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpulab.analysis.budget import Budget
from gpulab.analysis.busy import exposed_ns
from gpulab.analysis.causes import SIDE_JOBS
from gpulab.analysis.model.collectives import collectives
from gpulab.analysis.names import short_name
from gpulab.analysis.program_kind import is_serving
from gpulab.analysis.sources import Sources
from gpulab.analysis.stack_meaning import Meanings
from gpulab.analysis.steps import step_count
from gpulab.session.session import Session
from gpulab.session.summary_format import Collective, Counters, Place, Steps
from gpulab.session.tables import Row
from gpulab.units import format_share, format_time

# Less than this share of a step is not worth anybody's afternoon.
WORTH_A_LOOK = 0.1
KERNELS = "measured_kernels"
SCOPES = {"step": "a step", "load": "the load", "windows": "the capture"}

SAMPLES = """
WITH timed AS (
    SELECT start_ns, duration_ns FROM {name}.steps WHERE NOT is_warmup
    UNION ALL SELECT start_ns, duration_ns FROM {name}.load
)
SELECT samples.* FROM {name}.{table} AS samples,
     (SELECT min(start_ns) AS began, max(start_ns + duration_ns) AS ended FROM timed)
WHERE coalesce(start_ns BETWEEN began AND ended, true)
"""


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    advice: str  # its first sentence is the change to make
    most_saved_ns: float = 0
    source: Place | None = None
    most_saved_bytes: float = 0
    process: int | None = None  # if it is about one of them
    between_steps_ns: float = 0  # of the time that it saves


class Slice(NamedTuple):
    name: str
    memory_bytes: int
    compute_share: float


@dataclass(frozen=True)
class Hardware:
    """Other hardware that the workload could run on."""

    larger_machine: str | None = None  # in words: one with the same GPU and more CPUs
    slices: tuple[Slice, ...] = ()


@dataclass
class Case:
    """Without step marks, the whole run or load is the one step."""

    session: Session
    steps: Steps
    counters: Counters | None
    hardware: Hardware

    def __post_init__(self) -> None:
        self.work, self.sources = self.session.work, Sources(self.session)

    @cached_property
    def kernels(self) -> list[Row]:
        """By name and stack. Shapes that vary from step to step would make too many rows."""
        return self.session.query(
            "SELECT name, stack, sum(count)::BIGINT AS count, sum(total_ns)::BIGINT AS total_ns"
            " FROM measured_kernels GROUP BY ALL ORDER BY 4 DESC, 1, 2"
        )

    @cached_property
    def copies(self) -> list[Row]:
        """Those to and from the host, but for a checkpoint's or a log's, which have their rules."""
        rows = self.session.query(
            "SELECT activity, name, bytes, host_memory, stack, count, total_ns FROM measured_totals"
            " WHERE kind = 'copy' AND name <> 'DtoD' ORDER BY total_ns DESC, activity, caller"
        )
        return [row for row in rows if self.meanings.of(row["stack"]).cause not in SIDE_JOBS]

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.session, self.steps)

    @cached_property
    def collectives(self) -> list[Collective]:
        return collectives(self.session)

    @cached_property
    def meanings(self) -> Meanings:
        return Meanings(self.sources)

    @cached_property
    def is_serving(self) -> bool:
        return is_serving(self.session)

    @cached_property
    def step_count(self) -> int:
        return step_count(self.session)

    @cached_property
    def step_ns(self) -> float:
        """Return a step's time. Kernels with no timeline are all that is known of it."""
        is_timed = self.work.lanes or not self.kernels
        return self.steps["time_ns"] if is_timed else self.gpu_ns(total_ns(self.kernels))

    @cached_property
    def seen_ns(self) -> float:
        """Return a step's time less any stall that the profile lacks, which must hide no fault."""
        return self.step_ns - self.budget.unseen_ns

    @property
    def busy_ns(self) -> float:
        share = self.steps["gpu_busy_share"]
        return self.step_ns if share is None else self.step_ns * share

    @property
    def scope(self) -> str:
        is_timed = self.work.lanes or not self.kernels
        return SCOPES.get(self.steps["basis"], "the run") if is_timed else "the profile"

    def has(self, table: str) -> bool:
        """Say whether a view, or a table of any pass, has rows."""
        return self.session.has_rows(table) or bool(self.session.pass_with(table))

    def gpu_ns(self, total: float) -> float:
        """Scale a total down to one GPU's part in one step."""
        lanes = self.work.lanes
        gpus = len(lanes) / len({lane.owner for lane in lanes}) if lanes else 1
        return total / self.step_count / gpus

    def exposed_ns(self, rows: list[Row]) -> float:
        """Return how long these rows' activities had a GPU to themselves in one step."""
        if not (rows and self.work.lanes):
            return self.gpu_ns(total_ns(rows))
        chosen = np.isin(np.arange(len(self.work.activities)), [row["activity"] for row in rows])
        lanes = (lane.measured for lane in self.work.lanes)
        return self.gpu_ns(sum(exposed_ns(ran, chosen[ran["activity"]]) for ran in lanes))

    def idle_ns(self, total: float, cause: str) -> float:
        """Scale a cause's idle time down to one step's part, less what tracing added to it."""
        return total * self.budget.scales[cause]

    def cost_at(self, stacks: Iterable[int | None], causes: Collection[str]) -> float:
        """Return what these causes cost a step at the lines of these stacks."""
        lines = set(map(self._line_key, set(stacks))) - {None}
        costs = (item for item in self.budget.costs.items() if item[0].cause in causes)
        return sum(ns for charge, ns in costs if self._line_key(charge.stack) in lines)

    def _line_key(self, stack: int | None) -> object:
        return tuple((f["file"], f["line"]) for f in self.sources.charged_frames(stack)) or None

    def is_compiled(self, stack: int | None) -> bool:
        return any("torch/_dynamo/" in (f["file"] or "") for f in self.sources.outwards(stack))

    def matters(self, saved_ns: float) -> bool:
        return saved_ns >= WORTH_A_LOOK * self.seen_ns > 0

    def matters_on_gpu(self, saved_ns: float) -> bool:
        """Judge a saving against busy time: on an idle GPU it is what would matter next."""
        return saved_ns >= max(WORTH_A_LOOK * self.busy_ns, WORTH_A_LOOK**2 * self.step_ns, 1)

    def part(self, time_ns: float) -> str:
        """Word a time as in "3 ms (25%) of a step"."""
        share = format_share(min(1, time_ns / max(1, self.step_ns)))
        return f"{format_time(time_ns)} ({share}) of {self.scope}"

    def times(self, count: float) -> str:
        each = max(1, round(count / self.step_count))
        return "once" if each == 1 else f"{each:,} times"

    def source(self, costs: Iterable[tuple[int | None, float]]) -> Place | None:
        """Return the line whose stacks cost most."""
        return self.sources.costliest(costs)

    def source_of(self, rows: list[Row]) -> Place | None:
        return self.source((row["stack"], row["total_ns"]) for row in rows)

    def source_of_callers(self, costs: Counter[int]) -> Place | None:
        stacks = self.work.callers["stack"]
        return self.source((stacks[caller].as_py(), cost) for caller, cost in costs.items())

    def kernels_named(self, test: Callable[[str], object]) -> list[Row]:
        names = set(filter(test, {row["name"] or "" for row in self.kernels}))
        return [row for row in self.kernels if row["name"] in names]

    def samples(self, table: str) -> list[Row]:
        """Return telemetry from the measured part of the untraced runs, or else of the profile."""
        names = self.session.baselines or [self.session.profile]
        queries = (SAMPLES.format(name=name, table=table) for name in names)
        return [row for query in queries for row in self.session.query(query)]


Check = Callable[[Case], Finding | None]


class Rule(NamedTuple):
    check: Check
    needs: Sequence[str]
    tries: Sequence[str]


RULES: dict[str, Rule] = {}  # by the finding's ID


def rule(
    name: str, tries: Sequence[str] = (), needs: Sequence[str] = (KERNELS,)
) -> Callable[[Check], Check]:
    """Register a rule, which runs only on sessions that have rows in all the tables it `needs`.

    Its docstring goes into the manual: when it is reported, then what `It saves:`.
    `tries` are switches for `sweep --advice`, as --set takes them. Three values stand for what
    suits the session: batch=larger, dtype=half and workers=cpus.
    """

    def register(check: Check) -> Check:
        RULES[name] = Rule(check, needs, tries)
        return check

    return register


def total_ns(rows: list[Row]) -> int:
    return sum(row["total_ns"] or 0 for row in rows)


def heaviest(rows: list[Row]) -> str:
    """Name the kernel that takes most time, as evidence quotes it."""
    by_name: Counter[str] = Counter()
    for row in rows:
        by_name[row["name"]] += row["total_ns"] or 0
    return quoted(by_name.most_common(1)[0][0])


def quoted(kernel: str | None) -> str:
    name = short_name(kernel or "unnamed")
    return f"`{name if len(name) <= 60 else name[:57] + '...'}`"
