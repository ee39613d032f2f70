"""How the step's budget has changed: each cause, and the line that moved it most."""

from collections import Counter
from pathlib import PurePath

from gpulab.analysis import causes
from gpulab.analysis.budget import Budget
from gpulab.analysis.sources import place
from gpulab.analysis.steps import step_figures
from gpulab.session.session import Session
from gpulab.session.summary_format import Place
from gpulab.session.tables import Row

MOST_UNEXPLAINED = 0.5
Line = tuple[str, str | None, str]  # its file's name, its function and its text


def cause_changes(before: Session, after: Session) -> list[Row]:
    """Give nothing unless both sides were explained, and from the same kind of profile."""
    budgets = [Budget(side, step_figures(side)) for side in (before, after)]
    old, new = map(_by_cause, budgets)
    is_explained = all(t[causes.UNEXPLAINED] < MOST_UNEXPLAINED * t.total() for t in (old, new))
    if budgets[0].schema != budgets[1].schema or not is_explained:
        return []
    rows = []
    for cause in old | new:
        less, more = budgets if old[cause] <= new[cause] else reversed(budgets)
        source = _line_that_grew(less, more, cause, abs(new[cause] - old[cause]))
        name = causes.TITLES[cause] + (f", at {place(source)}" if source else "")
        row = {"name": name, "cause": cause, "source": source}
        rows.append(row | {"before_ns": old[cause], "after_ns": new[cause]})
    return rows


def _by_cause(budget: Budget) -> Counter[str]:
    totals = Counter[str]()
    for cost in budget.by_cause():
        totals[cost["cause"]] += cost["ns"]
    return totals


def _line_that_grew(less: Budget, more: Budget, cause: str, change_ns: int) -> Place | None:
    """Name a line only if it makes most of the change.

    An edit moves lines, so they are matched by their text. Without that, a line has grown only by
    what it costs beyond its whole function on the other side.
    """
    earlier = _lines(less, cause)
    growth = []
    for (file, function, text), source, ns in _lines(more, cause):
        same = (
            other_ns
            for (*where, other_text), _, other_ns in earlier
            if where == [file, function] and (text == other_text or not (text and other_text))
        )
        growth.append((ns - sum(same), source))
    most_ns, found = max(growth, key=lambda grown: grown[0], default=(0, None))
    return found if 2 * most_ns > change_ns > 0 else None


def _lines(budget: Budget, cause: str) -> list[tuple[Line, Place, float]]:
    costs = ((charge.stack, ns) for charge, ns in budget.costs.items() if charge.cause == cause)
    lines = []
    for source, ns in budget.sources.by_line(costs):
        if source and source["file"]:
            text = dict(budget.sources.excerpt(source)).get(source["line"] or 0, "").strip()
            lines.append(((PurePath(source["file"]).name, source["function"], text), source, ns))
    return lines
