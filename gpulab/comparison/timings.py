"""The times that a session offers as evidence, process by process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from gpulab.analysis.blind_spots import recorded_ns
from gpulab.analysis.steps import STEP_TIMES, step_figures
from gpulab.comparison.statistics import Process, typical
from gpulab.session.batches import FROM_INPUTS, batch_of
from gpulab.session.roles import Role, is_untraced, kind_name, source_of
from gpulab.session.session import Session
from gpulab.session.step_clocks import baseline_ends_early

STEP, MEDIAN_STEP = "step time", "median step time"
REQUEST, LOAD = "time per request", "load time"
PROCESS = "whole-process time"
LOAD_FIGURES = {
    REQUEST: "1e9 / nullif(per_second, 0)",
    LOAD: "duration_ns",
    "median latency": "p50_ns",
    "mean latency": "mean_ns",
    "p90 latency": "p90_ns",
    "p95 latency": "p95_ns",
    "p99 latency": "p99_ns",
}
USAGE = "SELECT max(cpu_share) AS cpu_share, max(peak_memory_bytes) AS peak FROM {}.usage"
KERNEL_TIME = """
SELECT coalesce(sum(duration_ns), (SELECT sum(total_ns) FROM {name}.kernel_totals))
FROM {name}.kernels
"""


@dataclass(frozen=True)
class Timings:
    basis: str  # step, load, whole-process, span, kernel-time or windows
    timed_by: str  # baseline, or the profiler's pass
    figures: dict[str, list[Process]]  # nanoseconds; the most telling figure comes first
    items_per_step: float | None = None
    item: str = "item"
    each_call: int | None = None  # if the items were counted in the calls of a model
    load: str | None = None
    unsteady: float = 0  # the share of these times that a busier host would have stretched
    peak_memory_bytes: int | None = None
    calls_per_step: float | None = None  # of the model; only where both sides are one program

    @property
    def mean_step_ns(self) -> float:
        return typical(self.figures[STEP], fmean)

    @property
    def processes(self) -> int:
        return max(map(len, self.figures.values()), default=0)


def finished_passes(session: Session) -> list[str]:
    outcomes = session.manifest.passes
    return [
        name
        for name in session.passes
        if name in outcomes
        and (outcomes[name].exit_code == 0 or outcomes[name].state == "imported")
    ]


def timings_of_both(before: Session, after: Session) -> tuple[Timings, Timings]:
    """Time both sides untraced if they can be, and else under a profiler that they share."""
    both = [name for name in finished_passes(before) if name in finished_passes(after)]
    has_baselines = any(map(is_untraced, both)) and not any(
        map(baseline_ends_early, (before, after))
    )
    shared = None if has_baselines else next((name for name in both if _is_profiled(name)), None)
    return timings(before, shared), timings(after, shared)


def timings(session: Session, profiler: str | None = None) -> Timings:
    untraced = (
        [] if baseline_ends_early(session) else [*filter(is_untraced, finished_passes(session))]
    )
    names = [profiler] if profiler else untraced or finished_passes(session)[:1]
    each = [_of_pass(session, name) for name in names]
    batch, timed = batch_of(session), pooled(each)
    items, item = (batch.samples, "sample") if batch and batch.samples else (None, "item")
    if batch and not items:
        items, item = batch.tokens, "token"
    (usage,) = session.query(USAGE.format(next(iter(session.baselines), "main")))
    return replace(
        timed,
        load=session.manifest.workload.load,
        items_per_step=items,
        each_call=batch.each_call if batch and batch.read_from == FROM_INPUTS else None,
        item=session.manifest.workload.details.get("item", item),
        unsteady=_unsteady_share(session, timed, usage["cpu_share"]),
        peak_memory_bytes=usage["peak"],
    )


def _unsteady_share(session: Session, timed: Timings, cpu_share: float | None) -> float:
    """Time in which a GPU works, or the program sleeps, does not depend on the host's load."""
    if timed.basis == "kernel-time":
        return 0
    busy = step_figures(session)["gpu_busy_share"] if session.work.lanes else None
    return min(1 - (busy or 0), 1 if cpu_share is None else cpu_share)


def pooled(runs: Sequence[Timings]) -> Timings:
    """Join several runs of one workload, keeping the figures that all of them have."""
    figures = {
        label: [process for run in runs for process in run.figures[label]]
        for label in runs[0].figures
        if all(label in run.figures for run in runs)
    }
    peaks = [run.peak_memory_bytes for run in runs if run.peak_memory_bytes]
    calls = [run.calls_per_step or 0 for run in runs]
    return replace(
        runs[0],
        figures=figures,
        peak_memory_bytes=max(peaks, default=None),
        calls_per_step=geometric_mean(calls) if all(calls) else None,
    )


def ratio_of_calls(before: Timings, after: Timings) -> float | None:
    old, new = before.calls_per_step, after.calls_per_step
    return new / old if old and new else None


def of_steps(processes: list[Process], timed_by: str = "baseline") -> Timings:
    return Timings("step", timed_by, {STEP: processes, MEDIAN_STEP: processes})


def _of_pass(session: Session, name: str) -> Timings:
    timed_by = kind_name(name)

    def of(basis: str, figures: dict[str, Process]) -> Timings:
        return Timings(basis, timed_by, {label: [ns] for label, ns in figures.items() if ns})

    def load(column: str) -> Process:
        return _times(session, f"SELECT {column} FROM {name}.load")

    if load("duration_ns"):
        return of("load", {label: load(column) for label, column in LOAD_FIGURES.items()})
    if source_of(name).role is not Role.COUNTERS:
        if steps := _times(session, STEP_TIMES.format(name)):
            return of_steps([steps], timed_by)
        is_sampled = session.query(f"FROM {name}.processes WHERE capture = 'duty-cycle'")
        if is_sampled or session.manifest.workload.duration_seconds:
            return of("windows", {})
        if wall_ns := session.manifest.passes[name].wall_ns:
            return of("whole-process", {PROCESS: [wall_ns]})
        if name == session.profile and (span_ns := recorded_ns(session)):
            return of("span", {"length of the trace": [span_ns]})
    return of("kernel-time", {"kernel time": _times(session, KERNEL_TIME.format(name=name))})


def _is_profiled(name: str) -> bool:
    return source_of(name).role in (Role.PROFILE, Role.COUNTERS)


def _times(session: Session, sql: str) -> Process:
    return [float(ns) for row in session.query(sql) for ns in row.values() if ns and ns > 0]
