"""Chooses the steps of a file recorded elsewhere, where its own marks do not serve.

They are stored as the table `step_marks`, which takes the place of those marks.
"""

import difflib
import re
from itertools import pairwise

import numpy as np

from gpulab.analysis.names import short_name
from gpulab.analysis.periods import find_period
from gpulab.errors import GpulabError
from gpulab.session.arrays import Array, Columns, groups, integers, only, part, sort_by
from gpulab.session.clock_checks import DAY_NS
from gpulab.session.flaws import BEFORE_THE_RECORDING
from gpulab.session.session import Session
from gpulab.session.step_names import NUMBER, OF_A_PERIOD
from gpulab.session.tables import Row
from gpulab.session.work import Work
from gpulab.units import format_time, parse_window

# What vLLM and SGLang put around each run of the model. Scheduling lies between them.
ENGINE_RANGES = (r"step\[.*", r"execute_(\d+_)?context_.*")
LOST = -1  # as an activity, and as a name
NAMED = """
SELECT process, thread, start_ns, duration_ns FROM (
    SELECT process, thread, start_ns, duration_ns, name FROM ranges
    UNION ALL SELECT process, thread, start_ns, duration_ns, name FROM operators
)
WHERE regexp_full_match(name, ?) AND duration_ns IS NOT NULL
QUALIFY coalesce(start_ns >= max(start_ns + duration_ns) OVER (
    PARTITION BY process ORDER BY start_ns, duration_ns DESC
    ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
), true)
ORDER BY process, start_ns
"""
HAS_RANGE = "FROM ranges WHERE regexp_full_match(name, ?) LIMIT 1"
LAST_LAUNCH = """
SELECT max(start_ns + duration_ns) AS end_ns FROM calls WHERE process = ? AND kind <> 'sync'
"""
COMMONEST = "SELECT name FROM ranges GROUP BY name ORDER BY sum(duration_ns) DESC, name LIMIT 1000"
OWN = "SELECT process, thread, start_ns, duration_ns FROM steps WHERE NOT is_warmup"
EXTENTS = """
SELECT process, min(start_ns) AS first_ns, max(start_ns + duration_ns) AS last_ns FROM (
    SELECT process, start_ns, duration_ns FROM calls
    UNION ALL SELECT process, start_ns, duration_ns FROM operators
    UNION ALL SELECT process, start_ns, duration_ns FROM ranges
    UNION ALL SELECT process, start_ns, duration_ns FROM measured
) WHERE start_ns IS NOT NULL GROUP BY process
"""
# What our tracer caught in its windows is a sample, and a step must not reach from one to the next.
IN_WINDOWS = "FROM processes WHERE capture NOT IN ('all', 'request') AND captured_ns IS NOT NULL"


def choose_steps(session: Session, range_name: str | None, window: str | None) -> list[Row]:
    """Return the rows of `step_marks`. There are none if the file's own marks serve, or none do."""
    if not (range_name or window) and (session.work.is_in_steps or not session.work.lanes):
        return []
    limits = _limits(session, window) if window else None
    if range_name:
        marks = _named(session, range_name)
    else:
        own = _marked(session.query(OWN), "the file's step marks") if window else []
        marks = own or _of_engine(session) or _of_period(session, limits)
    if not limits:
        return marks
    start, end = limits
    inside = [m for m in marks if start <= m["start_ns"] <= end - m["duration_ns"]]
    if range_name and not inside:
        raise GpulabError(f"No whole `{range_name}` lies in {window}.", "Give a wider --window.")
    if inside:
        return [mark | {"source": f"{mark['source']}, within {window}"} for mark in inside]
    whole = [
        {
            "process": row["process"],
            "start_ns": first,
            "duration_ns": min(end, row["last_ns"]) - first,
        }
        for row in session.query(EXTENTS)
        if (first := max(start, row["first_ns"])) < min(end, row["last_ns"])
    ]
    return _marked(whole, f"the whole of the window {window}")


def _limits(session: Session, window: str) -> tuple[int, int]:
    """Place a window. It counts from the first event, unless the file's clock starts at 0."""
    start, end = parse_window(window)
    if not (extents := session.query(EXTENTS)):
        raise GpulabError("This file has no timeline.", "Leave out --window.")
    first, last = min(e["first_ns"] for e in extents), max(e["last_ns"] for e in extents)
    origin = first if first > DAY_NS else 0
    if origin + start >= last or origin + end <= first:
        recorded = f"{format_time(first - origin)} to {format_time(last - origin)}"
        raise GpulabError(f"Nothing was recorded in {window}.", f"The file runs from {recorded}.")
    return origin + start, origin + end


