"""Times a version of a program against another, in turns, until it is clear whether it gains."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpulab.comparison.judgement import Judgement, judge
from gpulab.comparison.statistics import Estimate
from gpulab.comparison.timings import Timings, pooled, ratio_of_calls
from gpulab.errors import GpulabError
from gpulab.units import format_speedup
from playbooks.trials import turns
from playbooks.trials.versions import Version, Versions

TRIAL_LOOKS, FINAL_LOOKS = (3, 4, 6), (3, 5, 8)
LEAST_GAIN = 1.03  # less is not worth a change


@dataclass
class FinalRounds:
    gain: Estimate
    before_ns: float
    after_ns: float  # for as much work as before
    ratio_of_calls: float = 1
    exact: "FinalRounds | None" = None  # without the fixes that lower precision

    @property
    def is_as_fast_at_full_precision(self) -> bool:
        exact = self.exact and self.exact.gain
        return bool(
            exact and exact.verdict == "faster" and exact.ratio < self.gain.ratio * LEAST_GAIN
        )

    @property
    def why_not_faster(self) -> str | None:
        if self.gain.verdict == "faster":
            return None
        if not looks_faster(self.gain):
            return "In the final rounds, the gain did not hold."
        shown = format_speedup(*self.gain.speedup)
        return (
            f"In the final rounds the result ran {shown}, which may be chance. "
            "Try a larger --budget, more --steps or a quieter host."
        )


def trial_rounds(
    versions: Versions, before: Version, after: Version, has_time_for: Callable[[int], bool]
) -> Estimate:
    _, judgement = turns.until_clear(
        lambda side: versions.time((before, after)[side]),
        _is_settled,
        lambda rounds: has_time_for(2 * rounds),
        TRIAL_LOOKS,
    )
    return estimate_of(judgement)


def final_rounds(
    versions: Versions, best: Version, exact: Version | None, deadline: float
) -> FinalRounds:
    """Time the result in runs of its own, since those that chose it may have been lucky."""
    exact_runs: list[Timings] = []

    def run(side: int) -> Timings:
        if side and exact:
            exact_runs.append(versions.time(exact))
        return versions.time(best if side else versions.original)

    def has_time_for(rounds: int) -> bool:
        a_round = sum(each.run_seconds for each in (versions.original, best, exact) if each)
        return time.monotonic() + rounds * a_round < deadline

    runs, judgement = turns.until_clear(run, _is_settled, has_time_for, FINAL_LOOKS)
    before, after = map(pooled, runs)
    final = _outcome(before, after, judgement)
    if exact:
        after = pooled(exact_runs)
        final.exact = _outcome(before, after, judge(before, after, interleaved=True))
    return final


def _outcome(before: Timings, after: Timings, judgement: Judgement) -> FinalRounds:
    work = ratio_of_calls(before, after) or 1
    return FinalRounds(estimate_of(judgement), before.mean_step_ns, after.mean_step_ns / work, work)


def looks_faster(estimate: Estimate | None) -> bool:
    return bool(estimate and estimate.ratio * LEAST_GAIN < 1)


def estimate_of(judgement: Judgement) -> Estimate:
    if not judgement.figures:
        raise GpulabError(judgement.notes[0], "")
    return judgement.figures[0].estimate


def _is_settled(judgement: Judgement) -> bool:
    """How much slower a version is does not matter, so that gets no more rounds."""
    return judgement.verdict != "unclear" or not looks_faster(estimate_of(judgement))
