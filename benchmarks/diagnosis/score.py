"""Profiles each program and its fixed twin, and scores the findings against the marked causes."""

import os
import re
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import profiling
from benchmarks.analysis import Result, Show
from benchmarks.sharing import Machine, shared_machine
from gpulab.analysis.causes import UNEXPLAINED
from gpulab.analysis.findings import RULES
from gpulab.project import project_root
from gpulab.session.summary_format import Summary
from gpulab.units import format_share, format_time

PROGRAMS = project_root() / "benchmarks/diagnosis/programs"
CAUSE = re.compile(r"# cause: (\S+)")
UNHEALTHY_TWIN = "The twin is not healthy."
ANY_LINE = ("too-few-cores",)
WITHIN, FALSE_ALARM = 0.25, 0.1
AT_ONCE = max(1, (os.cpu_count() or 1) * 3 // 4)


class Score(NamedTuple):
    has_cause: bool
    has_line: bool
    has_saving: bool
    is_false_alarm: bool | None  # on the twin, if that is healthy
    unexplained: float  # the larger share, of the two
    told: str


def measure(python: str, folder: Path, show: Show) -> Result:
    programs = [path for path in sorted(PROGRAMS.glob("*.py")) if CAUSE.search(path.read_text())]
    runs = [(program, is_fixed) for is_fixed in (False, True) for program in programs]

    def run(program: Path, is_fixed: bool) -> Summary:
        show(program.name)
        return profile(python, program, is_fixed, folder, machine)

    with shared_machine(folder) as machine, ThreadPoolExecutor(AT_ONCE) as pool:
        summaries = list(pool.map(run, *zip(*runs, strict=True)))
    twins = zip(programs, summaries, summaries[len(programs) :], strict=False)
    scores = {program.stem: score(program, slow, fixed) for program, slow, fixed in twins}
    return totals(scores) | machine.figures()


def profile(python: str, program: Path, is_fixed: bool, folder: Path, on: Machine) -> Summary:
    name = program.stem + "-fixed" * is_fixed
    command = shlex.join([python, program.name, *["fixed"] * is_fixed])
    causes = CAUSE.findall(program.read_text())
    passes = "baseline,trace" + ",torch" * any("operators" in RULES[c].needs for c in causes)
    summary: Summary = profiling.invoke(
        "profile", python, command, program.parent, folder / name, f"--passes={passes}", on=on
    )
    return summary


def score(program: Path, slow: Summary, fixed: Summary) -> Score:
    text = program.read_text()
    marks = {n: m[1] for n, line in enumerate(text.split("\n"), 1) if (m := CAUSE.search(line))}
    saved_ns = slow["steps"]["mean_ns"] - fixed["steps"]["mean_ns"]
    first = next(iter(slow["findings"]), None)
    source = first and first["source"]
    line = source["line"] if source and Path(str(source["file"])).name == program.name else None
    has_cause = first is not None and first["id"] in marks.values()
    predicted_ns = first["most_saved_ns"] if first else 0
    alarms = [
        finding["id"]
        for finding in fixed["findings"]
        if finding["most_saved_ns"] > FALSE_ALARM * fixed["steps"]["mean_ns"]
    ]
    return Score(
        has_cause,
        line in marks or (first is not None and has_cause and first["id"] in ANY_LINE),
        abs(predicted_ns - saved_ns) <= WITHIN * saved_ns,
        None if UNHEALTHY_TWIN in " ".join(text.split()) else bool(alarms),
        max(map(_unexplained, (slow, fixed))),
        f"{first and first['id']} at line {line}: {format_time(predicted_ns)} predicted, "
        f"{format_time(max(0, saved_ns))} saved of {format_time(slow['steps']['mean_ns'])}; "
        f"twin: {', '.join(alarms) or 'no finding'}",
    )


def totals(scores: dict[str, Score]) -> Result:
    def count(hits: Sequence[bool | None]) -> str:
        return f"{hits.count(True)} of {len(hits) - hits.count(None)}"

    each = scores.values()
    return {
        "true_cause_and_line": count([one.has_cause and one.has_line for one in each]),
        "true_line": count([one.has_line for one in each]),
        "saving_within_a_quarter": count([one.has_saving for one in each]),
        "healthy_twins_with_a_finding": count([one.is_false_alarm for one in each]),
        "most_unexplained": format_share(max(one.unexplained for one in each)),
    } | {
        name: f"{'right' if one.has_cause and one.has_line else 'WRONG'}: {one.told}"
        for name, one in scores.items()
    }


def _unexplained(summary: Summary) -> float:
    rows = (row["ns"] for row in summary["budget"] if row["cause"] == UNEXPLAINED)
    return sum(rows) / summary["steps"]["mean_ns"]
