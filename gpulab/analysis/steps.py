"""How long a step takes, how busy the GPU is meanwhile, and what profiling did to that."""

from typing import Any

from gpulab.session.folder import Session

# A longer pause is not one launch's overhead.
SHORT_GAP_NS = 200_000

# Work on several streams overlaps, so busy time is the union of its intervals. With several GPUs
# the busiest counts. Step 0 is the whole run, in which processes may share a GPU.
GPU_TIME = f"""
WITH placed AS (
    SELECT CASE WHEN step > 0 THEN process END AS owner, step, kind, start_ns,
           start_ns + duration_ns AS end_ns, coalesce(uuid, device::VARCHAR) AS gpu
    FROM measured LEFT JOIN devices USING (process, device)
), ordered AS (
    SELECT *, max(end_ns) OVER (
        PARTITION BY owner, step, gpu ORDER BY start_ns
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ) AS busy_until
    FROM placed
), per_gpu AS (
    SELECT owner, step, count(*) FILTER (kind = 'kernel') AS kernels,
           sum(greatest(0, end_ns - greatest(start_ns, busy_until))) AS busy_ns,
           sum(start_ns - busy_until) FILTER (start_ns - busy_until BETWEEN 0 AND {SHORT_GAP_NS})
               AS short_gaps_ns
    FROM ordered GROUP BY owner, step, gpu
), per_step AS (
    SELECT sum(kernels) AS kernels, max(busy_ns) AS busy_ns,
           coalesce(arg_max(short_gaps_ns, busy_ns), 0) AS short_gaps_ns
    FROM per_gpu GROUP BY owner, step
), counted AS (
    -- A step that launched nothing counts too.
    SELECT greatest(1, count(*)) AS steps FROM steps
    WHERE NOT is_warmup AND process IN (SELECT process FROM measured WHERE step > 0)
)
SELECT (sum(kernels) / steps)::BIGINT AS kernels, (sum(busy_ns) / steps)::BIGINT AS gpu_busy_ns,
       (sum(short_gaps_ns) / steps)::BIGINT AS short_gaps_ns
FROM counted LEFT JOIN per_step ON true GROUP BY steps
"""

SPAN = """
SELECT max(start_ns + duration_ns) - min(start_ns) AS span_ns FROM (
    SELECT start_ns, duration_ns FROM measured UNION ALL
    SELECT start_ns, duration_ns FROM calls UNION ALL
    SELECT start_ns, duration_ns FROM operators
)
"""


def step_figures(session: Session) -> dict[str, Any]:
    """Latency comes from the baseline pass where there is one: a profiler stretches the gaps."""
    profile = session.passes[0]
    timed_by = "baseline" if "baseline" in session.passes else profile
    work_is_unmarked = bool(session.query("FROM measured WHERE step = 0 LIMIT 1"))
    (windows,) = session.query(
        "SELECT max(captured_ns) AS captured_ns FROM processes WHERE capture <> 'all'"
    )

    if not work_is_unmarked and (profiled := _marked(session, profile)):
        # Should only the profiler have seen the marks, its times are all there is.
        timed_by = timed_by if _marked(session, timed_by) else profile
        basis, timed = "step", _marked(session, timed_by)
    elif windows["captured_ns"]:
        # The baseline ran to the end, so it says nothing about a part.
        basis, timed_by = "windows", profile
        timed = profiled = _once(windows["captured_ns"])
    else:
        basis = "whole-process"
        timed, profiled = (_once(_wall_time(session, name)) for name in (timed_by, profile))

    (gpu,) = session.query(GPU_TIME)
    has_share = gpu["gpu_busy_ns"] is not None and timed["mean_ns"] > 0
    was_profiled = profile != "baseline"
    return {
        "basis": basis,
        "timed_by": timed_by,
        **timed,
        "profiled_time_ns": profiled["time_ns"] if was_profiled else None,
        "profiled_mean_ns": profiled["mean_ns"] if was_profiled else None,
        **gpu,
        "gpu_busy_share": min(1, gpu["gpu_busy_ns"] / timed["mean_ns"]) if has_share else None,
    }


def _marked(session: Session, name: str) -> dict[str, Any]:
    (row,) = session.query(
        "SELECT count(*) AS count, median(duration_ns)::BIGINT AS time_ns,"
        " avg(duration_ns)::BIGINT AS mean_ns, min(duration_ns) AS min_ns,"
        f" max(duration_ns) AS max_ns FROM {name}.steps WHERE NOT is_warmup"
    )
    return row if row["count"] else {}


def _once(time_ns: int) -> dict[str, Any]:
    return {"count": 1, **dict.fromkeys(["time_ns", "mean_ns", "min_ns", "max_ns"], time_ns)}


def _wall_time(session: Session, name: str) -> int:
    """A file that somebody else recorded has none, so its first to last event serves."""
    return session.manifest.passes[name].wall_ns or session.query(SPAN)[0]["span_ns"] or 0
