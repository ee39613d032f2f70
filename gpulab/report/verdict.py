"""What is slow, where, and what to try, in a sentence or two."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpulab.analysis import causes
from gpulab.analysis.sources import own_line, place
from gpulab.analysis.steps import overfills_step
from gpulab.report.wording import has_run_out, is_incomplete, period
from gpulab.session.summary_format import Operators, Place, RankedFinding, Steps, Summary
from gpulab.units import format_share, format_time

LONGEST_NAME = 60
MOSTLY_BUSY = 0.7
MINOR = 0.1
OF_MEMORY = ("out-of-memory", "memory-leak")
LONGEST_GAP = "Start with the longest gap in the timeline."
IDLE_HINTS = {
    "whole-process": "Start-up counts as idle time: mark steps with ranges named `step`.",
    "load": "A server idles between requests: try a load with more of them at once.",
}


class Verdict(NamedTuple):
    headline: str
    detail: str


def verdict(summary: Summary) -> Verdict:
    finding = next((one for one in summary["findings"] if one["most_saved_ns"]), None)
    of_memory = next((one for one in summary["findings"] if one["id"] in OF_MEMORY), None)
    if of_memory and (has_run_out(summary) or not finding):
        return Verdict(f"{of_memory['title']}.", f"{of_memory['evidence']} {of_memory['advice']}")
    if not summary["top_kernels"]:
        return _of_finding(summary, finding) if finding else _without_gpu(summary)
    if is_incomplete(summary) or overfills_step(summary["steps"]):
        flaw = "is incomplete" if is_incomplete(summary) else "has more work than fits in a step"
        held = " ".join(_of_finding(summary, finding)) if finding else _hotspot(summary)
        return Verdict(
            f"The trace {flaw}, so it cannot show how busy the GPU is.",
            f"Of the work that it holds: {held}",
        )
    busy = summary["steps"]["gpu_busy_share"]
    if busy is not None and busy < MOSTLY_BUSY and not _explains_much(summary, finding):
        idles = f"The GPU idles for {format_share(1 - busy)} of {period(summary)}"
        if detail := _largest_cost(summary, skipped=causes.ON_GPU):
            return Verdict(f"{idles}.", f"{detail} {_hotspot(summary)}")
        return Verdict(
            f"{idles}, and no known fault says why.",
            f"{_hotspot(summary)} {IDLE_HINTS.get(summary['steps']['basis'], LONGEST_GAP)}",
        )
    if finding:
        return _of_finding(summary, finding)
    if summary["steps"]["basis"] == "untimed":
        headline = "This file has no timeline, so it cannot show what the GPU waits for."
    elif busy is None:
        headline = "No known fault costs time."
    else:
        works = f"The GPU is busy for {format_share(busy)} of {period(summary)}"
        headline = f"{works}, and no known fault costs time."
    return Verdict(headline, _hotspot(summary))


def _without_gpu(summary: Summary) -> Verdict:
    largest = _largest_cost(summary)
    if summary["operators"]:
        headline, detail = _of_operators(summary["operators"], summary["steps"])
        return Verdict(headline, f"{largest} {detail}".strip())
    headline, detail = _of_timing(summary["steps"])
    return Verdict(headline, largest or detail)


def _largest_cost(summary: Summary, skipped: Sequence[str] = ()) -> str:
    """Name the budget's largest cause, if that is known."""
    costs = [cost for cost in summary["budget"] if cost["cause"] not in skipped]
    if not costs or (cause := costs[0]["cause"]) in (causes.UNEXPLAINED, causes.START_UP):
        return ""
    share = (
        sum(cost["ns"] for cost in costs if cost["cause"] == cause) / summary["steps"]["mean_ns"]
    )
    where = f", above all at {_line(line)}" if (line := costs[0]["source"]) else ""
    return f"{causes.TITLES[cause]} takes {format_share(share)} of {period(summary)}{where}."


def _of_operators(operators: Operators, steps: Steps) -> Verdict:
    top, total_ns = operators["top"][0], operators["total_ns"]
    share = format_share(top["share"])
    detail = f"The costliest operator is {_code(top['name'])}, with {share} of operator time."
    if total_ns < MINOR * (steps["profiled_mean_ns"] or 0):
        little = f"Operators take only {format_time(total_ns)}, so the time goes elsewhere."
        detail = f"{little} {detail}"
    return Verdict("This ran on the CPU.", detail)


def _of_timing(steps: Steps) -> Verdict:
    took = f"{'A step' if steps['basis'] == 'step' else 'The run'} took"
    return Verdict(
        f"{took} {format_time(steps['time_ns'])}." if steps["time_ns"] else "Nothing was timed.",
        "No GPU work was profiled, so this does not say where the time goes.",
    )


def _of_finding(summary: Summary, finding: RankedFinding) -> Verdict:
    where = f", above all at {_line(finding['source'])}" if finding["source"] else ""
    change = re.split(r"(?<=[^.]\.) (?=[A-Z`])", finding["advice"], maxsplit=1)[0]
    saved_ns, whole_ns = finding["most_saved_ns"], _whole_ns(summary)
    cost = format_time(saved_ns)
    if finding.get("between_steps_ns", 0) > saved_ns / 2:
        cost = f"{cost} between one marked step and the next"
    elif saved_ns <= whole_ns:
        cost = f"{cost} ({format_share(saved_ns / whole_ns)} of {period(summary)})"
    return Verdict(f"{finding['title']}.", f"That costs up to {cost}{where}. {change}")


def _explains_much(summary: Summary, finding: RankedFinding | None) -> bool:
    return bool(finding and finding["most_saved_ns"] >= MINOR * _whole_ns(summary))


def _whole_ns(summary: Summary) -> int:
    if summary["steps"]["basis"] == "untimed":
        return summary["kernels"]["total_ns"]
    return summary["steps"]["time_ns"]


def _hotspot(summary: Summary) -> str:
    top = summary["top_kernels"][0]
    detail = f"{format_share(top['share'])} of kernel time goes to {_code(top['short_name'])}"
    if line := next((line for line in summary["top_lines"] if line["file"]), None):
        detail += f"; the costliest line is {_line(line)}"
    if summary["copies"]["total_ns"] > summary["kernels"]["total_ns"]:
        detail = f"Copies take longer than kernels. {detail}"
    return f"{detail}."


def _line(line: Place) -> str:
    library = f", in {_code(place(line['library']))}" if "library" in line else ""
    return f"{_code(place(own_line(line)))}{library}"


def _code(name: str) -> str:
    shown = name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}\N{HORIZONTAL ELLIPSIS}"
    return f"`{shown}`"
