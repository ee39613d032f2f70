"""A measure's rows, added up by call stack."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from gpulab.analysis.names import short_name
from gpulab.analysis.sources import FRAMEWORK, HOOK, INSTALLED, RUNTIME_FUNCTION, THREAD_NAME
from gpulab.analysis.span_paths import PATHS
from gpulab.session.session import Session
from gpulab.session.summary_format import Unit
from gpulab.session.tables import MODULE_PREFIX, Row

DEEPEST = 200
STACKS_AT_ONCE = 20_000


class Frame(NamedTuple):
    name: str
    kind: str  # code, library, framework, thread, module, range, operator, kernel, copy or other
    file: str = ""  # or a kernel's full name
    line: int = 0


class Measure(NamedTuple):
    name: str
    title: str
    unit: Unit
    counted: str  # what its `calls` are
    table: str  # a session has this measure if this table or view has rows
    # A query that gives `stack`, `calls` and `total`, and any other columns of PARTS.
    rows: str | None  # none if only `nested` can give them
    nested: Callable[[Session], Iterable[str]] | None = None  # the same, with each row's `path`


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # outermost first
    total: int
    calls: int


REST = Frame("(smaller stacks)", "other")
OWN = ("code", "library")

PART = "process|thread|stack|path|kind|name|calls|total"
PARTS = """
CREATE OR REPLACE TEMP TABLE stack_parts (
    process INTEGER, thread BIGINT, stack INTEGER, path BIGINT, kind VARCHAR, name VARCHAR,
    calls BIGINT, total BIGINT
)
"""
RANKED = f"""
CREATE OR REPLACE TEMP TABLE stack_totals AS
SELECT stack, path, kind, stack_parts.name,
       CASE WHEN stack IS NULL AND EXISTS (FROM stack_parts WHERE stack IS NOT NULL)
           THEN {THREAD_NAME} END AS thread_name,
       sum(calls)::BIGINT AS calls, sum(total)::BIGINT AS total
FROM stack_parts LEFT JOIN {{0}}.threads USING (process, thread) WHERE total > 0
GROUP BY ALL ORDER BY total DESC, stack, path, stack_parts.name {{1}}
"""
BATCH = "FROM stack_totals WHERE rowid >= $1 AND rowid < $2"
CALLERS = """
WITH RECURSIVE known AS MATERIALIZED ({table}), reached(id) AS (
    SELECT {start} {batch} UNION SELECT caller FROM reached JOIN known USING (id)
)
FROM known SEMI JOIN reached USING (id)
"""
FRAMES = "SELECT frame AS id, caller, function, file, line FROM {}.frames"


def add_up(session: Session, measure: Measure, with_paths: bool = True) -> None:
    """Fill the table `stack_parts` with a measure's rows."""
    session.query(PARTS)
    nested = measure.nested if with_paths or not measure.rows else None
    for rows in nested(session) if nested else [measure.rows]:
        session.query(f"INSERT INTO stack_parts BY NAME SELECT COLUMNS('^({PART})$') FROM ({rows})")


def stacks(session: Session, measure: Measure, limit: int | None = None) -> Iterator[Stack]:
    """Yield the largest first. Those past the limit follow as one."""
    schema = session.pass_for(measure.table)
    add_up(session, measure)
    session.query(RANKED.format(schema, "" if limit is None else f"LIMIT {limit}"))
    for first in itertools.count(0, STACKS_AT_ONCE):
        yield from (batch := _batch(session, schema, first, first + STACKS_AT_ONCE))
        if len(batch) < STACKS_AT_ONCE:
            break
    (rest,) = session.query(
        "SELECT sum(total)::BIGINT AS total, sum(calls)::BIGINT AS calls FROM ("
        "SELECT total, calls FROM stack_parts WHERE total > 0"
        " UNION ALL SELECT -total, -calls FROM stack_totals)"
    )
    session.query(
        "DROP TABLE stack_parts; DROP TABLE stack_totals; DROP TABLE IF EXISTS nest_spans"
    )
    if rest["total"]:
        yield Stack((REST,), **rest)


def launching_lines(session: Session, table: str) -> dict[int, str]:
    """Return, for each `stack` in this table, its innermost line outside the framework."""
    rows = session.query(
        CALLERS.format(table=FRAMES.format("main"), start="stack", batch=f"FROM {table}")
    )
    code = {row["id"]: (row["caller"], code_frame(row)) for row in rows}
    lines = {}
    for row in session.query(f"SELECT DISTINCT stack FROM {table}"):
        if own := [frame for frame in _chain(code, row["stack"]) if frame.kind in OWN]:
            lines[row["stack"]] = f"{PurePath(own[-1].file).name}:{own[-1].line} {own[-1].name}"
    return lines


def _batch(session: Session, schema: str, first: int, end: int) -> list[Stack]:
    def callers(table: str, start: str) -> list[Row]:
        query = CALLERS.format(table=table, start=start, batch=BATCH)
        return session.query(query, first, end) if any(row[start] for row in rows) else []

    rows = session.query(f"{BATCH} ORDER BY rowid", first, end)
    code = {r["id"]: (r["caller"], code_frame(r)) for r in callers(FRAMES.format(schema), "stack")}
    spans = {r["id"]: (r["caller"], Frame(r["name"], r["kind"])) for r in callers(PATHS, "path")}
    found = []
    for row in rows:
        frames = [Frame(row["thread_name"], "thread")] if row["thread_name"] else []
        frames += _chain(code, row["stack"]) + _chain(spans, row["path"])
        frames += [_work_frame(row["kind"], row["name"] or "")] if row["kind"] else []
        found.append(Stack(tuple(frames), row["total"], row["calls"]))
    return found


def _chain(known: dict[int, tuple[int | None, Frame]], link: int | None) -> list[Frame]:
    frames: list[Frame] = []
    while link in known and len(frames) < DEEPEST:
        link, frame = known[link]
        frames.append(frame)
    return frames[::-1]


def code_frame(row: Row) -> Frame:
    function, file = (row["function"] or "?").removeprefix(MODULE_PREFIX), row["file"] or ""
    if (row["function"] or "").startswith(MODULE_PREFIX):
        return Frame(function, "module")
    if FRAMEWORK.search(file) or HOOK.search(file) or RUNTIME_FUNCTION.match(function):
        kind = "framework"
    else:  # a PyTorch trace's stacks are made of operators, which have no file
        kind = "operator" if not file else "library" if INSTALLED.search(file) else "code"
    return Frame(function, kind, file, row["line"] or 0)


@functools.lru_cache(maxsize=4096)
def _work_frame(kind: str, name: str) -> Frame:
    if kind == "kernel":
        return Frame(short_name(name), kind, name)
    return Frame(name, kind) if kind == "other" else Frame(f"{kind} {name}".strip(), "copy")
