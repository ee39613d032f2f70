"""summary.json: every figure that the terminal and the report show."""

import textwrap
from typing import cast

from gpulab.analysis import findings, hotspots
from gpulab.analysis import model_figures as model
from gpulab.analysis.counters import counter_figures
from gpulab.analysis.findings.case import Case, Hardware
from gpulab.analysis.measures import GPU_TIME, MEASURES
from gpulab.analysis.steps import load_figures, overfills_step, slowdown, step_figures
from gpulab.analysis.trace_warnings import few_samples, trace_warnings, unseen_stall
from gpulab.session.launches import KINDS
from gpulab.session.manifest import Manifest
from gpulab.session.roles import source_of
from gpulab.session.session import Session
from gpulab.session.step_clocks import baseline_ends_early
from gpulab.session.summary_format import PassState, Steps, Summary, Total, Tracing
from gpulab.session.work import WHICH_GPU
from gpulab.units import format_time

FORMAT_VERSION = 1

DEVICES = f"""
SELECT DISTINCT ON ({WHICH_GPU})
       coalesce(name, ?, 'GPU ' || device) AS name,
       uuid, memory_bytes, multiprocessors, capability
FROM (SELECT DISTINCT process, device FROM activities WHERE kind = 'kernel')
LEFT JOIN devices USING (process, device) LEFT JOIN processes USING (process)
ORDER BY device, uuid
"""
ONE_AFTER_ANOTHER = """
SELECT 1 FROM (SELECT min(start_ns) AS began, max(start_ns) AS ended FROM kernels GROUP BY process)
HAVING max(began) > min(ended)
"""
# Work with a false time did run, so it is counted.
TOTALS = """
SELECT coalesce(sum(count), 0)::BIGINT AS count, coalesce(sum(ns), 0)::BIGINT AS total_ns,
       coalesce(sum(bytes), 0)::BIGINT AS bytes
FROM (
    SELECT count(*) AS count, sum(duration_ns) AS ns, sum({bytes}) AS bytes FROM {table}
    UNION ALL
    SELECT -count_if(reason = 'recorded twice'), -sum(duration_ns),
           -sum(bytes) FILTER (reason = 'recorded twice')
    FROM flawed WHERE kind = '{kind}'
)
"""
KERNEL_TOTALS = """
SELECT coalesce(sum(count), 0)::BIGINT AS count, coalesce(sum(total_ns), 0)::BIGINT AS total_ns
FROM kernel_totals
"""


def summarise(session: Session, hardware: Hardware | None = None) -> Summary:
    kernels = _total(session, "kernels")
    operators = None if kernels["count"] else hotspots.operator_figures(session)
    has_operators = operators and operators["count"]
    if operators and has_operators:
        operators["by_module"] = model.cpu_by_module(session)
    steps, counters = step_figures(session), counter_figures(session)
    case = Case(session, steps, counters, hardware or Hardware())
    summary: Summary = {
        "format_version": FORMAT_VERSION,
        "session": str(session.folder),
        "kind": "gpu" if kernels["count"] else "cpu" if has_operators else "timing",
        "workload": session.manifest.workload.label,
        "host": session.manifest.host_name,
        "devices": session.query(DEVICES, _only_gpu_model(session.manifest)),
        "kernels": kernels,
        "copies": _total(session, "copies"),
        "memsets": _total(session, "memsets"),
        "steps": steps,
        "budget": case.budget.by_cause(),
        "budget_by_phase": case.budget.by_phase(),
        "load": load_figures(session),
        "top_kernels": hotspots.top_kernels(session),
        "top_lines": hotspots.top_lines(session, GPU_TIME),
        "gpu_by_operator": model.gpu_by_operator(session),
        "gpu_by_module": model.gpu_by_module(session),
        "flops": model.flop_figures(session, steps),
        "throughput": model.throughput(session, steps),
        "memory": model.memory_figures(session),
        "collectives": case.collectives,
        "operators": operators if has_operators else None,
        "counters": counters,
        "tracing": _tracing(session, steps),
        "passes": _passes(session.manifest),
        "unsafe_to_share": session.manifest.unsafe_to_share,
        "warnings": [
            *trace_warnings(session, steps),
            *unseen_stall(steps, case.budget.unseen_ns),
            *few_samples(session, steps, case.budget.schema),
            *_warnings(session, steps),
        ],
        "findings": findings.find(case),
    }
    if extra := [measure for measure in MEASURES if session.has_rows(measure.table)]:
        summary["measures"] = [hotspots.measure_figures(session, measure) for measure in extra]
    return summary


