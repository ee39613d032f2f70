"""How the step's budget has changed: each cause, and the line that moved it most."""

from collections import defaultdict
from pathlib import PurePath

from gpulab.analysis import causes
from gpulab.analysis.budget import Budget
from gpulab.analysis.sources import place
from gpulab.analysis.steps import step_figures
from gpulab.session.session import Session
from gpulab.session.summary_format import Cost, Place
from gpulab.session.tables import Row

MOST_UNEXPLAINED = 0.5


def cause_changes(before: Session, after: Session) -> list[Row]:
    """Give nothing unless both sides were explained, and from the same kind of profile."""
    old, new = (Budget(side, step_figures(side)) for side in (before, after))
    budgets = old.by_cause(), new.by_cause()
    if old.schema != new.schema or not all(map(_is_explained, budgets)):
        return []
    rows = []
    for cause in {cost["cause"] for budget in budgets for cost in budget}:
        costs = [[cost for cost in budget if cost["cause"] == cause] for budget in budgets]
        before_ns, after_ns = map(_total, costs)
        source = _line_that_grew(*sorted(costs, key=_total))
        name = causes.TITLES[cause] + (f", at {place(source)}" if source else "")
        row = {"name": name, "cause": cause, "source": source}
        rows.append(row | {"before_ns": before_ns, "after_ns": after_ns})
    return rows


def _line_that_grew(less: list[Cost], more: list[Cost]) -> Place | None:
    """Name a line only if it makes most of the difference.

    An edit moves lines, so those of a function are told apart by their order alone, and not at all
    if their number has changed.
    """
    old, new = _by_function(less), _by_function(more)
    growth: list[tuple[int, Cost]] = []
    for function, costs in new.items():
        earlier = old.get(function, [])
        if len(earlier) == len(costs):
            growth += [(b["ns"] - a["ns"], b) for a, b in zip(earlier, costs, strict=True)]
        elif not earlier:
            growth += [(cost["ns"], cost) for cost in costs]
    most_ns, cost = max(growth, key=lambda grown: grown[0], default=(0, None))
    return cost["source"] if cost and 2 * most_ns > _total(more) - _total(less) > 0 else None


def _by_function(costs: list[Cost]) -> dict[tuple[str, str | None], list[Cost]]:
    placed = [(source, cost) for cost in costs if (source := cost["source"]) and source["file"]]
    found = defaultdict(list)
    for source, cost in sorted(placed, key=lambda pair: pair[0]["line"] or 0):
        found[PurePath(str(source["file"])).name, source["function"]].append(cost)
    return found


def _is_explained(budget: list[Cost]) -> bool:
    unexplained = [cost for cost in budget if cost["cause"] == causes.UNEXPLAINED]
    return _total(unexplained) < MOST_UNEXPLAINED * _total(budget)


def _total(costs: list[Cost]) -> int:
    return sum(cost["ns"] for cost in costs)
