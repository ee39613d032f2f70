"""summary.json: every figure that the terminal and the report show."""

from typing import Any

from gpulab.analysis import findings, hotspots
from gpulab.analysis.steps import step_figures
from gpulab.analysis.views import add_views
from gpulab.session.folder import Session

FORMAT_VERSION = 1

DEVICES = """
SELECT DISTINCT ON (coalesce(uuid, device::VARCHAR))
       coalesce(name, 'GPU ' || device) AS name, uuid, memory_bytes, multiprocessors, capability
FROM (SELECT DISTINCT process, device FROM kernels) LEFT JOIN devices USING (process, device)
ORDER BY device, uuid
"""
ONE_AFTER_ANOTHER = """
SELECT 1 FROM (SELECT min(start_ns) AS began, max(start_ns) AS ended FROM kernels GROUP BY process)
HAVING max(began) > min(ended)
"""
TOTALS = "SELECT count(*) AS count, coalesce(sum(duration_ns), 0)::BIGINT AS total_ns"
BYTES = "coalesce(sum(bytes), 0)::BIGINT AS bytes"


def summarise(session: Session) -> dict[str, Any]:
    add_views(session)
    (kernels,) = session.query(f"{TOTALS} FROM kernels")
    operators = hotspots.operator_figures(session)
    kind = "gpu" if kernels["count"] else "cpu" if operators["count"] else "timing"
    steps = step_figures(session)
    summary = {
        "format_version": FORMAT_VERSION,
        "session": str(session.folder),
        "kind": kind,
        "workload": session.manifest.workload.label,
        "host": session.manifest.host_name,
        "devices": session.query(DEVICES),
        "kernels": kernels,
        "copies": session.query(f"{TOTALS}, {BYTES} FROM copies")[0],
        "memsets": session.query(f"{TOTALS}, {BYTES} FROM memsets")[0],
        "steps": steps,
        "top_kernels": hotspots.top_kernels(session),
        "top_lines": hotspots.top_lines(session),
        "operators": operators if kind == "cpu" else None,
        "tracing": _tracing(session, steps),
        "warnings": _warnings(session, steps),
    }
    return summary | {"findings": findings.find(summary)}


def _tracing(session: Session, steps: dict[str, Any]) -> dict[str, Any]:
    has_both = steps["timed_by"] == "baseline" and steps["profiled_time_ns"] and steps["time_ns"]
    (windows,) = session.query(
        "SELECT bool_or(capture = 'duty-cycle') AS sampled,"
        " sum(captured_ns) / nullif(sum(observed_ns), 0) AS share"
        " FROM processes WHERE cupti IS NOT NULL AND capture <> 'all'"
    )
    losses = session.query("SELECT reason, sum(count)::BIGINT AS count FROM losses GROUP BY ALL")
    return {
        "pass": session.passes[0],
        "slowdown": steps["profiled_time_ns"] / steps["time_ns"] if has_both else None,
        "sampled": bool(windows["sampled"]),
        "captured_share": windows["share"],
        "lost_records": sum(loss["count"] for loss in losses),
        "losses": losses,
    }


def _warnings(session: Session, steps: dict[str, Any]) -> list[str]:
    messages = [row["message"] for row in session.query("SELECT message FROM warnings")]
    if steps["basis"] == "step" and (steps["gpu_busy_ns"] or 0) > 1.1 * steps["mean_ns"]:
        messages.append(
            "Steps end before their GPU work does, so the step time is too low. "
            "Synchronise inside the step's range."
        )
    if session.manifest.workload.file and session.query(ONE_AFTER_ANOTHER):
        messages.append(
            "The processes in this trace ran one after another, and are added up. "
            "If they are separate runs, give each its own GPULAB_TRACE_DIR."
        )
    return messages
