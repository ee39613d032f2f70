"""What `tune` found, for the terminal and as a page."""

import textwrap
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from gpulab.analysis.sources import place
from gpulab.comparison.judgement import OTHER_BATCH
from gpulab.progress import new_console, plain
from gpulab.report import links
from gpulab.report.document import render_page
from gpulab.session.tables import Row
from gpulab.units import format_bytes, format_speedup, format_time

PAGE = "tune.html"
DRAW_OTHER_NUMBERS = ("loader-workers", "channels-last", "sdpa", "compile", "cuda-graphs")
Result = dict[str, Any]


def verdict(result: Result) -> str:
    before, after = (format_time(result[side]["step_ns"]) for side in ("before", "after"))
    if not result["file"]:
        tried = "No fix was both clearly faster and proved" if result["fixes"] else "No fix applies"
        return f"{tried}, so the step stays at {before}."
    return f"The program runs {gain(result)}: a step takes {after}, in place of {before}."


def gain(row: Row) -> str:
    return format_speedup(row["gain"], *row["interval"]) if row["gain"] else ""


def notes(result: Result) -> list[str]:
    if not result["file"]:
        return []
    lowering = [row["id"] for row in result["fixes"] if row["kept"] and row["lowers_precision"]]
    is_identical = result["agreement"] == "identical"
    results = "identical" if is_identical else "the same, within rounding"
    lines = [f"In the first steps, which were checked, its results are {results}."]
    kept = [row for row in result["fixes"] if row["kept"]]
    if abs(result["ratio_of_calls"] - 1) > OTHER_BATCH:
        lines.append(
            f"Its measured steps happened to call the model {result['ratio_of_calls']:.2f} times "
            "as often as before, as when episodes or answers end elsewhere. The gain and the new "
            "step time are for an equal number of calls."
        )
    if count := result["weights_by_norm_only"]:
        lines.append(
            f"Rounding alone scrambles the gradients of {count:,} of its weight tensors, so only "
            "their sizes were compared. Check that a longer training still converges."
        )
    if lowering and result["full_precision_file"]:
        lines.append(
            f"That gain includes lower precision ({', '.join(lowering)}). With only "
            f"{', '.join(result['at_full_precision']['fixes'])}, the program runs "
            f"{gain(result['at_full_precision'])}: {result['full_precision_file']}"
        )
        timed = [*lowering, *result["at_full_precision"]["fixes"]]
        if untimed := [row["id"] for row in kept if row["id"] not in timed]:
            lines.append(
                f"That version also lacks {', '.join(untimed)}, for want of time. So the "
                "difference between the two is not due to precision alone."
            )
    elif lowering and len(lowering) < len(kept):
        lines.append(
            f"That gain includes lower precision ({', '.join(lowering)}). The other fixes were "
            "not timed by themselves, which a larger --budget may allow."
        )
    elif lowering:
        lines.append(f"That gain rests on lower precision ({', '.join(lowering)}).")
    if drawing := [row["id"] for row in kept if row["id"] in DRAW_OTHER_NUMBERS]:
        lines.append(
            f"Because of {', '.join(drawing)}, a seeded run may draw other random numbers than "
            "before, as if it had another seed."
        )
    if kept[1:] and (unclear := [row["id"] for row in kept if not row["is_clearly_faster"]]):
        lines.append(
            f"Together the fixes are clearly faster, but a larger --budget is needed to show what "
            f"each of these adds: {', '.join(unclear)}."
        )
    peaks = [result[side]["peak_memory_bytes"] for side in ("before", "after")]
    if all(peaks):
        whose = "on the GPU" if result["gpu"] else "in the main process"
        lines.append("Peak memory {} goes from {} to {}.".format(whose, *map(format_bytes, peaks)))
    if result["steps_to_break_even"] is not None:
        lines.append(
            f"Compiling has paid for itself after {result['steps_to_break_even']:,} steps."
        )
    return lines


def remaining(result: Result) -> list[str]:
    """Word what could not be changed from outside."""
    lines = []
    for finding in result["remaining"]:
        where = f", at {place(finding['source'])}" if finding["source"] else ""
        saved_ns = finding["most_saved_ns"]
        cost = f" It costs up to {format_time(saved_ns)} a step." if saved_ns else ""
        failed = (
            f" Note that {row['id']} was not kept: {row['reason']}"
            for row in result["fixes"]
            if finding["id"] in row["answers"] and not row["kept"]
        )
        lines.append(f"{finding['title']}{where}.{cost} {finding['advice']}{''.join(failed)}")
    if (factor := int(result["largest_batch_factor"] or 0)) > 1:
        lines.append(
            f"A batch about {factor:,} times as large would fit. That was not tried, since it "
            "changes what the program computes."
        )
    return lines


def outcome(row: Row) -> str:
    if row["kept"]:
        return f"kept, {row['agreement']}{'; lowers precision' * row['lowers_precision']}"
    return str(row["reason"])


def print_tuning(result: Result) -> None:
    console = new_console()
    console.print(plain(f"\n{result['workload']}"), style="bold")
    console.print(plain(f"{result['gpu'] or 'On the CPU'}\n"))
    console.print(plain(verdict(result)), style="bold")
    for note in notes(result):
        console.print(plain(note), soft_wrap=True)
    table = Table(box=None, pad_edge=False)
    table.add_column("Fix", no_wrap=True)
    table.add_column("Over the fixes before it", no_wrap=True)
    table.add_column("Result")
    for row in result["fixes"]:
        table.add_row(row["id"], gain(row), Text(plain(outcome(row))))
    if result["fixes"]:
        console.print()
        console.print(table)
    if result["file"]:
        console.print("\nTo keep the gain, change your code:", style="bold")
        for row in (row for row in result["fixes"] if row["kept"]):
            console.print(plain(f"{row['title']}, {row['where']}:"))
            console.print(textwrap.indent(row["lines"], "    "), soft_wrap=True)  # to be pasted
        console.print(
            plain(
                f"Or copy {result['file']} beside your script, and add `import tuned` after torch."
            ),
            soft_wrap=True,
        )
    if left := remaining(result):
        console.print("\nWhat still limits the step", style="bold")
        console.print(plain("\n".join(f"- {line}" for line in left)))
    console.print(f"\nPage: {Path(result['folder']) / PAGE}", soft_wrap=True)


def render(result: Result) -> str:
    page = Path(result["folder"]) / PAGE
    return render_page(
        "tune.html",
        result=result,
        verdict=verdict(result),
        notes=notes(result),
        remaining=remaining(result),
        reports={s: links.to_report(Path(result[s]["session"]), page) for s in ("before", "after")},
        gain=gain,
        outcome=outcome,
    )
