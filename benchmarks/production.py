"""What the tracer costs when it is left in a program: asleep, in short windows, and over time."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.analysis import Result
from benchmarks.tracing import PROCESSES, SETTLING, Bench, intervals, several
from benchmarks.turns import Contender, Figures, Group, Turns, ratio, running
from gpulab.comparison.statistics import student
from gpulab.errors import GpulabError

# The contender's workload, and the steps in a turn of 10 to 30 ms.
WORKLOADS = {"FLAN-T5": ("tokens", 1), "training": ("training", 1), "graph server": ("serving", 15)}
LONG_RUNNING = ("training", "graph server")
WINDOW, PERIOD_SECONDS = "200ms", 10
# Windows are timed in a shorter period, in the later part of which the tracer is at rest again.
SHORT_PERIOD_SECONDS, SHORT_PERIODS, AT_REST = 1.5, 5, (0.55, 0.95)
FIRST, AGEING, LAST = 60, 240, 30  # seconds


def asleep(bench: Bench, plain: Contender) -> Result:
    """Time a program that has the tracer loaded, as `launch` sets it up, and is never captured."""
    contenders = {"untraced": plain, "asleep": bench.traced(plain, GPULAB_CAPTURE="request")}
    with bench.untraced_at_first(plain, several(contenders)) as group:
        costs = bench.cost_of_loading(group)
    _check_that_it_worked(bench, "processes WHERE cupti IS NOT NULL", PROCESSES)
    return {"intervals": intervals(costs, "untraced")}


def continuous(bench: Bench, plain: Contender, **settings: str) -> Result:
    """Add the cost of a window to that between windows.

    Turns cannot show both at once: a process that mostly waits meets too many windows for its work.
    """
    one_window = {"GPULAB_DURATION": f"{0.75 * SETTLING * bench.round_seconds:f}s"}
    many = {"GPULAB_DURATION": WINDOW, "GPULAB_EVERY": f"{SHORT_PERIOD_SECONDS}s"}
    resting = several({"untraced": plain, "resting": bench.traced(plain, **one_window, **settings)})
    busy = {"windows": bench.traced(plain, **many, **settings)}
    with bench.untraced_at_first(plain, resting | busy) as group:
        between = ratio(bench.cost_of_loading(group, resting), "resting", "untraced")
        lost = _seconds_lost(group, "windows")
    _check_that_it_worked(bench, "kernels", PROCESSES + 1)
    return {
        "intervals": {"between windows": between, "in all": in_all(between, lost)},
        "ms_lost_to_a_window": round(1000 * float(np.mean(lost))),
    }


def _seconds_lost(group: Group, name: str) -> list[float]:
    turns = group.take_turns(seconds=(SHORT_PERIODS + 1) * SHORT_PERIOD_SECONDS, only=[name])
    return lost_in_each_period(turns.times[name], [end - group.loaded_at for end in turns.ended])


def lost_in_each_period(times: list[int], ends: list[float]) -> list[float]:
    """Set the turns of each whole period beside those of its part at rest, in seconds."""
    took = np.array(times)
    periods, phases = np.divmod(np.array(ends) / SHORT_PERIOD_SECONDS, 1)
    at_rest = (AT_REST[0] < phases) & (phases < AT_REST[1])
    whole = (periods == number for number in np.unique(periods)[1:-1])
    return [SHORT_PERIOD_SECONDS * (1 - took[p & at_rest].mean() / took[p].mean()) for p in whole]


def in_all(between: list[float], lost_seconds: list[float]) -> list[float]:
    shares = np.array(lost_seconds) / PERIOD_SECONDS
    of_windows = student(len(shares) - 1) * shares.std(ddof=1) / math.sqrt(len(shares))
    margin = math.hypot(between[2] - between[1], of_windows)
    return [round(between[1] / (1 - shares.mean()) + end, 4) for end in (-margin, 0, margin)]


def endurance(bench: Bench, plains: Mapping[str, Contender] | None = None) -> Result:
    """Set each process beside its own first minute, after five, in time and in memory."""
    plains = plains or {name: bench.pytorch(*WORKLOADS[name]) for name in LONG_RUNNING}
    duty_cycle = {"GPULAB_DURATION": WINDOW, "GPULAB_EVERY": f"{PERIOD_SECONDS}s"}
    # A leak that comes with each window shows a hundred times sooner in these.
    frequent = {"GPULAB_DURATION": "20ms", "GPULAB_EVERY": "100ms"}
    modes = {"continuous": duty_cycle, "frequent windows": frequent, "full trace": {}}
    traced = {
        f"{name}, {mode}": bench.traced(plain, GPULAB_MAX_DISK="20MB", **settings)
        for name, plain in plains.items()
        for mode, settings in modes.items()
    }
    # One process of each does much of the work. The untraced ones show the spread.
    with running(several(dict(plains)) | traced, bench.folder, bench.show) as group:
        first = group.take_turns(seconds=FIRST)
        ageing = group.take_turns(seconds=AGEING, only=traced)
        last = group.take_turns(seconds=LAST)
    _check_that_it_worked(bench, "kernels", 1)  # the cap may have taken the others' files
    slowing = last.since(first)

    def of_workload(name: str) -> Result:
        own: Figures = {"untraced": slowing[name]} | {m: slowing[f"{name}, {m}"] for m in modes}
        growth = {mode: _growth_in_mb(first, last, f"{name}, {mode}") for mode in modes}
        return {
            "intervals": {mode: ratio(own, mode, "untraced") for mode in modes},
            "growth_in_mb": {"untraced": _growth_in_mb(first, last, name)} | growth,
        }

    turns = sum(len(each.ended) for each in (first, ageing, last))
    return {name: of_workload(name) for name in plains} | {"turns_of_each": turns}


def _growth_in_mb(first: Turns, last: Turns, name: str) -> float:
    before, after = (np.max(turns.resident_bytes[name], axis=1) for turns in (first, last))
    return round(float(np.mean(after - before)) / 1e6, 1)


def _check_that_it_worked(bench: Bench, rows: str, processes: int) -> None:
    """A tracer that was not loaded, or met no work, would seem to cost nothing."""
    found = bench.read_trace().query(f"SELECT DISTINCT process FROM {rows}")
    if len(found) < processes:
        problem = f"The tracer worked in {len(found)} of {processes} processes."
        raise GpulabError(problem, "Run `gpulab doctor`.")


def _on(
    workloads: Iterable[str], measure: Callable[[Bench, Contender], Result]
) -> Callable[[Bench], Result]:
    def measure_each(bench: Bench) -> Result:
        results = {}
        for name in workloads:
            (folder := bench.folder / name).mkdir()
            results[name] = measure(replace(bench, folder=folder), bench.pytorch(*WORKLOADS[name]))
        return results

    return measure_each


BENCHMARKS: dict[str, Callable[[Bench], Result]] = {
    "asleep": _on(LONG_RUNNING, asleep),
    "continuous": _on(WORKLOADS, continuous),
    # The graph server keeps CUPTI attached anyway.
    "continuous-attached": _on(["training"], partial(continuous, GPULAB_DETACH="never")),
    "endurance": endurance,
}
