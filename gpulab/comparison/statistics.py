"""Ratios of times, with intervals. docs/reference/compare.md gives the reasoning.

The unit of evidence is the process. Its steps, and the ranks of one run, share whatever made
that process fast or slow, so they give one figure. All arithmetic is on logarithms, where a
standard deviation of 0.05 is a spread of 5%.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance
from typing import Literal

import numpy as np

CONFIDENCE = 0.95
SAME_WITHIN = 0.03

# Allowances, as standard deviations, for noise that the data at hand cannot show.
PROCESS_NOISE = 0.06  # between the processes of a session; fades as they are measured
SESSION_DRIFT = 0.04  # of a whole session, which no number of repeats within it reveals
DRIFT_PER_SPREAD = 0.5  # or this much of the measured spread, if that is more
BUSY_HOST = 0.4  # between sessions, of the time that is spent on a core or waiting for one
ROUNDS_BIAS = 0.005  # what follows a side through every round, such as its memory layout

# A lone process is cut into this many stretches, to see how far the host wanders meanwhile.
STRETCHES = 4
SLOW_STEP = 2  # times the median

Verdict = Literal["faster", "slower", "same", "unclear"]
Process = Sequence[float]  # its positive times, in order: one for each step, or just one
Centre = Callable[[Process], float]


@dataclass(frozen=True)
class Estimate:
    """The ratio of after to before."""

    ratio: float
    low: float
    high: float

    @property
    def speedup(self) -> tuple[float, float, float]:
        """How many times as fast it is after, and the low and the high end of that."""
        return 1 / self.ratio, 1 / self.high, 1 / self.low

    def for_equal_work(self, work: float) -> "Estimate":
        """Allow for steps that did `work` times as much after, by chance.

        None or all of a step's time may grow with that work, so the interval spans both.
        """
        return Estimate(self.ratio / work, self.low / max(1, work), self.high / min(1, work))

    @property
    def verdict(self) -> Verdict:
        if self.low >= 1 / (1 + SAME_WITHIN) and self.high <= 1 + SAME_WITHIN:
            return "same"
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "unclear"


@dataclass(frozen=True)
class _Variance:
    value: float
    freedom: float = math.inf  # an allowance is stated, not estimated


def apart(
    before: Sequence[Process],
    after: Sequence[Process],
    centre: Centre = median,
    jitter: float = 0,
    unsteady: tuple[float, float] = (0, 0),
) -> Estimate:
    """Compare sessions that ran one after the other: Welch's interval, plus the allowances.

    `jitter` is noise of a fixed size, in the unit of the times, such as that of starting up.
    `unsteady` is the share of each side's time that other load on the host could have stretched.
    """
    change = math.log(typical(after, centre) / typical(before, centre))
    doubts = [*_doubts(before, centre, jitter), *_doubts(after, centre, jitter)]
    return _estimate(change, doubts + [_Variance((BUSY_HOST * share) ** 2) for share in unsteady])


def paired(
    before: Sequence[Process],
    after: Sequence[Process],
    centre: Centre = median,
    confidence: float = CONFIDENCE,
) -> Estimate:
    """Compare two or more rounds in random order, where drift cancels, by a paired t-interval."""
    changes = [math.log(centre(a) / centre(b)) for b, a in zip(before, after, strict=True)]
    measured = _Variance(variance(changes) / len(changes), len(changes) - 1)
    return _estimate(fmean(changes), [measured, _Variance(ROUNDS_BIAS**2)], confidence)


def is_hopeless(
    estimate: Estimate, rounds: int, most: int, confidence: float, against: float
) -> bool:
    """Say whether, at this spread, even the most rounds would leave the answer open."""
    narrowing = student(most - 1, confidence) / student(rounds - 1, confidence)
    margin = math.log(estimate.high / estimate.ratio) * narrowing * math.sqrt(rounds / most)
    return margin > max(abs(math.log(estimate.ratio / against)), math.log1p(SAME_WITHIN))


def typical(processes: Sequence[Process], centre: Centre = median) -> float:
    """Return the geometric mean over processes, in which each counts once."""
    return math.exp(fmean(math.log(centre(process)) for process in processes))


@functools.cache
def student(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Find Student's t. atan(t / √freedom) has the density cos^(freedom-1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence, mass / mass[-1], edges[1:]))


def _doubts(processes: Sequence[Process], centre: Centre, jitter: float) -> list[_Variance]:
    """List the sources of variance in one side's typical time."""
    count = len(processes)
    parts = processes if count > 1 else _stretches(processes[0])
    # Taken at the interval's end, two deviations out, so that it holds for the shortest times too.
    relative_jitter = math.log1p(2 * jitter / typical(processes, centre)) / 2
    unseen = PROCESS_NOISE**2 + relative_jitter**2
    doubts = [_Variance(SESSION_DRIFT**2), _Variance(unseen / count**2)]
    if len(parts) > 1:
        spread = variance(math.log(centre(part)) for part in parts)
        # A host that is unsteady within a session drifts further between two.
        more_drift = max(0, spread * DRIFT_PER_SPREAD**2 - SESSION_DRIFT**2)
        doubts.append(_Variance(spread / count + more_drift, len(parts) - 1))
    return doubts


def _stretches(steps: Process) -> list[Process]:
    """Cut a process into parts. Slow steps that recur, such as checkpoints, are no sign of an
    unsteady host, so each part gets the same share of them."""
    limit = SLOW_STEP * median(steps)
    slow = [place for place, time in enumerate(steps) if time > limit]
    periods = {later - earlier for earlier, later in itertools.pairwise(slow)}
    if len(periods) != 1 or max(slow[0] + 1, len(steps) - slow[-1]) > min(periods):
        return _cut(steps, min(STRETCHES, len(steps)))
    usual = [time for time in steps if time <= limit]
    count = min(STRETCHES, len(slow))
    parts = zip(_cut(usual, count), _cut([steps[place] for place in slow], count), strict=True)
    return [[fmean(quick)] * len(usual) + [fmean(long)] * len(slow) for quick, long in parts]


def _cut(steps: Process, count: int) -> list[Process]:
    return [steps[len(steps) * i // count : len(steps) * (i + 1) // count] for i in range(count)]


def _estimate(change: float, doubts: list[_Variance], confidence: float = CONFIDENCE) -> Estimate:
    total = sum(doubt.value for doubt in doubts)
    # Satterthwaite's degrees of freedom, rounded down.
    inverse = sum((doubt.value / total) ** 2 / doubt.freedom for doubt in doubts)
    margin = student(int(1 / max(inverse, 0.001)), confidence) * math.sqrt(total)
    return Estimate(*(math.exp(change + offset) for offset in (0, -margin, margin)))
