"""The sentences that the terminal and the page share."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, cast

from gpulab.analysis.basis import Basis
from gpulab.session.roles import is_untraced, source_of
from gpulab.session.summary_format import Steps, Summary
from gpulab.session.tables import Row
from gpulab.units import format_share, format_time

LATENCIES = ["p50", "mean", "p90", "p95", "p99"]
PERIODS = {
    "step": "a step",
    "windows": "the captured time",
    "load": "the load",
    "untimed": "the kernel time",
}


class Figure(NamedTuple):
    label: str
    value: str
    note: str


def has_run_out(summary: Summary) -> bool:
    return bool(summary["memory"] and summary["memory"]["has_run_out"])


def subtitle(summary: Summary) -> str:
    if has_run_out(summary):
        return "The program did not finish, so this report is about its memory and not its speed"
    if summary["kind"] == "gpu":
        names = Counter(device["name"] or "GPU" for device in summary["devices"])
        listed = (name if count == 1 else f"{count} x {name}" for name, count in names.items())
        return ", ".join(listed) or "GPU not recorded"
    if summary["kind"] == "cpu":
        return "CPU profile: no GPU was used, so these figures say nothing about speed on one"
    return "Timing only: no GPU work was profiled"


def period(summary: Summary) -> str:
    """Name what the step figures are about."""
    return PERIODS.get(summary["steps"]["basis"], "the run")


def scope(summary: Summary) -> str:
    """Name what the totals cover."""
    steps = summary["steps"]
    if steps["basis"] == "untimed":
        return "in this file"
    return "in the measured steps" if steps["basis"] == "step" else f"in {period(summary)}"


def basis_of(summary: Summary) -> Basis:
    """Return what the summary's kernels and lines, or else its operators, were summed over."""
    rows = summary["operators"]["top"] if summary["operators"] else summary["top_kernels"]
    return Basis(**cast(Row, rows[0]).get("summed_over", {})) if rows else Basis()


def per(basis: Basis, worker: str = "GPU") -> str:
    """Name a basis in a few words, for a heading."""
    units = ["step"] * bool(basis.steps) + [worker] * (basis.ranks * basis.gpus > 1)
    return f"per {' and '.join(units)}" if units else "in all"


def on_gpu(basis: Basis, scope: str) -> str:
    """Say in a sentence what the figures of GPU work are the means or sums of."""
    gpus = round(basis.ranks * basis.gpus)
    if basis.steps:
        return f"{_mean_of_steps(basis)}{f' on each of {gpus:,} GPUs' if gpus > 1 else ''}."
    return f"Totals {scope}{f', as the mean of {gpus:,} GPUs' if gpus > 1 else ''}."


def on_cpu(basis: Basis) -> str:
    """Say the same of figures from the CPU."""
    if not basis.steps:
        return "Totals of all that was recorded, summed over threads and processes."
    ranks = f" on each of {basis.ranks:,} ranks" if basis.ranks > 1 else ""
    return f"{_mean_of_steps(basis)}{ranks}, summed over threads."


def _mean_of_steps(basis: Basis) -> str:
    steps = round(basis.steps / basis.ranks)
    if basis.steps == 1:
        return "Figures are of the one profiled step"
    return f"Figures are means of {steps:,} profiled step{'s' * (steps != 1)}"


def is_incomplete(summary: Summary) -> bool:
    """Say whether the profile has a timeline, but lacks too much work to give a busy time."""
    steps = summary["steps"]
    has_timeline = summary["kind"] == "gpu" and steps["profiled_time_ns"] is not None
    return has_timeline and steps["gpu_busy_ns"] is None


def label(changes: Mapping[str, str]) -> str:
    """Name a sweep's variant by its changes."""
    return " ".join(f"{name}={value}" for name, value in changes.items()) or "as it was"


def process_name(process: Row) -> str:
    if process["rank"] is not None:
        return f"Rank {process['rank']}"
    return f"Process {process['pid'] or process['process']}"


