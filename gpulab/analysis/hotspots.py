"""Where the measured time goes: by kernel, by source line, and on a CPU by operator."""

import re
from collections import defaultdict
from typing import Any

from gpulab.analysis.names import short_name
from gpulab.session.folder import Session

TOP = 25
Row = dict[str, Any]

# A launch is charged to the innermost frame outside these.
FRAMEWORK = re.compile(
    r"/(site|dist)-packages/(torch|triton|jax|jaxlib|cupy|numba)/|/torchinductor_|^<frozen "
    r"|/lib/python3[.\d]*/(?!site-packages|dist-packages)|/libcu\w+\.so"
)
RUNTIME_FUNCTION = re.compile(r"(__|lib)?cuda(rt|[A-Z])|__device_stub|\?$")

OPERATORS = """
WITH in_steps AS (
    SELECT * FROM operators AS o
    WHERE EXISTS (
        FROM steps AS s
        WHERE s.process = o.process AND NOT is_warmup
          AND o.start_ns BETWEEN s.start_ns AND s.start_ns + s.duration_ns
    )
), counted AS (
    FROM in_steps UNION ALL FROM operators WHERE NOT EXISTS (FROM in_steps)
)
SELECT name, count(*) AS count, sum(self_ns)::BIGINT AS total_ns FROM counted GROUP BY name
"""


def top_kernels(session: Session) -> list[Row]:
    rows = session.query(
        "SELECT name, count(*) AS count, sum(duration_ns)::BIGINT AS total_ns"
        " FROM measured WHERE kind = 'kernel' GROUP BY name"
    )
    return [{"short_name": short_name(row["name"]), **row} for row in _ranked(rows)]


def top_lines(session: Session) -> list[Row]:
    """Kernels from a thread with no stack, such as autograd's, go under that thread's name."""
    frames = {row["frame"]: row for row in session.query("FROM frames")}
    launches = session.query(
        "SELECT stack, threads.name AS thread, count(*) AS count,"
        " sum(duration_ns)::BIGINT AS total_ns"
        " FROM measured LEFT JOIN threads USING (process, thread)"
        " WHERE kind = 'kernel' GROUP BY ALL"
    )
    totals: dict[tuple[Any, ...], Row] = defaultdict(lambda: {"count": 0, "total_ns": 0})
    for launch in launches if frames else ():
        frame = _responsible_frame(frames, launch["stack"])
        place = {key: frame.get(key) for key in ("file", "line", "function")}
        place["thread"] = None if frame else launch["thread"]
        total = totals[tuple(place.values())]
        total |= place | {key: total[key] + launch[key] for key in ("count", "total_ns")}
    return _ranked(list(totals.values()))


def operator_figures(session: Session) -> Row:
    """Self time: an operator is not charged for those that it calls."""
    rows = session.query(OPERATORS)
    totals = {key: sum(row[key] for row in rows) for key in ("count", "total_ns")}
    return totals | {"top": _ranked(rows)}


def _responsible_frame(frames: dict[int, Row], stack: int | None) -> Row:
    innermost = frame = frames.get(stack or 0, {})
    while frame:
        caller = frames.get(frame["caller"], {})
        # Code that was generated, as Triton's launchers are, belongs to whoever called it.
        is_generated = frame["file"] == "<string>" and caller.get("file", "<string>") != "<string>"
        is_stub = RUNTIME_FUNCTION.match(frame["function"]) is not None
        if not (is_generated or is_stub or FRAMEWORK.search(frame["file"])):
            return frame
        frame = caller
    return innermost


def _ranked(rows: list[Row]) -> list[Row]:
    whole = sum(row["total_ns"] for row in rows) or 1
    rows = sorted(rows, key=lambda row: (-row["total_ns"], str(row)))[:TOP]
    return [row | {"share": row["total_ns"] / whole} for row in rows]