def _total(session: Session, table: str) -> Total:
    sql = TOTALS.format(table=table, kind=KINDS[table], bytes=0 if table == "kernels" else "bytes")
    if table == "kernels":
        sql = f"SELECT count, total_ns FROM ({sql})" if session.is_stored(table) else KERNEL_TOTALS
    return cast(Total, session.query(sql)[0])


def _only_gpu_model(manifest: Manifest) -> str | None:
    """Name the host's one model of GPU, since a capture that began late may not."""
    names = {gpu.name for gpu in manifest.host.gpus} if manifest.host else set()
    return names.pop() if len(names) == 1 and not manifest.slice else None


def _passes(manifest: Manifest) -> dict[str, PassState]:
    states = {
        n: PassState(state=one.state, problem=one.problem) for n, one in manifest.passes.items()
    }
    for name, reason in manifest.left_out.items():
        states.setdefault(name, PassState(state="left out", problem=reason))
    return states


def _tracing(session: Session, steps: Steps) -> Tracing:
    (windows,) = session.query(
        "SELECT bool_or(capture = 'duty-cycle') AS sampled,"
        # A requested trace knows nothing of the run around it.
        " sum(captured_ns) / nullif(sum(if(capture = 'request', captured_ns, observed_ns)), 0)"
        " AS share"
        " FROM processes WHERE cupti IS NOT NULL AND capture <> 'all'"
        " AND NOT EXISTS (FROM load)"  # all that a server did under its load was captured
    )
    losses = session.query("SELECT reason, sum(count)::BIGINT AS count FROM losses GROUP BY ALL")
    return {
        "pass": session.profile,
        "slowdown": slowdown(session, steps),
        "sampled": bool(windows["sampled"]),
        "captured_share": windows["share"],
        "lost_records": sum(loss["count"] for loss in losses),
        "losses": losses,
    }


def _warnings(session: Session, steps: Steps) -> list[str]:
    messages = [row["message"] for row in session.query("SELECT message FROM warnings")]
    if baseline_ends_early(session):
        messages.append(
            "The marked steps end before their GPU work does, so the step time comes from the "
            "traced kernels. For an untraced time, wait for the GPU inside the step's range."
        )
    if steps["taken_from"] and session.has_periods:
        messages.append(
            f"The file marks no steps, so they are taken from {steps['taken_from']}. That may "
            "be one layer in a short recording, or several steps if something recurs only every "
            "few. `--step` or `--window` chooses others."
        )
    elif steps["taken_from"]:
        messages.append(f"The steps are {steps['taken_from']}.")
    if overfills_step(steps):
        messages.append(
            f"The traced work takes {format_time(steps['gpu_busy_ns'] or 0)} a step, which does "
            f"not fit in the untraced step of {format_time(steps['time_ns'])}. The two passes "
            "did different work, or something else used the GPU. Record again."
        )
    if (code := session.manifest.workload.code) and code.left_behind:
        names = textwrap.shorten(", ".join(code.left_behind), 300, placeholder=" ...")
        messages.append(f"The program ran without these files, which --data would bring: {names}")
    if session.manifest.workload.file and session.query(ONE_AFTER_ANOTHER):
        own = "GPULAB_TRACE_DIR" if source_of(session.profile).is_our_tracer else "analysis"
        messages.append(
            "The processes in this trace were recorded one after another, and are added up. "
            f"If they are separate runs, give each its own {own}."
        )
    return messages


def current_summary(session: Session) -> Summary:
    """Return the stored summary, or a new one if an earlier release wrote that."""
    stored = session.summary
    return stored if stored.keys() >= Summary.__required_keys__ else summarise(session)
