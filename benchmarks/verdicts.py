"""How often `compare` is wrong, on real processes and a host whose load comes and goes."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, quantiles

from benchmarks.analysis import Result
from gpulab.comparison.judgement import Judgement, gate, judge
from gpulab.comparison.timings import Timings, of_steps
from playbooks.trials import turns

PYTHON = [sys.executable, "-I", "-S"]
PROGRAM = [*PYTHON, str(Path(__file__).with_name("stepper.py"))]
NEIGHBOUR = """
import random, time
while True:
    time.sleep(random.uniform(0, 4))
    until = time.monotonic() + random.uniform(0, 4)
    while time.monotonic() < until:
        pass
"""
LINES = 200  # of text in a step; a slowdown is planted as more of them
TRIALS, POWER_TRIALS = 160, 20
SLOWDOWNS = (10, 20, 50, 100, 200)  # in percent
GATE = 0.05


def measure(rounds: int | None, folder: Path, show: Callable[[str], None]) -> Result:
    """Count wrong verdicts in `rounds` trials of identical runs, which share no process."""
    count, chance = rounds or TRIALS, random.Random(0)
    with _neighbours():
        sessions, in_turns = [], []
        for number in range(count):
            show(f"identical runs: trial {number + 1} of {count}")
            sessions.append((_run(0), _run(0)))
            in_turns.append(_in_turns(0, chance))
        # Real sessions are minutes apart: each BEFORE meets the AFTER of half a run later.
        later = sessions[count // 2 :] + sessions[: count // 2]
        stored = [judge(a[0], b[1]) for a, b in zip(sessions, later, strict=True)]
        found, passed = {}, {}
        for percent in SLOWDOWNS:
            show(f"{percent}% more work")
            judged = [_in_turns(percent, chance) for _ in range(min(count, POWER_TRIALS))]
            found[percent] = fmean(each.verdict == "slower" for each in judged)
            passed[percent] = fmean(gate(each, GATE) == "passed" for each in judged)

    cuts = quantiles((run.mean_step_ns for pair in sessions for run in pair), n=20)
    by_default = [
        then if first.verdict == "unclear" else first
        for first, then in zip(stored, in_turns, strict=True)
    ]
    results = {
        "trials": count,
        "95th_over_5th_percentile_of_identical_runs": cuts[-1] / cuts[0],
        "false_alarms_by_default": fmean(map(_is_alarm, by_default)),
        "false_alarms_from_stored_sessions": fmean(map(_is_alarm, stored)),
        "false_alarms_in_turns": fmean(map(_is_alarm, in_turns)),
        "false_gate_failures": fmean(gate(each, GATE) == "failed" for each in by_default),
        "false_gate_passes": fmean(passed.values()),
        **{f"{percent}%_slowdowns_found": share for percent, share in found.items()},
    }
    return {key: round(value, 3) for key, value in results.items()}


@contextlib.contextmanager
def _neighbours() -> Iterator[None]:
    """Run two processes for each core, which are busy for half of the time."""
    argvs = itertools.repeat([*PYTHON, "-c", NEIGHBOUR], 2 * (os.cpu_count() or 1))
    running = list(map(subprocess.Popen, argvs))
    try:
        yield
    finally:
        for process in running:
            process.kill()
            process.wait()


def _run(percent: int) -> Timings:
    """Time one process. It is on a core throughout, so all of its time is unsteady."""
    printed = subprocess.check_output([*PROGRAM, str(LINES + LINES * percent // 100)])
    return replace(of_steps([[float(ns) for ns in printed.split()]]), unsteady=1)


def _in_turns(percent: int, chance: random.Random) -> Judgement:
    _, judgement = turns.until_clear(
        lambda side: _run(side * percent),
        lambda judgement: judgement.verdict != "unclear",
        lambda _: True,
        chance=chance,
    )
    return judgement


def _is_alarm(judgement: Judgement) -> bool:
    return judgement.verdict in ("faster", "slower")
