"""The short summary that a task prints."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpulab.analysis.basis import Basis
from gpulab.analysis.model.modules import own_times
from gpulab.analysis.model.operators import NO_OPERATOR, with_shapes
from gpulab.analysis.sources import place
from gpulab.progress import new_console, plain
from gpulab.report import budget_table, model_wording, wording
from gpulab.report.document import FORMATS
from gpulab.report.verdict import OF_MEMORY, verdict
from gpulab.session.folder import REPORT
from gpulab.session.summary_format import ModuleTime, Place, Summary
from gpulab.session.tables import Row
from gpulab.units import format_bytes, format_share, format_time

ROWS = 5
EXPLAINED = 3
MOST_PARTS = 6  # of a module's path
SMALLEST_SHARE = 0.005


def print_summary(summary: Summary) -> None:
    console = new_console()
    console.print(plain(f"\n{summary['workload']}"), style="bold")
    console.print(plain(f"{wording.subtitle(summary)}\n"))

    headline, detail = (plain(sentence) for sentence in verdict(summary))
    console.print(Text.assemble((headline, "bold"), f" {detail}\n"))

    grid = Table.grid(padding=(0, 2))
    for figure in model_wording.figures(summary):
        grid.add_row(figure.label, Text(figure.value, "bold"), Text(figure.note, "dim"))
    console.print(grid)
    _print_notes(console, wording.cautions(summary))
    if not wording.has_run_out(summary):
        _print_budget(console, summary)
        _print_times(console, summary)
    _print_memory(console, summary)

    if summary["findings"]:
        console.print("\nFindings", style="bold")
    for rank, finding in enumerate(summary["findings"]):
        saved_ns = finding["most_saved_ns"]
        saved = f", at most {format_time(saved_ns)}" if saved_ns else ""
        if "most_saved_bytes" in finding and finding["id"] not in OF_MEMORY:
            saved += f", at most {format_bytes(finding['most_saved_bytes'])}"
        console.print(plain(f"- {finding['title']} ({finding['id']}{saved})"))
        is_told = headline == f"{finding['title']}."
        if not is_told and (0 < rank < EXPLAINED or finding["id"] in OF_MEMORY):
            where = f"At {place(finding['source'])}. " if finding["source"] else ""
            where = f"{finding['evidence']} " if finding["id"] in OF_MEMORY else where
            advice = Text(plain(where + finding["advice"]), "dim")
            console.print(Padding(advice, (0, 0, 0, 2), expand=False))
    problems = [
        f"The {name} pass ({outcome['state']}): {outcome['problem']}"
        for name, outcome in summary["passes"].items()
        if outcome["problem"] and not wording.has_run_out(summary)
    ]
    _print_notes(console, [*problems, *filter(None, [wording.unsafe_files(summary)])])
    console.print(f"\nReport: {Path(summary['session']) / REPORT}", soft_wrap=True)


def _print_times(console: Console, summary: Summary) -> None:
    operators = summary["operators"]["top"] if summary["operators"] else []
    basis = wording.basis_of(summary)
    per = wording.per(basis, "rank" if operators else "GPU")
    on_gpu = [row | {"total_ns": row["gpu_ns"]} for row in summary["gpu_by_operator"]]
    on_gpu = [row for row in on_gpu if row["gpu_ns"] and row["name"] != NO_OPERATOR]
    _print_ranking(console, f"operators {per}", basis, on_gpu, with_shapes)
    kernels = summary["top_kernels"]
    _print_ranking(console, f"kernels {per}", basis, kernels, itemgetter("short_name"))
    _print_ranking(console, f"source lines {per}", basis, summary["top_lines"], _brief)
    _print_ranking(console, f"CPU operators {per}", basis, operators, itemgetter("name"))
    modules = _innermost(model_wording.modules(summary))
    _print_ranking(console, f"modules {per}", basis, modules, itemgetter("name"), "layers")
    for each in summary.get("measures", ()):
        title = f"lines by {each['title'].lower()}, in all"
        _print_ranking(console, title, Basis(), each["top_lines"], _brief)


def _innermost(tree: list[ModuleTime]) -> list[Row]:
    """Rank modules by their own time, without that of those that they call."""
    ranked = sorted(own_times(tree), key=lambda pair: -pair[1])
    whole, rows = sum(ns for _, ns in ranked), []
    for module, ns in ranked:
        name = ".".join(module["name"].split(".")[-MOST_PARTS:])
        name += "" if name.endswith(module["kind"]) else f" ({module['kind']})"
        rows.append(
            {"name": name, "total_ns": ns, "share": ns / whole, "layers": module["instances"]}
        )
    return rows


def _print_memory(console: Console, summary: Summary) -> None:
    if not (memory := summary["memory"]):
        return
    if memory["has_run_out"]:
        lines = [line for line in memory["by_line"] if line["file"]]
        _print_ranking(console, "lines by the memory that they held", Basis(), lines, _brief)
    else:
        console.print(f"\nAt the peak of memory: {model_wording.categories(memory)}")


def _print_budget(console: Console, summary: Summary) -> None:
    if not (parts := budget_table.by_cause(summary)):
        return
    table = Table(box=None, pad_edge=False)
    table.add_column(f"Where {wording.period(summary)} goes", no_wrap=True)
    for heading in ("share", "time"):
        table.add_column(heading, justify="right", no_wrap=True)
    room = max(12, console.width - 20 - max(len(part.title) for part in parts))
    has_lines = any(part.lines for part in parts)
    table.add_column("above all at" * has_lines, no_wrap=True, overflow="ellipsis", max_width=room)
    small = [part for part in parts if part.share < SMALLEST_SHARE]
    rest = budget_table.Part("The rest", sum(p.ns for p in small), sum(p.share for p in small), [])
    for part in [*(part for part in parts if part not in small), *[rest] * bool(small)]:
        where = plain(_brief(part.lines[0][0])) if part.lines else ""
        table.add_row(part.title, format_share(part.share), format_time(part.ns), Text(where))
    console.print()
    console.print(table)
    if phases := budget_table.by_phase(summary):
        console.print(
            f"By phase: {', '.join(f'{p.title} {format_share(p.share)}' for p in phases)}"
        )


def _brief(line: Place) -> str:
    """Leave room for the library's line, which tells apart the rows of one line of the user's."""
    return place(line | {"function": ""}).replace(" ,", ",") if "library" in line else place(line)


def _print_notes(console: Console, notes: Sequence[str]) -> None:
    if notes:
        console.print(plain("".join(f"\nNote: {note}" for note in notes)), style="yellow")


def _print_ranking(
    console: Console,
    title: str,
    basis: Basis,
    rows: Sequence[Any],
    name: Callable[[Any], str],
    counted: str = "count",
) -> None:
    table, room = Table(box=None, pad_edge=False), max(20, console.width - 28)
    table.add_column(f"Top {title}", no_wrap=True, overflow="ellipsis", max_width=room)
    for heading in ("share", "bytes" if rows and "total_bytes" in rows[0] else "time", counted):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows[:ROWS]:
        amount = (
            format_bytes(basis.mean(row["total_bytes"]))
            if "total_bytes" in row
            else format_time(basis.mean(row["total_ns"]))
        )
        count = FORMATS["number"](basis.mean(row[counted]) if counted == "count" else row[counted])
        table.add_row(Text(plain(name(row))), format_share(row["share"]), amount, count)
    if rows:
        console.print()
        console.print(table)
