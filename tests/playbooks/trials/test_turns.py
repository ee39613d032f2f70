"""Stopping as soon as the answer is clear, on seeded simulations of a host that wanders."""

import math
import random
from statistics import fmean

from gpulab.comparison.timings import of_steps
from playbooks.trials.turns import LOOKS, until_clear


def trial(chance, ratio, noise):
    level = 0

    def run(side):
        nonlocal level
        level += chance.gauss(0, noise / 2)
        return of_steps([[math.exp(level + chance.gauss(0, noise)) * ratio**side]])

    def is_decided(judgement):
        return judgement.verdict != "unclear"

    runs, judgement = until_clear(run, is_decided, lambda _: True, chance=chance)
    return len(runs[0]), judgement.verdict


def test_looking_several_times_keeps_false_alarms_under_one_in_twenty():
    chance = random.Random(0)
    verdicts = [trial(chance, 1, 0.04)[1] for _ in range(400)]

    assert fmean(verdict in ("faster", "slower") for verdict in verdicts) <= 0.05


def test_a_large_change_takes_few_rounds_and_a_small_one_is_still_found():
    chance = random.Random(1)
    large, small = ([trial(chance, ratio, 0.02) for _ in range(50)] for ratio in (2, 1.06))

    assert set(large) == {(LOOKS[0], "slower")}
    assert fmean(verdict == "slower" for _, verdict in small) >= 0.9
