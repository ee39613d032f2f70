"""GPU time by operator and shapes. Each kernel is under the innermost operator that launched it."""

import re
from collections import Counter
from typing import cast

import numpy as np
import pyarrow as pa

from gpulab.analysis import basis
from gpulab.analysis.model.peaks import Peaks, peaks_of
from gpulab.analysis.names import TENSOR_CORES, short_name
from gpulab.analysis.sources import Sources
from gpulab.session.arrays import Array, Columns, groups, only
from gpulab.session.session import Session, once_per_session
from gpulab.session.spans import SpanTree
from gpulab.session.summary_format import OperatorTime
from gpulab.session.tables import Row

NO_OPERATOR = "(no operator)"
MOST_ROWS, MOST_KERNELS = 500, 3

COPIES = """
CREATE OR REPLACE TEMP TABLE numbered_operators AS FROM operators
ORDER BY process, thread, start_ns, duration_ns DESC, self_ns;
CREATE OR REPLACE TEMP TABLE numbered_work AS
SELECT process, thread, launched_ns, duration_ns, activity, stack FROM measured
"""
SPANS = """
SELECT rowid AS id, process, thread, start_ns, start_ns + duration_ns AS end_ns,
       (flops IS NOT NULL)::INTEGER AS is_counted
FROM numbered_operators ORDER BY id
"""
LAUNCHES = "SELECT process, thread, launched_ns FROM numbered_work ORDER BY rowid"
# A counted operator's FLOPs go to the one inside it that took longest.
JOINED = """
CREATE OR REPLACE TEMP TABLE operator_work AS
FROM numbered_work POSITIONAL JOIN _owners
JOIN (SELECT activity, kind, name AS kernel FROM activities) USING (activity);

CREATE OR REPLACE TEMP TABLE operator_calls AS
WITH calls AS (
    SELECT operator, any_value(counted) AS counted, sum(duration_ns) AS ns FROM operator_work
    WHERE kind = 'kernel' GROUP BY operator
)
SELECT operator, own.name, own.inputs, coalesce(outer_.dtype, own.dtype) AS dtype,
       if(is_main, outer_.flops, NULL) AS flops, if(is_main, outer_.bytes, own.bytes) AS bytes
FROM (
    SELECT *, counted >= 0
        AND 1 = row_number() OVER (PARTITION BY counted ORDER BY ns DESC, operator) AS is_main
    FROM calls
)
LEFT JOIN numbered_operators AS own ON own.rowid = operator
LEFT JOIN numbered_operators AS outer_ ON outer_.rowid = counted
"""
CALLS = """
SELECT name, inputs, any_value(dtype) AS dtype, count(*) AS count, sum(flops)::DOUBLE AS flops,
       sum(bytes)::DOUBLE AS bytes
FROM operator_calls GROUP BY ALL
"""
WORK = """
SELECT own.name, own.inputs, kind, kernel::VARCHAR AS kernel, stack,
       sum(work.duration_ns)::BIGINT AS ns, count(*) AS count, bool_or(counted >= 0) AS is_counted
FROM operator_work AS work LEFT JOIN numbered_operators AS own ON own.rowid = operator
GROUP BY ALL ORDER BY ALL
"""


