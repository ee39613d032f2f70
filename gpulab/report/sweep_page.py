"""A sweep's table and plot, for the terminal and as a page."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table
from rich.text import Text

from gpulab.progress import new_console, plain
from gpulab.report import goal, links
from gpulab.report.document import FORMATS, render_page
from gpulab.report.goal import Result
from gpulab.report.wording import label
from gpulab.session.tables import Row
from gpulab.units import format_bytes, format_speedup, format_time

PAGE = links.SWEEP_PAGE
BAR_WIDTH = 30


class Column(NamedTuple):
    key: str
    title: str
    format: Callable[[float], str]
    best: Callable[..., Any] = min

    def of(self, row: Row) -> str:
        return "" if row[self.key] is None else self.format(row[self.key])


def measures(result: Result) -> list[Column]:
    """Return the figures that some row has."""
    item = next((row["item"] for row in result["rows"] if row["item"]), "item")
    tails = [key for key in (result["goal"] or {}).get("limits", ()) if key.startswith("p")]
    every = [
        Column("latency_ns", "Latency", format_time),
        *(Column(key, key.removesuffix("_ns"), format_time) for key in tails),
        Column("items_per_second", f"{item.capitalize()}s/s", FORMATS["number"], max),
        Column("peak_memory_bytes", "Peak memory", format_bytes),
        Column("usd_per_million", f"$/M {item}s", FORMATS["number"]),
    ]
    return [each for each in every if any(row[each.key] for row in result["rows"])]


def gain(row: Row) -> str:
    if row["gain"] is None:
        return ""
    return format_speedup(row["gain"], *row["interval"])


def outcome(row: Row) -> str:
    """Say whether a variant ran, meets the goal and computes the same."""
    if row["state"] != "ok":
        return str(row["state"])
    speed = row["margin"] and ("meets the goal" if row["margin"] >= 1 else "too slow")
    outputs = {"differ": "outputs differ", None: None}.get(
        row["outputs"], f"{row['outputs']} outputs"
    )
    return ", ".join(filter(None, [speed, outputs])) or "ran"


def subtitle(result: Result) -> str:
    gpus = (row["gpu"] or "CPU" for row in result["rows"] if row["state"] == "ok")
    places = dict.fromkeys(gpu.partition(" MIG ")[0] for gpu in gpus)
    fixed = [label(result["options"])] if result["options"] else []
    processes = "one process" if result["repeats"] == 1 else f"{result['repeats']} processes"
    has_steps = result["steps"] and all(row["item"] != "run" for row in result["rows"])
    steps = f"{result['steps']} steps in " if has_steps else ""
    return ", ".join([*places, *fixed, f"{steps}{processes} a variant"])


def verdict(result: Result) -> str:
    worked = [row for row in result["rows"] if row["state"] == "ok"]
    if not worked or (result["advice"] and worked[0]["changes"]):
        is_memory = {row["state"] for row in result["rows"]} == {"out of memory"}
        return "Every variant ran out of memory." if is_memory else "No variant was measured."
    if result["goal"]:
        return goal.verdict(result)
    first = label(worked[0]["changes"]) if worked[0]["changes"] else "the workload as it was"
    faster = [row for row in worked if row["verdict"] == "faster"]
    if not (sound := [row for row in faster if row["outputs"] != "differ"]):
        proviso = " with the same outputs" if faster else ""
        return f"No variant is clearly faster than {first}{proviso}."
    best = max(sound, key=lambda row: row["gain"])
    gained = f"{label(best['changes'])} is {gain(best)}, against {first}"
    return f"{gained}{', in one run each' if result['repeats'] == 1 else ''}."


def notes(result: Result) -> list[str]:
    rows = result["rows"]
    lines = goal.notes(result) if result["goal"] else []
    lines += [f"{label(row['changes'])}: {row['problem']}" for row in rows if row["problem"]]
    if result["state"] != "complete":
        lines.append("The sweep has not run all of its variants.")
    if result["advice"] and (untried := result["advice"]["untried"]):
        lines.append(f"No switch was tried for: {', '.join(untried)}.")
    if any(row["item"] == "run" for row in rows):
        lines.append("No steps were found, so these are times of the whole process, start-up too.")
    if len({row["gpu"] is None for row in rows if row["finite"]}) > 1:
        lines.append("Most workloads take a smaller size on a CPU, so its rows are of other work.")
    if any(row["gain"] for row in rows):
        doubt = " A busy host can fool one run: confirm with --repeats 3."
        sentence = "Gains are in throughput, with 95% intervals."
        lines.append(sentence + doubt if result["repeats"] == 1 else sentence)
    prices = {row["price"]["basis"]: row["price"]["hourly_usd"] for row in rows if row["price"]}
    return lines + [f"Cost is at ${usd:.2f} an hour: {basis}." for basis, usd in prices.items()]


def print_sweep(result: Result) -> None:
    console = new_console()
    console.print(plain(f"\n{result['workload']}"), style="bold")
    console.print(plain(f"{subtitle(result)}\n"))

    table, shown = Table(box=None, pad_edge=False), measures(result)
    table.add_column("Variant", overflow="fold")
    for heading in [*(measure.title for measure in shown), "Gain"]:
        table.add_column(heading, justify="right")
    table.add_column("Result")
    for row in result["rows"]:
        figures = [measure.of(row) for measure in shown]
        table.add_row(Text(plain(label(row["changes"]))), *figures, gain(row), outcome(row))
    console.print(table)

    for measure in (each for each in shown if each.best is max):
        console.print(f"\n{measure.title}", style="bold")
        console.print(_bars(result, measure, "#" if console.options.ascii_only else "█"))
    console.print(plain(f"\n{verdict(result)}"), style="bold")
    for note in notes(result):
        console.print(plain(note))
    console.print(f"\nPage: {Path(result['sweep']) / PAGE}", soft_wrap=True)


def _bars(result: Result, measure: Column, block: str) -> Table:
    rows = [row for row in result["rows"] if row[measure.key]]
    most, bars = max(row[measure.key] for row in rows), Table.grid(padding=(0, 2))
    for row in rows:
        bar = block * max(1, round(BAR_WIDTH * row[measure.key] / most))
        bars.add_row(Text(plain(label(row["changes"]))), f"{bar} {measure.of(row)}")
    return bars


def render(result: Result) -> str:
    folder = Path(result["sweep"])
    return render_page(
        "sweep.html",
        styles=["sweep.css"],
        result=result,
        measures=measures(result),
        subtitle=subtitle(result),
        verdict=verdict(result),
        notes=notes(result),
        report_of=lambda session: links.to_report(folder / session, folder / PAGE),
        label=label,
        gain=gain,
        outcome=outcome,
    )
