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
)
SELECT quantile_disc(kernels, 0.5)::BIGINT AS kernels, median(busy_ns)::BIGINT AS gpu_busy_ns,
       median(short_gaps_ns)::BIGINT AS short_gaps_ns
FROM per_step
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
    (unmarked,) = session.query("SELECT count(*) AS work FROM measured WHERE step = 0")
    marked = not unmarked["work"] and all(_marked(session, p) for p in {profile, timed_by})
    timing = _marked if marked else _whole_process

    figures: dict[str, Any] = {"basis": "step" if marked else "whole-process", "timed_by": timed_by}
    figures |= timing(session, timed_by)
    figures["profiled_time_ns"] = (
        timing(session, profile)["time_ns"] if profile != "baseline" else None
    )
    (gpu,) = session.query(GPU_TIME)
    comparable = gpu["gpu_busy_ns"] is not None and marked != bool(unmarked["work"])
    share = (
        min(1, gpu["gpu_busy_ns"] / figures["time_ns"])
        if comparable and figures["time_ns"]
        else None
    )
    return figures | gpu | {"gpu_busy_share": share}


def _marked(session: Session, name: str) -> dict[str, Any]:
    (row,) = session.query(
        "SELECT count(*) AS count, median(duration_ns)::BIGINT AS time_ns,"
        f" min(duration_ns) AS min_ns, max(duration_ns) AS max_ns FROM {name}.steps"
    )
    return row if row["count"] else {}


def _whole_process(session: Session, name: str) -> dict[str, Any]:
    """A file that somebody else recorded has no wall time, so its first to last event serves."""
    time_ns = session.manifest.passes[name].wall_ns
    (windows,) = session.query(
        f"SELECT max(captured_ns) AS captured_ns FROM {name}.processes WHERE capture <> 'all'"
    )
    time_ns = windows["captured_ns"] or time_ns or session.query(SPAN)[0]["span_ns"] or 0
    return {"count": 1, "time_ns": time_ns, "min_ns": time_ns, "max_ns": time_ns}