def figures(summary: Summary) -> list[Figure]:
    steps, tracing, counters = summary["steps"], summary["tracing"], summary["counters"]
    basis = basis_of(summary)
    shown = _load_figures(summary["load"]) if summary["load"] else _time_figures(steps, basis.ranks)
    each = per(basis)
    if steps["gpu_busy_share"] is not None:
        busiest = f"{per(Basis(basis.steps))}, on the busiest of {round(basis.gpus):,} GPUs"
        busy = f"{format_time(steps['gpu_busy_ns'] or 0)} {busiest if basis.gpus > 1 else each}"
        shown.append(Figure("GPU busy", format_share(steps["gpu_busy_share"]), busy))
    elif is_incomplete(summary):
        shown.append(Figure("GPU busy", "unknown", "the trace is incomplete"))
    if steps["kernels"]:
        shown.append(Figure("Kernels", f"{steps['kernels'] / basis.gpus:,.0f}", each))
    if steps["basis"] == "untimed" and steps["kernels"]:
        shown.append(Figure("Kernel time", format_time(summary["kernels"]["total_ns"]), each))
    if tracing["slowdown"]:
        cost = "less throughput" if summary["load"] else format_time(steps["profiled_time_ns"] or 0)
        note = f"{cost} under {source_of(tracing['pass']).tool}"
        note += "; below 1 is the host's noise" if round(tracing["slowdown"], 2) < 1 else ""
        shown.append(Figure("Overhead", f"{tracing['slowdown']:.2f}x", note))
    if counters and counters["coverage"] is not None:
        note = f"of kernel time; launches measured: {counters['launches']:,}"
        shown.append(Figure("Counters cover", format_share(counters["coverage"]), note))
    return shown


def _time_figures(steps: Steps, ranks: int) -> list[Figure]:
    if steps["basis"] == "untimed":
        return []
    time, source = format_time(steps["time_ns"]), _timed(steps)
    if steps["basis"] == "step" and steps["count"] == 1:
        return [Figure("Step time", time, f"one step, {source}")]
    if steps["basis"] == "step":
        count = f"{steps['count']:,}{f' over all {ranks:,} ranks' if ranks > 1 else ''}"
        spread = f"{format_time(steps['min_ns'])} to {format_time(steps['max_ns'])}"
        timed = Figure("Step time", time, f"mean of {count}, {source}; {spread}")
        found, _, where = (steps["found_by"] or "").partition(", ")
        return [timed, Figure("Steps are", found, where)] if found else [timed]
    label = "Captured windows" if steps["basis"] == "windows" else "Whole process"
    return [Figure(label, time, f"{source}; no steps are marked")]


def _load_figures(load: Row) -> list[Figure]:
    lasted = format_time(load["duration_ns"] or 0)
    shown = [
        Figure("Throughput", f"{load['per_second']:,.1f}/s", f"over {lasted}, {_timed(load)}")
        if load["per_second"] is not None
        else Figure("Load", lasted, f"{_timed(load)}; its command printed no throughput")
    ]
    known = {n: format_time(load[f"{n}_ns"]) for n in LATENCIES if load[f"{n}_ns"] is not None}
    if known:
        (name, value), *others = known.items()
        shown.append(Figure(f"Latency, {name}", value, ", ".join(map(" ".join, others))))
    return shown


def _timed(figures: Steps | Row) -> str:
    return "untraced" if is_untraced(figures["timed_by"]) else "while profiled"


def cautions(summary: Summary) -> list[str]:
    if has_run_out(summary):  # they are about times
        return []
    tracing = summary["tracing"]
    lines = [
        f"{loss['count']:,} records were lost: {loss['reason']}." for loss in tracing["losses"]
    ]
    if tracing["captured_share"] is not None:
        label = "Sampled" if tracing["sampled"] else "Partial capture"
        share = format_share(tracing["captured_share"])
        part = "time" if share == "100%" else f"{share} of the run"
        lines.append(f"{label}: all totals cover only the {part} that was traced.")
    return lines + list(summary["warnings"])


def unsafe_files(summary: Summary) -> str:
    files = ", ".join(summary["unsafe_to_share"])
    return (
        files and f"These files in the session may hold secrets, and are not safe to share: {files}"
    )
