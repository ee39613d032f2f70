"""How long a step takes, how busy the GPU is meanwhile, and what profiling did to that."""

import statistics
from typing import cast

from gpulab.analysis.blind_spots import recorded_ns, unseen_ns
from gpulab.analysis.busy import busy_totals
from gpulab.session.roles import is_untraced, kind_name
from gpulab.session.session import Session
from gpulab.session.step_clocks import baseline_ends_early, clocks
from gpulab.session.summary_format import GpuFigures, Spread, Steps
from gpulab.session.tables import COLUMNS, Row

# A step that launched nothing counts too.
COUNTED = """
SELECT count(*) AS count FROM steps
WHERE NOT is_warmup AND process IN (SELECT process FROM measured_totals)
"""
# Where this share of the time may hold work that the trace lacks, busy time is not known.
MOST_UNSEEN = 0.25
# Tracing lengthens short kernels, but not by this much.
MOST_BUSY = 1.5
FOUND_BY = """
SELECT processes.steps FROM {0}.processes SEMI JOIN (FROM {0}.steps WHERE is_found) USING (process)
ORDER BY process LIMIT 1
"""
STEP_TIMES = """
SELECT time_ns AS duration_ns FROM {}.steps WHERE NOT is_warmup AND time_ns IS NOT NULL
ORDER BY start_ns
"""


def step_count(session: Session) -> int:
    """Count the steps that totals are divided by. Every rank's steps count."""
    return max(1, session.query(COUNTED)[0]["count"]) if session.work.is_in_steps else 1


def step_figures(session: Session) -> Steps:
    """Time the steps, by the baselines if there are any: a profiler stretches the gaps."""
    basis, untraced, profiled = _times(session)
    timed = _spread(untraced or profiled)
    was_profiled = profiled and not is_untraced(session.profile)
    profiled_ns = _spread(profiled)["mean_ns"] if was_profiled else None
    timer = session.baselines[0] if untraced else session.profile
    figures: Steps = {
        "basis": basis,
        "taken_from": session.steps_taken_from if basis == "step" else None,
        "found_by": _found_by(session, timer) if basis == "step" else None,
        "timed_by": kind_name(timer),
        "on_gpu": basis == "step" and bool(clocks(session, timer) - {"cpu"}),
        **timed,
        "profiled_time_ns": profiled_ns,
        "profiled_mean_ns": profiled_ns,
        **_gpu_figures(session),
        "gpu_busy_share": None,
    }
    wall_ns: float = timed["mean_ns"]
    if basis == "load" and profiled_ns and (stretch := slowdown(session, figures)):
        wall_ns = profiled_ns / stretch  # a load of a set length gets less done while it is traced
    if unseen_ns(session) / step_count(session) > MOST_UNSEEN * (profiled_ns or wall_ns):
        figures["gpu_busy_ns"] = figures["short_gaps_ns"] = None
    if figures["gpu_busy_ns"] is not None and wall_ns > 0 and not overfills_step(figures):
        figures["gpu_busy_share"] = min(1, figures["gpu_busy_ns"] / wall_ns)
    return figures


def overfills_step(steps: Steps) -> bool:
    """Say whether the traced work cannot fit in the step that the baseline timed."""
    return steps["basis"] == "step" and (steps["gpu_busy_ns"] or 0) > MOST_BUSY * steps["time_ns"]


def load_figures(session: Session) -> Row | None:
    """Return what a server's load tool measured: the median of the baseline passes."""
    names = [name for name in session.baselines if session.query(f"FROM {name}.load")]
    tables = " UNION ALL ".join(f"FROM {name}.load" for name in names or ["main"])
    rows = session.query(tables)
    figures: Row = {"timed_by": kind_name(next(iter(names), session.profile))}
    for column in [column for column in COLUMNS["load"] if column != "start_ns"]:
        known = [row[column] for row in rows if row[column] is not None]
        middle = statistics.median(known) if known else None
        figures[column] = round(middle) if middle and column.endswith("_ns") else middle
    return figures if rows else None


def slowdown(session: Session, steps: Steps) -> float | None:
    if not (is_untraced(steps["timed_by"]) and steps["profiled_time_ns"] and steps["time_ns"]):
        return None
    untraced, traced = load_figures(session), session.query("FROM load WHERE per_second > 0")
    if untraced and untraced["per_second"] and traced:
        return float(untraced["per_second"] / traced[0]["per_second"])
    return float(steps["profiled_time_ns"] / steps["time_ns"])


def _times(session: Session) -> tuple[str, list[int], list[int]]:
    """Return what is timed, and how long each took without the profiler and with it."""
    untraced, profile = session.baselines, [session.profile]
    has_kernels = session.has_rows("measured_totals")
    is_timed = bool(session.work.lanes) or not has_kernels

    for basis, sql in {"load": "SELECT duration_ns FROM {}.load", "step": STEP_TIMES}.items():
        plain, profiled = (_durations(session, names, sql) for names in (untraced, profile))
        plain = [] if baseline_ends_early(session) else plain
        work_is_unmarked = basis == "step" and session.work.lanes and not session.work.is_in_steps
        if not work_is_unmarked and (profiled if is_timed else plain):
            return basis, plain, profiled if is_timed else []

    (windows,) = session.query(
        "SELECT max(captured_ns) AS ns FROM processes WHERE capture <> 'all'"
    )
    if windows["ns"]:
        # The baseline ran to the end, so it says nothing about a part.
        return "windows", [], [windows["ns"]]
    plain = [_wall_time(session, name) for name in untraced]
    if not is_timed:
        return "whole-process" if plain else "untimed", plain, []
    return "whole-process", plain, [_wall_time(session, session.profile)]


def _found_by(session: Session, name: str) -> str | None:
    rows = session.query(FOUND_BY.format(name))
    return rows[0]["steps"] if rows else None


def _gpu_figures(session: Session) -> GpuFigures:
    (kernels,) = session.query(
        "SELECT sum(if(kind = 'kernel', count, 0))::BIGINT AS count FROM measured_totals"
    )
    totals: Row = {"kernels": kernels["count"], "gpu_busy_ns": None, "short_gaps_ns": None}
    totals |= busy_totals(session.work) if session.work.lanes else {}
    count = step_count(session)
    each = {key: None if total is None else round(total / count) for key, total in totals.items()}
    return cast(GpuFigures, each)


def _durations(session: Session, passes: list[str], sql: str) -> list[int]:
    found = (session.query(sql.format(name)) for name in passes)
    return [row["duration_ns"] for rows_of_pass in found for row in rows_of_pass]


def _spread(times: list[int]) -> Spread:
    some = times or [0]
    mean = round(statistics.fmean(some))  # a median would hide the checkpoint in every tenth step
    return {
        "count": len(times),
        "time_ns": mean,
        "mean_ns": mean,
        "median_ns": round(statistics.median(some)),
        "min_ns": min(some),
        "max_ns": max(some),
    }


def _wall_time(session: Session, name: str) -> int:
    """Return a pass's wall time or, for a file from elsewhere, the span of its events."""
    return session.manifest.passes[name].wall_ns or recorded_ns(session)
