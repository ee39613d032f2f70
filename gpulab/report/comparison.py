"""A comparison, for the terminal and as one offline page."""

from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from gpulab.analysis.flame import Graph
from gpulab.analysis.names import short_name
from gpulab.analysis.subjects import line_subject, subject
from gpulab.comparison.environment import Difference
from gpulab.progress import new_console, plain
from gpulab.report import links
from gpulab.report.document import FORMATS, render_page
from gpulab.session.tables import Row
from gpulab.units import format_bytes, format_speedup, format_time

Comparison = dict[str, Any]

ROWS, MOST_DIFFERENCES = 5, 15
COLOURS = {"faster": "green", "slower": "red", "same": "default", "unclear": "yellow"}
SECTIONS = {
    "causes": "Where the step goes",
    "gpu": "GPU time",
    "modules": "Modules",
    "gpu_operators": "Operators",
    "kernels": "Kernels",
    "copies": "Copies",
    "lines": "Source lines",
    "ranges": "NVTX ranges",
    "operators": "CPU operators",
}
ON_CPU = ("ranges", "operators")
SUBJECT_KINDS = {"kernels": "kernel", "copies": "copy", "ranges": "range", "operators": "operator"}
GATES = {
    "passed": "Gate passed: a slowdown above {limit} is ruled out.",
    "undecided": "Gate undecided: a slowdown above {limit} is neither shown nor ruled out.",
    "failed": "Gate failed: AFTER is slower, at the best estimate by more than {limit}.",
    "unjudged": "Gate failed: these sessions cannot show whether AFTER is slower.",
}
MEMORY_GATES = {
    "passed": "Memory gate passed: the peak {change}, which is within {limit}.",
    "failed": "Memory gate failed: the peak {change}, which is more than {limit}.",
    "unjudged": "Memory gate failed: it needs the baseline passes of two PyTorch programs.",
}
UNLIKE = {
    "only_before": "only before",
    "only_after": "only after",
    "other_counts": "ran another number of times",
    "other_shapes": "ran in other shapes",
}


def render(comparison: Comparison, flame: Graph | None) -> str:
    return render_page(
        "comparison.html",
        scripts=["flame.js"] if flame else [],
        data={"flame": flame},
        comparison=comparison,
        has_flame=bool(flame),
        headline=headline(comparison),
        method=method(comparison),
        gates=gates(comparison),
        kernels=_kernels(comparison),
        sections=SECTIONS,
        reports={
            side: links.to_report(Path(comparison[side]["session"]), Path(comparison["page"]))
            for side in ("before", "after")
        },
        basis=basis,
        subject_of=_subject,
        signed_time=signed_time,
        speedup=_speedup,
        shown=_shown,
    )


def print_comparison(comparison: Comparison, with_environment: bool = True) -> None:
    console = new_console()

    def line(text: str | None, style: str = "") -> None:
        if text:
            console.print(plain(text), style=style, soft_wrap=True)

    line(f"\n{headline(comparison)}", f"bold {COLOURS[comparison['verdict']]}")
    line(method(comparison), "dim")
    for figure in comparison["figures"][1:]:
        line(f"  {figure['label']}: {_movement(figure)}")
    for note in comparison["notes"]:
        line(f"Note: {note}", "yellow")
    if comparison["next_step"]:
        line(f"To find out: {comparison['next_step']}")

    changes = comparison["changes"] or {}
    for key, title in SECTIONS.items():
        if rows := [row for row in changes.get(key, [])[:ROWS] if row["change_ns"]]:
            console.print()
            heading = f"{title}, {basis(changes, key)}"
            console.print(_table(heading, rows, console.width, wraps=key == "causes"))
    if kernels := _kernels(comparison):
        line(f"\n{kernels}")
    if with_environment and comparison["environment"]:
        print_differences("What else differs", comparison["environment"])
    line(f"\nPage: {comparison['page']}")
    line("\n".join(gates(comparison)), "bold" if comparison["ok"] else "bold red")


