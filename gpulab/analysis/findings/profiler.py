"""What the profiler itself does to the timeline."""

from gpulab.analysis.causes import PROFILER, Charge
from gpulab.analysis.findings.case import KERNELS, Case, Finding, rule
from gpulab.session.roles import is_untraced
from gpulab.units import format_share, format_time

NOTICEABLE_STALL = 0.02


@rule("profiler-stalls", needs=[KERNELS])
def profiler_stalls(case: Case) -> Finding | None:
    """The GPU idles for 2% of the step while a profiler does its own work.

    It saves: that time, or none if the step was also timed without a profiler.
    """
    stalled = case.budget.accounts.idle[Charge(PROFILER)] / case.step_count
    profiled = case.steps["profiled_mean_ns"]
    if not profiled or stalled < NOTICEABLE_STALL * profiled:
        return None
    return Finding(
        title="Some gaps are the profiler's own",
        evidence=(
            f"The GPU idled for {format_time(stalled)} ({format_share(stalled / profiled)}) of "
            f"{case.scope} while the profiler flushed its buffers or did other work of its own."
        ),
        advice=(
            "Record fewer steps, or give nsys a `--cuda-flush-interval` longer than the capture. "
            "The program has no such gaps when it runs alone."
        ),
        most_saved_ns=0 if is_untraced(case.steps["timed_by"]) else stalled,
    )
