"""Runs two sides in turns until the answer is clear, or until more turns would not make it so."""

import random
from collections.abc import Callable, Sequence

from gpulab.comparison import statistics
from gpulab.comparison.judgement import Judgement, judge
from gpulab.comparison.timings import Timings, pooled

# The answer is looked at after these rounds only, and each look gets its share of the risk.
LOOKS = (3, 4, 6, 9, 13, 20)
Runs = tuple[list[Timings], list[Timings]]


def until_clear(
    run: Callable[[int], Timings],
    is_decided: Callable[[Judgement], bool],
    has_time_for: Callable[[int], bool],
    looks: Sequence[int] = LOOKS,
    against: float = 1,
    chance: random.Random | None = None,
) -> tuple[Runs, Judgement]:
    """`run` times side 0 or 1. `against` is the ratio that the answer must be told apart from."""
    runs: Runs = ([], [])
    order = [0, 1] if (chance or random.Random()).random() < 0.5 else [1, 0]
    risk = (1 - statistics.CONFIDENCE) / len(looks)
    for look, following in zip(looks, [*looks[1:], None], strict=True):
        while len(runs[0]) < look:
            for side in order:
                runs[side].append(run(side))
            order.reverse()  # or going first would pass for speed
        judgement = judge(pooled(runs[0]), pooled(runs[1]), interleaved=True, confidence=1 - risk)
        if not (following and judgement.figures) or is_decided(judgement):
            break
        estimate = judgement.figures[0].estimate
        is_hopeless = statistics.is_hopeless(estimate, look, looks[-1], 1 - risk, against)
        if (is_hopeless and look > looks[0]) or not has_time_for(following - look):
            break
    return runs, judgement
