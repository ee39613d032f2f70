"""Says what is wrong with a trace, and what that does to its figures."""

from gpulab.analysis.blind_spots import unseen_ns
from gpulab.analysis.names import short_name
from gpulab.analysis.scope import while_measuring
from gpulab.analysis.steps import step_count
from gpulab.session.roles import source_of
from gpulab.session.session import Session
from gpulab.session.summary_format import Steps
from gpulab.session.tables import Row
from gpulab.units import format_share, format_time

NOTICEABLE, LARGE, MOSTLY = 0.01, 0.1, 0.4
FEW_SAMPLES = 20
SAMPLES_OF_STEPS = "SELECT count(*) AS count FROM {} SEMI JOIN {}.steps USING (process, thread)"
LEFT_OUT = """
SELECT reason, count(*) AS count, bool_and(kind = 'kernel') AS are_kernels,
       arg_max(coalesce(name::VARCHAR, kind), duration_ns) AS name, max(duration_ns) AS longest_ns
FROM flawed GROUP BY reason ORDER BY reason
"""
REASONS = {
    "outside the recording": "a start outside the recording",
    "recorded twice": "a second record of the same work",
    "too long": "an impossible duration",
    "no duration": "no duration",
}


def trace_warnings(session: Session, steps: Steps) -> list[str]:
    flaws = session.work.flaws
    messages = [_left_out(row) for row in session.query(LEFT_OUT)]
    if flaws.without_work and not session.is_stored("losses"):  # which say why themselves
        messages.append(_without_work(session))
    if flaws.incomplete_steps:
        count = _counted(flaws.incomplete_steps, "step")
        messages.append(f"The figures leave out {count} for which the trace lacks GPU work.")
    if (unseen := unseen_ns(session) / step_count(session)) > NOTICEABLE * steps["time_ns"]:
        each = " a step" if steps["basis"] == "step" else ""
        messages.append(
            f"The GPU may have been busy for up to {format_time(unseen)}{each} more than the trace "
            "shows. No finding counts that time as idle."
        )
    if flaws.queued_before:
        where = "no step, line or range" if session.work.is_in_steps else "no line or range"
        messages.append(
            f"{_counted(flaws.queued_before, 'kernel or copy', 'kernels and copies')} had been "
            f"queued before the recording began, and {where} is charged for that."
        )
    if flaws.without_launch:
        messages.append(
            f"The trace has no matching launch for "
            f"{_counted(flaws.without_launch, 'kernel or copy', 'kernels and copies')}, so no "
            "line or range is charged for that."
        )
    if flaws.clock_error_ns:
        messages.append(
            f"The GPU's work was moved by {format_time(flaws.clock_error_ns)}, to follow its "
            "launches. Either its clock is off, or it queued behind work that the trace lacks."
        )
    if session.manifest.workload.file and not session.steps_taken_from:
        all_work = len(session.checked.work["step"]) - flaws.queued_before
        if (share := len(session.work.measured["step"]) / max(1, all_work)) < MOSTLY and all_work:
            messages.append(
                f"Only {format_share(share)} of the kernels and copies were launched inside the "
                "measured steps. If the marks do not enclose a whole step, its figures are too low."
            )
    return messages


def unseen_stall(steps: Steps, stall_ns: float) -> list[str]:
    if steps["basis"] != "step" or stall_ns <= LARGE * steps["mean_ns"]:
        return []
    return [
        f"The timed steps lost {format_time(stall_ns)} on average to something that the profiled "
        f"steps did not meet. Their median is {format_time(steps['median_ns'])}, and the slowest "
        f"took {format_time(steps['max_ns'])}. A cold cache or a busy host does that, so profile "
        "again. If it stays, give more --steps."
    ]


def few_samples(session: Session, steps: Steps, schema: str) -> list[str]:
    waits_for_cpu = 1 - (steps["gpu_busy_share"] or 0) > LARGE
    if not (source_of(schema).is_our_tracer and waits_for_cpu and steps["basis"] == "step"):
        return []
    rows = while_measuring(f"{schema}.samples", schema)
    count = session.query(SAMPLES_OF_STEPS.format(rows, schema))[0]["count"]
    if not 0 < count < FEW_SAMPLES:
        return []
    return [
        f"The steps are so quick that they hold only {_counted(count, 'sample')} of the CPU, so "
        "its lines and shares are only a guess. Give more --steps."
    ]


def _left_out(row: Row) -> str:
    nouns = ("kernel", "kernels") if row["are_kernels"] else ("GPU event", "GPU events")
    example = short_name(row["name"])[:60]
    if row["reason"] == "too long":
        example += f", at {format_time(row['longest_ns'])}"
    return (
        f"The times leave out {_counted(row['count'], *nouns)} with {REASONS[row['reason']]} "
        f"({'such as ' if row['count'] > 1 else ''}{example})."
    )


def _without_work(session: Session) -> str:
    flaws = session.work.flaws
    launches = _counted(flaws.without_work, "launch", "launches")
    if source_of(session.profile).is_our_tracer:
        return (
            f"The trace has no kernel for {launches}: the program was ended first, CUPTI lost the "
            "records, or another profiler in the program, such as torch.profiler, took them."
        )
    if flaws.graphs_without_work:
        graphs = _counted(flaws.graphs_without_work, "CUDA graph launch", "CUDA graph launches")
        others = flaws.without_work - flaws.graphs_without_work
        more = f", nor for {_counted(others, 'other launch', 'other launches')}" if others else ""
        return (
            f"The trace has no kernels for {graphs}{more}. Record with graphs off, or with a "
            "profiler that sees inside them, as `nsys --cuda-graph-trace=node` does."
        )
    return (
        f"The trace has no kernel for {launches}: the recording ended first, or the profiler "
        "dropped records."
    )


def _counted(count: int, one: str, several: str = "") -> str:
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"
