"""What the tracer costs when it is left in a program: asleep, in short windows, and over time."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.analysis import Result
from benchmarks.tracing import IN_A_SET, Bench, intervals
from benchmarks.turns import Contender, ratio, take_turns
from gpulab import Session
from gpulab.errors import GpulabError

# The contender's workload, and the steps in a turn of some tens of milliseconds.
WORKLOADS = {"FLAN-T5": ("tokens", 1), "training": ("training", 4), "graph server": ("serving", 40)}
DUTY_CYCLE = {"GPULAB_DURATION": "200ms", "GPULAB_EVERY": "10s"}
ASLEEP_WIDTH, CONTINUOUS_WIDTH = 0.005, 0.02
ASLEEP_SECONDS, CONTINUOUS_SECONDS = 15, 40  # of one set of processes
MINUTES = 6
# A process idles between its turns, so a window counts only as far as it made calls in it.
TIME_IN_WINDOWS = """
SELECT coalesce(sum(next_ns - start_ns), 0) AS ns FROM (
    SELECT *, lead(start_ns) OVER (PARTITION BY process ORDER BY start_ns) AS next_ns
    FROM calls WHERE start_ns BETWEEN ? AND ?
) WHERE next_ns - start_ns - duration_ns < 5e6
"""


def asleep(bench: Bench, plain: Contender, seconds: float = ASLEEP_SECONDS) -> Result:
    """Time a program that has the tracer loaded, as `launch` loads it, and is never captured."""
    contenders = {"untraced": plain, "gpulab": bench.traced(plain, GPULAB_CAPTURE="request")}
    sets = bench.run_until_narrow(contenders, ASLEEP_WIDTH, seconds=seconds)
    _trace_of(bench, len(sets) * IN_A_SET)
    return {"intervals": intervals(sets, "untraced"), "sets_of_processes": len(sets)}


def continuous(
    bench: Bench, plain: Contender, seconds: float = CONTINUOUS_SECONDS, **settings: str
) -> Result:
    """Compare total times, since a median would pass over the turns that met a window."""
    contenders = {"untraced": plain, "gpulab": bench.traced(plain, **DUTY_CYCLE | settings)}
    sets = bench.run_until_narrow(contenders, CONTINUOUS_WIDTH, seconds=seconds)
    session = _trace_of(bench, len(sets) * IN_A_SET)
    traced_ns = sum(session.query(TIME_IN_WINDOWS, s.began_ns, s.ended_ns)[0]["ns"] for s in sets)
    total_ns = sum(sum(turns.totals["gpulab"]) for turns in sets)
    return {
        "intervals": intervals(sets, "untraced"),
        "sets_of_processes": len(sets),
        "share_of_time_traced": round(traced_ns / total_ns, 3),
    }


def endurance(bench: Bench, plain: Contender, seconds: float = 60 * MINUTES) -> Result:
    """Set each process's last minute beside its first, in time and in memory."""
    capped = partial(bench.traced, plain, GPULAB_MAX_DISK="20MB")
    traced = {"continuous": capped(**DUTY_CYCLE), "full trace": capped()}
    # Few, so that each does much of the work. A process's own speed cancels out here.
    several = {n: replace(c, processes=2) for n, c in {"untraced": plain, **traced}.items()}
    turns = take_turns(several, bench.folder, bench.show, MINUTES, seconds)
    _trace_of(bench, 1)  # the cap may have taken the others' files
    minute = len(turns.times["untraced"]) // MINUTES
    slowing = {
        name: [sum(times[-minute:]) / sum(times[:minute]) for times in processes]
        for name, processes in turns.by_process.items()
    }
    growth = {
        name: statistics.fmean(max(sizes[-minute:]) - max(sizes[:minute]) for sizes in processes)
        for name, processes in turns.resident_bytes.items()
    }
    return {
        "intervals": {name: ratio([slowing], name, "untraced") for name in traced},
        "growth_in_mb": {name: round(size / 1e6, 1) for name, size in growth.items()},
    }


def _trace_of(bench: Bench, processes: int) -> Session:
    """A tracer that the driver did not load would seem to cost nothing."""
    session = bench.read_trace()
    if session.query("SELECT count(cupti) AS loaded FROM processes")[0]["loaded"] < processes:
        raise GpulabError("The driver did not load the tracer.", "Run `gpulab doctor`.")
    return session


def _on(
    measure: Callable[[Bench, Contender], Result], *workloads: str
) -> Callable[[Bench], Result]:
    def measure_each(bench: Bench) -> Result:
        results = {}
        for name in workloads:
            (folder := bench.folder / name).mkdir()
            results[name] = measure(replace(bench, folder=folder), bench.pytorch(*WORKLOADS[name]))
        return results

    return measure_each


BENCHMARKS = {
    "asleep": _on(asleep, "training", "graph server"),
    "continuous": _on(continuous, *WORKLOADS),
    "continuous-attached": _on(partial(continuous, GPULAB_DETACH="never"), "FLAN-T5"),
    "endurance": _on(endurance, "training", "graph server"),
}
