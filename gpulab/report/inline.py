"""A session inside a notebook. It has no script, so it also shows where none may run."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from gpulab.analysis import flame
from gpulab.analysis.measures import CPU_TIME, measures_of
from gpulab.analysis.sources import place
from gpulab.analysis.stacks import Frame
from gpulab.analysis.summary import current_summary
from gpulab.report import budget_table, model_wording, wording
from gpulab.report.document import render_part
from gpulab.report.verdict import verdict
from gpulab.session.folder import REPORT
from gpulab.session.session import Session

NARROWEST, DEEPEST = 0.004, 24


class Box(NamedTuple):
    depth: int
    left: float
    width: float
    kind: str
    label: str


def render(session: Session) -> str:
    summary, measures = current_summary(session), measures_of(session)
    is_sampled_cpu = summary["kind"] == "cpu" and CPU_TIME in measures
    measure = CPU_TIME if is_sampled_cpu else next(iter(measures), None)
    return render_part(
        "inline.html",
        summary=summary,
        subtitle=wording.subtitle(summary),
        verdict=verdict(summary),
        figures=model_wording.figures(summary),
        cautions=wording.cautions(summary),
        period=wording.period(summary),
        budget=budget_table.by_cause(summary),
        place=place,
        measure=measure,
        boxes=list(_boxes(flame.folded(session, measure))) if measure else [],
        report=session.folder / REPORT,
    )


def _boxes(stacks: flame.Folded) -> Iterator[Box]:
    """Lay a flame graph out, without the framework's own frames."""
    totals: Counter[tuple[Frame, ...]] = Counter()
    whole = sum(stacks.values()) or 1
    for stack, amount in stacks.items():
        shown = tuple(frame for frame in stack if frame.kind != "framework")
        shown = shown if len(shown) <= DEEPEST else (*shown[: DEEPEST - 1], shown[-1])
        for depth in range(len(shown)):
            totals[shown[: depth + 1]] += round(amount)
    filled: dict[tuple[Frame, ...], float] = {(): 0}
    for path, amount in sorted(totals.items(), key=lambda item: (len(item[0]), -item[1])):
        if (width := amount / whole) >= NARROWEST:
            frame, left = path[-1], filled[path[:-1]]
            filled[path], filled[path[:-1]] = left, left + width
            at = f"{PurePath(frame.file).name}:{frame.line} " if frame.line else ""
            yield Box(len(path) - 1, left, width, frame.kind, (at + frame.name)[:160])
