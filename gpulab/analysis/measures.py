"""The quantities that are added up by call stack, for flame graphs, top lines and exports."""

from collections.abc import Iterator

import pyarrow as pa

from gpulab.analysis import causes
from gpulab.analysis.idle import account_for_gpu
from gpulab.analysis.model.memory import TITLES as MEMORY_TITLES
from gpulab.analysis.model.memory import memory_of, peak_rows
from gpulab.analysis.scope import while_measuring
from gpulab.analysis.span_paths import SpanPaths
from gpulab.analysis.stacks import Measure
from gpulab.session.session import Session

WORTH_NESTING = 0.01  # the share of GPU time without a stack

WORK = "SELECT *, count AS calls, total_ns AS total FROM measured_totals"
NESTED_WORK = """
FROM (
    SELECT activity, caller, path, count(*) AS calls, sum(duration_ns) AS total
    FROM nest_launches GROUP BY ALL
) JOIN activities USING (activity) JOIN callers USING (caller)
"""
STACKLESS = """
SELECT sum(total_ns) FILTER (stack IS NULL AND thread IS NOT NULL) / sum(total_ns) AS share
FROM measured_totals
"""
OPERATOR_SPANS = "(SELECT rowid AS span, * FROM nest_spans WHERE kind = 'operator')"
SELF_TIME = f"""
SELECT path, count(*) AS calls, sum(self_ns) AS total
FROM {while_measuring(OPERATOR_SPANS, or_all=True)} JOIN nest_placed USING (span) GROUP BY path
"""
UNNESTED_SELF_TIME = f"""
SELECT 'other' AS kind, '(shorter operators)' AS name,
       count(*) - (SELECT coalesce(sum(calls), 0) FROM stack_parts) AS calls,
       sum(self_ns) - (SELECT coalesce(sum(total), 0) FROM stack_parts) AS total
FROM {while_measuring("operators", or_all=True)}
"""
IDLE = "SELECT stack, 'other' AS kind, name, 1 AS calls, total FROM idle_time"
PEAK = "SELECT stack, 'other' AS kind, name, 1 AS calls, total FROM peak_blocks"
# Workers take no steps, so they go by those of the processes that do.
RUNNING = """
SELECT stack, count(*) AS calls, sum(duration_ns) AS total FROM {0}.samples, (
    SELECT min(start_ns) AS first_ns, max(start_ns + duration_ns) AS last_ns
    FROM {0}.steps WHERE NOT is_warmup
) WHERE state = 'running' AND coalesce(start_ns BETWEEN first_ns AND last_ns, true) GROUP BY stack
"""


def _gpu_rows(session: Session) -> Iterator[str]:
    """Put a launch without a stack under the ranges and operators that were open at the time."""
    lacks_stacks = (session.query(STACKLESS)[0]["share"] or 0) > WORTH_NESTING
    if lacks_stacks and (paths := SpanPaths(session)):
        for part in paths.launches():
            session.register("nest_launches", part)
            yield NESTED_WORK
    else:
        yield WORK


def _operator_rows(session: Session) -> list[str]:
    SpanPaths(session)
    return [SELF_TIME, UNNESTED_SELF_TIME]


def _idle_rows(session: Session) -> list[str]:
    accounts = account_for_gpu(session)
    rows = [(c.stack, causes.TITLES[c.cause], ns) for c, ns in accounts.idle.items()]
    rows.append((None, causes.TITLES[causes.UNEXPLAINED], sum(accounts.long_gaps)))
    stack, name, total = zip(*rows, strict=True)
    table = {"stack": pa.array(stack, pa.int32()), "name": name, "total": total}
    session.register("idle_time", pa.table(table))
    return [IDLE]


def _peak_rows(session: Session) -> list[str]:
    memory = memory_of(session)
    assert memory, "The measure is only asked for where there are allocations."
    rows = peak_rows(memory)
    titles = pa.array(MEMORY_TITLES.values()).take(rows["kind"])
    stacks = pa.array(rows["stack"], mask=rows["stack"] < 0)
    session.register(
        "peak_blocks", pa.table({"stack": stacks, "name": titles, "total": rows["bytes"]})
    )
    return [PEAK]


def _running_rows(session: Session) -> list[str]:
    return [RUNNING.format(session.pass_for("samples"))]


GPU_TIME = Measure(
    "gpu", "GPU time", "nanoseconds", "launches", "measured_kernels", WORK, _gpu_rows
)
OPERATOR_TIME = Measure(
    "cpu", "Operator time", "nanoseconds", "calls", "operators", UNNESTED_SELF_TIME, _operator_rows
)
IDLE_TIME = Measure("idle", "Idle time", "nanoseconds", "causes", "kernels", IDLE, _idle_rows)
CPU_TIME = Measure(
    "python", "CPU time", "nanoseconds", "samples", "samples", RUNNING.format("main"), _running_rows
)
PEAK_MEMORY = Measure("memory", "Peak memory", "bytes", "blocks", "allocations", None, _peak_rows)
# Those of extra passes.
MEASURES: list[Measure] = []


def own_measure(session: Session) -> Measure:
    return GPU_TIME if session.has_rows(GPU_TIME.table) else OPERATOR_TIME


def measures_of(session: Session) -> list[Measure]:
    """Return the measures that a session has. The profile's own comes first."""
    own, *extra = (
        m if session.has_rows(m.table) else None for m in (own_measure(session), *MEASURES)
    )
    has_idle_stacks = session.work.lanes and session.is_stored("frames")
    has_idle_stacks = has_idle_stacks and any(c.stack for c in +account_for_gpu(session).idle)
    is_sampled = session.is_stored("samples") and session.query(
        f"{_running_rows(session)[0]} LIMIT 1"
    )
    memory = memory_of(session)
    found = [own, IDLE_TIME if has_idle_stacks else None, CPU_TIME if is_sampled else None]
    found += [PEAK_MEMORY if memory and memory.peak_bytes else None, *extra]
    return [measure for measure in found if measure]


def prefix(measure: Measure) -> str:
    """Return what sets a measure's section and files apart from those of the profile's own."""
    return "" if measure in (GPU_TIME, OPERATOR_TIME) else f"{measure.name}-"
