"""Where the measured time goes: by kernel, by source line, and on a CPU by operator."""

from collections import defaultdict
from typing import cast

from gpulab.analysis import basis
from gpulab.analysis.names import short_names
from gpulab.analysis.sources import THREAD_NAME, Sources, line_key
from gpulab.analysis.stacks import Measure, add_up, stacks
from gpulab.analysis.totals import MOST_ROWS
from gpulab.session.session import Session
from gpulab.session.summary_format import Hotspot, Line, Measured, Operators, Place
from gpulab.session.tables import Row

TOP = 25
NOWHERE = Place(file=None, line=None, function=None)

BY_STACK = f"""
SELECT stack, {THREAD_NAME} AS thread, sum(calls)::BIGINT AS calls, sum(total)::BIGINT AS total
FROM stack_parts LEFT JOIN {{}}.threads USING (process, thread)
WHERE coalesce(kind NOT IN ('copy', 'memset'), true) GROUP BY ALL
"""
OPERATORS = """
SELECT name, count(*) AS count, sum(self_ns)::BIGINT AS total_ns FROM operators AS o
WHERE {everything} OR EXISTS (
    FROM steps AS s
    WHERE s.process = o.process AND NOT is_warmup
      AND o.start_ns BETWEEN s.start_ns AND s.start_ns + s.duration_ns
)
GROUP BY name
"""


def top_kernels(session: Session) -> list[Hotspot]:
    rows = session.query(
        "SELECT name, sum(count)::BIGINT AS count, sum(total_ns)::BIGINT AS total_ns"
        " FROM measured_kernels GROUP BY name"
    )
    # Told apart among as many as the page lists, so that the two agree.
    shown = short_names(row["name"] or "" for row in _ranked(rows, MOST_ROWS))
    summed = {"summed_over": basis.of_work(session)._asdict()}
    top = [{"short_name": shown[row["name"] or ""], **row, **summed} for row in _ranked(rows)]
    return cast(list[Hotspot], top)


def top_lines(session: Session, measure: Measure) -> list[Line]:
    """Rank source lines. What has no stack, such as autograd's kernels, goes under its thread."""
    schema = session.pass_for(measure.table)
    sources = Sources(session, schema)
    if not any(frame["file"] for frame in sources.frames.values()):
        return []
    add_up(session, measure, with_paths=False)
    key = "total_bytes" if measure.unit == "bytes" else "total_ns"
    totals: dict[tuple[object, ...], Row] = defaultdict(lambda: {"count": 0, key: 0})
    for row in session.query(BY_STACK.format(schema)):
        line = sources.line(row["stack"])
        place = {**(line or NOWHERE), "thread": None if line else row["thread"]}
        total = totals[line_key(cast(Place, place))]
        total |= place | {"count": total["count"] + row["calls"], key: total[key] + row["total"]}
    return cast(list[Line], _ranked(list(totals.values()), key=key))


def measure_figures(session: Session, measure: Measure) -> Measured:
    return {
        "name": measure.name,
        "title": measure.title,
        "unit": measure.unit,
        "total": sum(stack.total for stack in stacks(session, measure, limit=1)),
        "top_lines": top_lines(session, measure),
    }


def operator_figures(session: Session) -> Operators:
    """Rank operators by self time, which leaves out those that they call."""
    rows, summed = [], {}
    if session.is_stored("operators"):
        rows = session.query(OPERATORS.format(everything=False))
        over = basis.of_host(session, "operators") if rows else basis.Basis()
        summed = {"summed_over": over._asdict()}
        rows = rows or session.query(OPERATORS.format(everything=True))
    totals = {key: sum(row[key] for row in rows) for key in ("count", "total_ns")}
    return cast(Operators, totals | {"top": [row | summed for row in _ranked(rows)]})


def _ranked(rows: list[Row], most: int = TOP, key: str = "total_ns") -> list[Row]:
    whole = sum(row[key] for row in rows) or 1
    rows = sorted(rows, key=lambda row: (-row[key], str(row)))[:most]
    return [row | {"share": row[key] / whole} for row in rows]
