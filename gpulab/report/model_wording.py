"""What the terminal and the page say of the model and its memory."""

from gpulab.analysis.model.memory import TITLES
from gpulab.report import wording
from gpulab.report.wording import Figure, period
from gpulab.session.summary_format import MemoryUse, ModuleTime, Summary
from gpulab.units import format_bytes, format_flops, format_share


def figures(summary: Summary) -> list[Figure]:
    """Return all the figures that head a report."""
    rate, flops, memory = summary["throughput"], summary["flops"], summary["memory"]
    shown = wording.figures(summary)
    if memory and memory["has_run_out"]:
        return [Figure("In memory", format_bytes(memory["peak_bytes"]), categories(memory))]
    if rate:
        rates = {"tokens": rate["tokens_per_second"], "samples": rate["samples_per_second"]}
        counts = {"tokens": rate["tokens_per_step"], "samples": rate["samples_per_step"]}
        unit = next(unit for unit, value in rates.items() if value)
        each = " and ".join(f"{_number(n)} {unit}" for unit, n in counts.items() if n)
        note = f"{each} a step, from {rate['read_from']}"
        shown.append(Figure("Throughput", f"{_number(rates[unit] or 0)} {unit}/s", note))
    if flops and flops["mfu"] is not None:
        note = (
            f"of the peak in {flops['dtype']}; {format_flops(flops['per_step'])} in "
            f"{period(summary)}, counted in {format_share(flops['coverage'])} of kernel time"
        )
        shown.append(Figure("MFU", format_share(flops["mfu"]), note))
    if memory:
        shown.append(Figure("Peak memory", format_bytes(memory["peak_bytes"]), _room(memory)))
    return shown


def categories(memory: MemoryUse) -> str:
    parts = sorted(memory["by_category"].items(), key=lambda part: -part[1])
    least = memory["peak_bytes"] / 200
    return ", ".join(f"{TITLES[name]} {format_bytes(size)}" for name, size in parts if size > least)


def memory_note(memory: MemoryUse) -> str:
    where = "the CPU" if memory["device"] is None else f"GPU {memory['device']}"
    moment = "an allocation failed" if memory["has_run_out"] else "they were largest"
    said = (
        f"Tensors took {format_bytes(memory['peak_bytes'])} on {where} when {moment}, in the "
        f"{memory['pass']} pass."
    )
    if reserved := memory["reserved_bytes"]:
        said += f" PyTorch had reserved {format_bytes(reserved)} for them."
    return f"{said} {batch}." if (batch := _largest_batch(memory).capitalize()) else said


def modules(summary: Summary) -> list[ModuleTime]:
    on_cpu = summary["operators"].get("by_module", []) if summary["operators"] else []
    return summary["gpu_by_module"] or on_cpu


def module_label(row: ModuleTime) -> str:
    """Shorten a path of classes, as other tools' traces give, to the last of them."""
    return row["kind"] if row["name"].endswith(f".{row['kind']}") else row["name"]


def _room(memory: MemoryUse) -> str:
    is_known = memory["device"] is not None and memory["limit_bytes"]
    limit = f"of {format_bytes(memory['limit_bytes'] or 0)}" if is_known else "of tensors"
    more, steps = memory["run_peak_bytes"], memory["steps"]
    if more and more > 1.05 * memory["peak_bytes"]:
        limit += f", in a warm step; {format_bytes(more)} at some time in the run"
    elif steps and not more:
        limit += f", in {steps:,} step{'s' * (steps > 1)}"
    return "; ".join(filter(None, [limit, _largest_batch(memory)]))


def _largest_batch(memory: MemoryUse) -> str:
    if memory["largest_batch"]:
        rounded = max(memory["batch"] or 0, _down(memory["largest_batch"]))
        return f"a batch of about {rounded:,} would fit, in place of {memory['batch']:,}"
    factor = memory["largest_batch_factor"]
    return f"a batch about {_number(factor)} times as large would fit" if factor else ""


def _down(count: int) -> int:
    """Round down to two digits."""
    unit = 10 ** max(0, len(str(count)) - 2)
    return int(count // unit * unit)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"
