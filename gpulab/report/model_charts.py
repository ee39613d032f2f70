"""The operators' roofline, and the course of memory over a step."""

import numpy as np

from gpulab.analysis.model.memory import TITLES, memory_of
from gpulab.analysis.model.operators import operator_times
from gpulab.session.session import Session
from gpulab.session.summary_format import Summary
from gpulab.session.tables import Row

MOST_POINTS = 300


def roofline(session: Session, summary: Summary) -> Row | None:
    times = operator_times(session)
    rows = [row for row in summary["gpu_by_operator"] if row["flops_of_peak"] and row["bytes"]]
    if not (times and times.peaks and rows):
        return None
    points = [
        {
            "name": row["name"],
            "launch": (row["shapes"] or "")[:120],
            "share": row["share"],
            "x": (row["flops"] or 0) / (row["bytes"] or 1),
            "y": row["flops_per_second"],
        }
        for row in rows[:MOST_POINTS]
    ]
    peaks = {times.peaks.flops_for(row["dtype"]) or 0 for row in rows}
    return {"peaks": sorted(peaks, reverse=True), "bandwidth": times.peaks.bytes, "points": points}


def memory_course(session: Session) -> list[Row]:
    """Chart the step that has the peak. Of the moments that share a point, the fullest is drawn."""
    if not (memory := memory_of(session)) or not memory.peak_bytes:
        return []
    around = (step for step in memory.steps if step[0] <= memory.peak_ns <= step[1])
    began = 0 if memory.failure and not memory.steps else memory.times[0]
    first, last = next(around, (began, max(memory.times[-1], memory.peak_ns)))
    times = np.unique(np.r_[memory.blocks["start_ns"], memory.blocks["end_ns"]])
    times = times[(times >= first) & (times <= last)]
    if len(times) < 2:
        return []
    held = memory.held(times)
    points = (times - times[0]) * MOST_POINTS // (times[-1] - times[0] + 1)
    order = np.lexsort((held, points))
    times = times[order[np.r_[np.diff(points[order]) > 0, True]]]
    lines = {"all": memory.held(times)}
    for number, title in enumerate(list(TITLES.values())[:-1]):
        lines[title] = memory.held(times, memory.blocks["kind"] == number)
    drawn = [
        {"name": name, "points": np.c_[times - times[0], sizes].tolist()}
        for name, sizes in lines.items()
        if sizes.any()
    ]
    title = "Allocated by category, around the peak"
    return [{"title": title, "unit": "bytes", "x": "time", "lines": drawn}]
