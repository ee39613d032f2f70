"""From two sides' timings to a verdict, and from a verdict to a gate."""

from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Literal

from gpulab.comparison import statistics
from gpulab.comparison.statistics import Estimate, Verdict
from gpulab.comparison.timings import (
    LOAD,
    MEDIAN_STEP,
    PROCESS,
    REQUEST,
    STEP,
    Timings,
    ratio_of_calls,
)
from gpulab.session.roles import is_untraced

START_UP_JITTER_NS = 20e6
OTHER_BATCH = 0.01

# A load sent at a fixed rate has the same throughput on a slower server, so the first of these
# that exists is checked too.
SECOND_OPINIONS = ("median latency", "mean latency")

BASES = {
    "step": "marked steps",
    "load": "a server's load",
    "whole-process": "the whole process",
    "span": "the length of a trace",
    "kernel-time": "kernel time alone",
    "windows": "a fixed length of time",
}
OTHER_CALLS = (
    "The model is called another number of times in a step. The verdict is on the step time. If "
    "those calls are on new samples, profile both with --samples-per-step."
)
CAVEATS = {
    "whole-process": "No steps are marked, so start-up counts too, and so does a cold cache.",
    "span": "No steps are marked: this holds only if both traces cover the same work.",
    "kernel-time": "Only kernels were timed: this holds only if both files cover the same work.",
}


@dataclass(frozen=True)
class Figure:
    label: str
    before_ns: float
    after_ns: float
    estimate: Estimate


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    figures: list[Figure] = field(default_factory=list)  # the first decides; none if refused
    notes: list[str] = field(default_factory=list)


def judge(
    before: Timings,
    after: Timings,
    interleaved: bool = False,
    confidence: float = statistics.CONFIDENCE,
) -> Judgement:
    if reason := why_incomparable(before, after):
        return Judgement("unclear", notes=[reason])
    notes = [CAVEATS[before.basis]] if before.basis in CAVEATS else []
    if not is_untraced(before.timed_by):
        notes.append("These times were taken under a profiler, which slows code unevenly.")
    if _batches_differ(before, after) and before.each_call and before.each_call == after.each_call:
        notes.append(OTHER_CALLS)
    elif _batches_differ(before, after):
        notes.append(
            f"A step did {before.items_per_step:,.0f} {before.item}s before and "
            f"{after.items_per_step:,.0f} after, so the verdict is on the time per {before.item}."
        )
        before, after = _per_item(before), _per_item(after)

    labels = [label for label in before.figures if label in after.figures]
    figures = [
        _figure(label, before, after, confidence if interleaved else None) for label in labels
    ]
    if before == after and not interleaved:
        exact = [replace(figure, estimate=Estimate(1, 1, 1)) for figure in figures]
        return Judgement("same", exact, ["Both sides are the same measurement."])
    if doubt := _doubt(*_deciding(figures)):
        return Judgement("unclear", figures, [doubt, *notes])
    return Judgement(figures[0].estimate.verdict, figures, notes)


def gate(
    judgement: Judgement, limit: float
) -> Literal["passed", "failed", "undecided", "unjudged"]:
    """Judge a gate, which passes only if it has ruled out a slowdown above the limit."""
    if not judgement.figures:
        return "unjudged"
    deciding = _deciding(judgement.figures)
    if any(f.estimate.low > 1 and f.estimate.ratio > 1 + limit for f in deciding):
        return "failed"
    is_ruled_out = all(figure.estimate.high <= 1 + limit for figure in deciding)
    return "passed" if is_ruled_out and not _may_be_fixed_time(deciding[0]) else "undecided"


def memory_gate(
    before: Timings, after: Timings, limit: float
) -> Literal["passed", "failed", "unjudged"]:
    old, new = before.peak_memory_bytes, after.peak_memory_bytes
    return "unjudged" if not (old and new) else "failed" if new > old * (1 + limit) else "passed"


def why_incomparable(before: Timings, after: Timings) -> str | None:
    if before.timed_by != after.timed_by:
        return (
            f"BEFORE was timed by its {before.timed_by} pass and AFTER by its {after.timed_by} "
            "pass, and each tool has a cost of its own. Record both with the same one."
        )
    if before.basis != after.basis:
        return (
            f"BEFORE measures {BASES[before.basis]} and AFTER {BASES[after.basis]}, which have no "
            "ratio. Record both in the same way."
        )
    shared = before.figures.keys() & after.figures.keys()
    if before.load != after.load and REQUEST not in shared:
        return "The loads differ and printed no throughput. Send both servers the same load."
    if not shared:
        return "These sessions timed no known amount of work. Mark the program's steps."
    return None


def _batches_differ(before: Timings, after: Timings) -> bool:
    """Say whether a step did another amount of work, unless all its calls were counted."""
    if ratio_of_calls(before, after):
        return False
    old, new = before.items_per_step, after.items_per_step
    is_alike = before.basis == "step" and before.item == after.item
    return bool(is_alike and old and new and abs(new / old - 1) > OTHER_BATCH)


def _per_item(side: Timings) -> Timings:
    steps = side.figures[STEP]
    scaled: list[statistics.Process] = [
        [ns / (side.items_per_step or 1) for ns in p] for p in steps
    ]
    return replace(side, figures={f"time per {side.item}": scaled, STEP: steps})


def _figure(label: str, before: Timings, after: Timings, in_turns: float | None) -> Figure:
    """`in_turns` is the confidence, for sides that took turns."""
    centre: statistics.Centre = median if label == MEDIAN_STEP else fmean
    sides = before.figures[label], after.figures[label]
    if in_turns:
        estimate = statistics.paired(*sides, centre, in_turns)
    else:
        jitter = START_UP_JITTER_NS if label in (PROCESS, LOAD) else 0
        estimate = statistics.apart(*sides, centre, jitter, (before.unsteady, after.unsteady))
    estimate = estimate.for_equal_work(ratio_of_calls(before, after) or 1)
    before_ns, after_ns = (statistics.typical(side, centre) for side in sides)
    return Figure(label, before_ns, after_ns, estimate)


def _deciding(figures: list[Figure]) -> list[Figure]:
    return [figures[0], *[f for f in figures[1:] if f.label in SECOND_OPINIONS][:1]]


def _doubt(first: Figure, second: Figure | None = None) -> str | None:
    """Return a reason to withhold the first figure's verdict. It never adds a claim."""
    if _may_be_fixed_time(first):
        return (
            "The load reported no throughput, and its duration would not change if it runs for a "
            "fixed time. Send a fixed number of requests, or use a tool that prints its rate."
        )
    opinion = second.estimate.verdict if second else None
    if second and opinion in ("faster", "slower") and opinion != first.estimate.verdict:
        return (
            f"The {second.label} is {second.estimate.ratio:.2f}x what it was, which the "
            f"{first.label} does not bear out."
        )
    return None


def _may_be_fixed_time(figure: Figure) -> bool:
    return figure.label == LOAD and figure.estimate.verdict in ("same", "unclear")