class OperatorTimes:
    """Those of the pass that has both operators and kernels, which is opened as `session`.

    `rows` are totals over its measured steps. Each has its `work`, by kernel and stack.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.sources = session, Sources(session)
        self.peaks, self.basis = peaks_of(session), basis.of_work(session)
        session.query(COPIES)
        owners = _owners(session.arrays(SPANS), session.arrays(LAUNCHES))
        session.register("_owners", pa.table(owners))
        session.query(JOINED)
        calls = {(row["name"], row["inputs"]): row for row in session.query(CALLS)}
        work: dict[tuple[str, str], list[Row]] = {}
        for row in session.query(WORK):
            work.setdefault((row["name"], row["inputs"]), []).append(row)
        rows = (_row(calls[key], its, self.peaks) for key, its in work.items() if key in calls)
        self.rows = sorted(rows, key=lambda row: -row["gpu_ns"])
        self.total_ns: int = sum(row["gpu_ns"] for row in self.rows)

    def listed(self, over: basis.Basis) -> list[OperatorTime]:
        """List the largest, as totals over another number of steps."""
        scale = self.basis.mean(1) / over.mean(1)
        return [self._listed(row, scale) for row in self.rows[:MOST_ROWS]]

    def _listed(self, row: Row, scale: float) -> OperatorTime:
        kernels: Counter[str] = Counter()
        for part in row["work"]:
            kernels[short_name(part["kernel"] or "")] += part["ns"] * (part["kind"] == "kernel")
        totals = ("count", "gpu_ns", "copy_ns", "flops", "bytes")
        listed = {key: value for key, value in row.items() if key != "work"}
        listed |= {key: None if row[key] is None else round(row[key] * scale) for key in totals}
        listed["share"] = row["gpu_ns"] / max(1, self.total_ns)
        listed["kernels"] = [name for name, _ in (+kernels).most_common(MOST_KERNELS)]
        listed["source"] = self.sources.costliest((p["stack"], p["ns"]) for p in row["work"])
        return cast(OperatorTime, listed)


@once_per_session
def operator_times(session: Session) -> OperatorTimes | None:
    tables = ("operators", "kernels", "calls")
    names = (n for n in session.passes if all(session.is_stored(t, n) for t in tables))
    name = next(names, None)
    own = Session(session.folder, only=name) if name not in (None, session.profile) else session
    return OperatorTimes(own) if name and own.work.lanes else None


def with_shapes(row: Row) -> str:
    """Name a row briefly, as in "mm [8,16] [16,4] bfloat16"."""
    shapes = " ".join(re.findall(r"\[[\d, ]+\]", row["shapes"] or "")).replace(", ", ",")
    return " ".join(filter(None, [row["name"].removeprefix("aten::"), shapes, row["dtype"]]))


def _owners(spans: Columns, launches: Columns) -> dict[str, Array]:
    """Find each launch's innermost operator, and any around it whose FLOPs are counted."""
    owners = {name: np.full(len(launches["thread"]), -1) for name in ("operator", "counted")}
    for process, its in groups(launches["process"]):
        for thread, places in groups(launches["thread"][its]):
            own = only(spans, (spans["process"] == process) & (spans["thread"] == thread))
            for name, some in (("operator", own), ("counted", only(own, own["is_counted"] > 0))):
                tree = SpanTree(some["start_ns"], some["end_ns"])
                found = tree.innermost_at(launches["launched_ns"][its[places]])
                owners[name][its[places]] = np.r_[some["id"], -1][found]
    return owners


def _row(calls: Row, work: list[Row], peaks: Peaks | None) -> Row:
    kernels = [part for part in work if part["kind"] == "kernel"]
    gpu_ns = sum(part["ns"] for part in kernels)
    dtype = calls["dtype"]
    if calls["flops"] and dtype == "float32":
        heaviest = max(kernels, key=lambda part: part["ns"])["kernel"] or ""
        dtype = "tf32" if _is_tf32(heaviest) and peaks and peaks.flops_for("tf32") else dtype
    row = {"name": calls["name"] or NO_OPERATOR, "shapes": calls["inputs"], "dtype": dtype}
    row |= {"count": calls["count"], "gpu_ns": gpu_ns, "work": work}
    row |= {"copy_ns": sum(part["ns"] for part in work) - gpu_ns}
    # The inputs of other operators say little: one that indexes reads only a part of them.
    row |= {"flops": calls["flops"], "bytes": calls["bytes"] if calls["flops"] else None}
    for amount, peak in (
        ("flops", peaks and peaks.flops_for(dtype)),
        ("bytes", peaks and peaks.bytes),
    ):
        rate = 1e9 * row[amount] / gpu_ns if row[amount] and gpu_ns else None
        row[f"{amount}_per_second"] = rate
        row[f"{amount}_of_peak"] = rate / peak if rate and peak else None
    return row


def _is_tf32(kernel: str) -> bool:
    return bool(TENSOR_CORES.search(kernel) or re.search("nvjet|fmha_cutlass", kernel))