def print_differences(title: str, differences: list[Difference]) -> None:
    print(f"\n{title}:")
    for row in differences[:MOST_DIFFERENCES]:
        change = f"{_shown(row['before'])} -> {_shown(row['after'])}"
        print(plain(f"  {row['group']} {row['name']}: {change}"))
    if len(differences) > MOST_DIFFERENCES:
        print(f"  and {len(differences) - MOST_DIFFERENCES} more, on the page")


def basis(changes: Row, key: str) -> str:
    """Name the basis of one kind of change. All of the GPU's work has the same."""
    if key == "causes":
        return "per step"
    if key in ON_CPU:
        return f"per {changes['per']}, all threads"
    return f"per {changes['per']}{' and GPU' if max(changes['gpus']) > 1 else ''}"


def _subject(key: str, row: Row) -> str:
    if key == "lines":  # the flame graph has a frame for the whole function
        return line_subject(Path(row["file"]).name, None, row["function"])
    return subject(SUBJECT_KINDS[key], row["name"])


def headline(comparison: Comparison) -> str:
    verdict = comparison["verdict"].capitalize()
    if not comparison["figures"]:
        return f"{verdict}: these sessions have no timing in common."
    first = comparison["figures"][0]
    return f"{verdict}: {first['label']} {_movement(first)}"


def _movement(figure: Row) -> str:
    times = f"{format_time(figure['before_ns'])} -> {format_time(figure['after_ns'])}"
    return f"{times}, {_speedup(figure)}"


def _speedup(figure: Row) -> str:
    low, high = figure["interval"]
    return format_speedup(1 / figure["ratio"], 1 / high, 1 / low)


def method(comparison: Comparison) -> str | None:
    if not comparison["figures"] or comparison["interval"] == [1, 1]:
        return None
    interval = f"{comparison['confidence']:.0%} interval"
    if comparison["rounds"]:
        return f"{interval}, from {comparison['rounds']} rounds in which the two took turns."
    before, after = (comparison[side]["processes"] for side in ("before", "after"))
    return (
        f"{interval}, from {before} process{'' if before == 1 else 'es'} before and {after} after, "
        "with allowances for noise between processes and drift between sessions."
    )


def gates(comparison: Comparison) -> list[str]:
    peaks = (format_bytes(comparison[s]["peak_memory_bytes"] or 0) for s in ("before", "after"))
    change = "went from {} to {}".format(*peaks)
    return [
        texts[gate["state"]].format(limit=f"{100 * gate['fail_above']:g}%", change=change)
        for key, texts in (("gate", GATES), ("memory_gate", MEMORY_GATES))
        if (gate := comparison[key])
    ]


def _kernels(comparison: Comparison) -> str | None:
    if not (match := comparison["same_kernels"]):
        return None
    if match["same"]:
        return f"The same kernels ran ({match['shared']:,} by name)."
    parts = [
        f"{len(names):,} {words} ({short_name(names[0])}{', ...' if names[1:] else ''})"
        for key, words in UNLIKE.items()
        if (names := match[key])
    ]
    return f"The kernels differ: {'; '.join(parts)}."


def _table(title: str, rows: list[Row], width: int, wraps: bool) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(title, no_wrap=not wraps, max_width=max(20, width - (32 if wraps else 50)))
    for heading in ("before", "after", "change", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(
            Text(plain(row.get("short_name") or row["name"])),
            format_time(row["before_ns"]),
            format_time(row["after_ns"]),
            signed_time(row["change_ns"]),
            Text(_counts(row), "dim"),
        )
    return table


def _counts(row: Row) -> str:
    before, after = (
        FORMATS["number"](row.get(key) or 0) for key in ("before_count", "after_count")
    )
    return "" if before == after else f"{before} -> {after} calls"


def signed_time(ns: float) -> str:
    return f"+{format_time(ns)}" if ns > 0 else format_time(ns)


def _shown(value: object) -> str:
    return "none" if value is None else str(value)