def _named(session: Session, name: str) -> list[Row]:
    """Take the ranges or operators of this name, or else of it with a number after it."""
    pattern = ".*".join(map(re.escape, name.strip().split("*"))).replace("\\ ", " ")
    for number in ("", f"{NUMBER}+"):
        if rows := session.query(NAMED, f"(?s){pattern}{number}"):
            return _marked(rows, f"the ranges named `{name}`")
    names = [row["name"] for row in session.query(COMMONEST) if row["name"]]
    near = difflib.get_close_matches(name, names) or names[:8]
    raise GpulabError(
        f"The file has no range or operator named {name!r}.",
        f"It has {', '.join(repr(n[:80]) for n in near)}. A * stands for any text."
        if near
        else "It has no ranges at all. Give --window instead.",
    )


def _of_engine(session: Session) -> list[Row]:
    """Run each step from one of an inference engine's ranges to the next."""
    patterns = [p for p in ENGINE_RANGES if session.query(HAS_RANGE, p)]
    rows = session.query(NAMED, patterns[0]) if patterns else []
    marks = []
    for process in sorted({row["process"] for row in rows}):
        own = [row for row in rows if row["process"] == process]
        edges = [row["start_ns"] for row in own]
        if len(own) == 1:  # else the last is left out, since it lacks what follows the others
            last_launch = session.query(LAST_LAUNCH, process)[0]["end_ns"] or 0
            edges.append(max(edges[0] + own[0]["duration_ns"], last_launch))
        marks += _between(process, edges)
    return _marked(marks, "the inference engine's runs of its model")


def _of_period(session: Session, limits: tuple[int, int] | None) -> list[Row]:
    """Cut every process's launches at the same kernel: the one that begins the repeating part."""
    work = session.work
    if not limits and session.query(IN_WINDOWS):
        return []
    names = work.activities["name"].combine_chunks()
    is_kernel = np.r_[work.where("kind", "kernel".__eq__), True]
    name_of = np.r_[integers(names), LOST]
    period, marks = None, []
    for process, ran in _busiest_gpus(session):
        ran = _with_lost_work(work, process, ran)
        first, last = limits or (BEFORE_THE_RECORDING + 1, -BEFORE_THE_RECORDING)
        sort_by(ran, ran["launched_ns"])
        ran = part(ran, *np.searchsorted(ran["launched_ns"], [first, last + 1]).tolist())
        places = np.flatnonzero(is_kernel[ran["activity"]])
        sequence = name_of[ran["activity"][places]]
        if not period or period.name not in sequence:
            period = find_period(sequence, *_gpu_time(ran, places))
        starts = np.unique(ran["launched_ns"][places[period.starts(sequence)]]) if period else ()
        if not period or len(starts) < 2:
            return []
        marks += _between(process, list(map(int, starts)))
    kernel = short_name(names.dictionary[period.name].as_py())[:60] if period else ""
    return _marked(marks, f"{OF_A_PERIOD}, from one `{kernel}` to the next")


def _busiest_gpus(session: Session) -> list[tuple[int, Columns]]:
    """Return each process's work on the GPU that it uses most, the busiest process first."""
    process_of = integers(session.work.activities["process"].combine_chunks())
    found: dict[int, Columns] = {}
    for lane in session.work.lanes:
        ran = {name: lane.measured[name] for name in ("launched_ns", "duration_ns", "activity")}
        shares = groups(process_of[ran["activity"]]) if lane.processes[1:] else ()
        for process, own in [(p, only(ran, at)) for p, at in shares] or [(lane.processes[0], ran)]:
            found[process] = max(found.get(process, own), own, key=_size)
    return sorted(found.items(), key=lambda pair: -_size(pair[1]))


def _with_lost_work(work: Work, process: int, ran: Columns) -> Columns:
    """Copy, and add the launches whose work is missing, which keep their place in a period."""
    launched = work.lost["launched_ns"][work.lost["process"] == process]
    lost = {"launched_ns": launched, "duration_ns": 0 * launched, "activity": 0 * launched + LOST}
    return {name: np.r_[ran[name], lost[name]] for name in lost}


def _size(ran: Columns) -> int:
    return len(ran["activity"])


def _gpu_time(ran: Columns, kernels: Array) -> tuple[Array, int]:
    """Return each kernel's time with that of the copies after it, and the time of all work."""
    times = np.add.reduceat(ran["duration_ns"], kernels) if len(kernels) else kernels
    return times, int(ran["duration_ns"].sum())


def _between(process: int, starts: list[int]) -> list[Row]:
    return [
        {"process": process, "start_ns": start, "duration_ns": end - start}
        for start, end in pairwise(starts)
    ]


def _marked(rows: list[Row], source: str) -> list[Row]:
    return [row | {"source": source} for row in rows]
