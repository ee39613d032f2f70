"""The budget as the terminal and the page show it."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from gpulab.analysis import causes
from gpulab.report.wording import is_incomplete
from gpulab.session.summary_format import Place, Summary


class Part(NamedTuple):
    title: str
    ns: int
    share: float
    lines: list[tuple[Place, int]]  # the costliest


def by_cause(summary: Summary) -> list[Part]:
    """List the causes, or none if nothing is known of them."""
    parts: list[Part] = []
    if is_incomplete(summary):
        return parts
    for cause, group in groupby(summary["budget"], itemgetter("cause")):
        costs, title = list(group), causes.TITLES[cause]
        if summary["kind"] == "gpu" and cause != causes.UNEXPLAINED:
            title = f"{'GPU' if cause in causes.ON_GPU else 'Idle'}: {title[0].lower()}{title[1:]}"
        lines = [(cost["source"], cost["ns"]) for cost in costs if cost["source"]]
        parts.append(_part(summary, title, sum(cost["ns"] for cost in costs), lines))
    return parts if any(cost["cause"] != causes.UNEXPLAINED for cost in summary["budget"]) else []


def by_phase(summary: Summary) -> list[Part]:
    """List the phases, or none if the profile tells none apart."""
    costs = summary["budget_by_phase"]
    if is_incomplete(summary) or all(
        cost["phase"] in (causes.OTHER, causes.UNEXPLAINED) for cost in costs
    ):
        return []
    return [_part(summary, cost["phase"], cost["ns"], []) for cost in costs]


def _part(summary: Summary, title: str, ns: int, lines: list[tuple[Place, int]]) -> Part:
    return Part(title, ns, ns / summary["steps"]["mean_ns"], lines)
