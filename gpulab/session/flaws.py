"""What must hold in any trace, and what in this one does not. See docs/reference/analyze.md.

The stored tables keep everything. What fails is left out of `measured`, and so of every figure.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpulab.session import clock_checks, stream_checks
from gpulab.session.arrays import (
    Array,
    Columns,
    Labels,
    distinct,
    groups,
    integers,
    only,
    part,
    sort_by,
)
from gpulab.session.database import Database
from gpulab.session.launches import ACTIVITY, CALLER, TIMES, Launches, join_launches
from gpulab.session.roles import source_of

REASONS = ("", "outside the recording", "recorded twice", "too long", "no duration")
SOUND, OUTSIDE, TWICE, TOO_LONG, NO_DURATION = range(len(REASONS))
BEFORE_THE_RECORDING = -(2**62)
# A tool that counts microseconds gives the shortest kernels none, but not one that takes this long.
NEVER_ZERO_NS = 5000
CALL = "SELECT max(duration_ns) AS ns FROM calls WHERE process = ? AND correlation = ?"


@dataclass
class Flaws:
    left_out: pa.Table  # work, with its `activity` and `reason`
    clock_error_ns: int = 0
    queued_before: int = 0  # work that was launched before the recording began
    without_launch: int = 0  # other work, in a trace that has launches
    without_work: int = 0  # launches in the measured steps
    graphs_without_work: int = 0  # among those
    incomplete_steps: int = 0  # which are not measured


class Checked(NamedTuple):
    """The work whose times can be believed. It does not depend on the steps."""

    work: Columns
    lost: Columns  # the launches of work that ran at a time that is not known
    activities: pa.Table
    callers: pa.Table
    flaws: Flaws


def read_checked(session: Database) -> Checked:
    activities, callers = Labels(ACTIVITY), Labels(CALLER)
    launches = join_launches(session, activities, callers)
    work = launches.work
    process_of = integers(activities.table["process"].combine_chunks()).astype(np.int32)
    is_timed = bool(work["start_ns"].any())  # Nsight Compute's kernels have no start
    process, wait = process_of[work["activity"]], functools.partial(_longest_wait, session)
    error_ns = clock_checks.align_clocks(work, process, wait) if is_timed else 0
    sort_by(work, work["start_ns"])
    process = process_of[work["activity"]]
    work["flaw"] = np.zeros(len(process), np.int8)
    if is_timed:
        _find_false_times(launches, activities.table, process)

    flawed = np.flatnonzero(work["flaw"])
    left_out = {name: work[name][flawed] for name in (*TIMES, "activity")}
    reasons = pa.array(REASONS).take(work["flaw"][flawed])
    flaws = Flaws(pa.table(left_out | {"reason": reasons}), error_ns)
    flaws.queued_before, flaws.without_launch = _count_without_launch(work, process)

    unseen = flawed[(work["flaw"][flawed] != TWICE) & work.pop("has_launch")[flawed]]
    more = only({"process": process} | work, unseen) | {"is_graph": np.zeros(len(unseen), bool)}
    lost = {name: np.r_[column, more[name]] for name, column in launches.without_work.items()}
    lost["has_record"] = np.arange(len(lost["process"])) >= len(launches.without_work["process"])
    flaw = work.pop("flaw")
    sort_by(work, flaw)
    sound = part(work, 0, len(flaw) - len(flawed))
    return Checked(sound, lost, activities.table, callers.table, flaws)


def _longest_wait(session: Database, process: int, correlation: int) -> int:
    if source_of(session.profile).is_our_tracer:  # whose window may open behind a full queue
        return clock_checks.LONGEST_QUEUE_NS
    return int(session.query(CALL, process, correlation)[0]["ns"] or 0) + clock_checks.PROMPT_NS


def _find_false_times(launches: Launches, activities: pa.Table, process: Array) -> None:
    work, flaw = launches.work, launches.work["flaw"]
    flaw[clock_checks.outside_the_recording(work, process)] = OUTSIDE
    streams = activities.select(["process", "device", "stream"]).combine_chunks().to_batches()[0]
    # The CPU makes a copy from the host to the host, whatever stream it is given.
    is_on_gpu = pc.not_equal(activities["name"], "HtoH").fill_null(True)
    stream_of = np.where(pc.and_(streams["stream"].is_valid(), is_on_gpu), distinct(streams)[0], -1)
    flaw[stream_checks.left_behind(work, stream_of, flaw != SOUND, launches.last_call_ns)] = OUTSIDE
    flaw[_without_duration(work)] = NO_DURATION
    twice, overrunning = stream_checks.check_streams(work, stream_of, flaw != SOUND)
    flaw[twice], flaw[overrunning] = TWICE, TOO_LONG
    flaw[stream_checks.never_ending(work, flaw != SOUND, launches.last_call_ns)] = TOO_LONG


def _without_duration(work: Columns) -> Array:
    """Find work of no length, where others of its name and shape take their time."""
    is_sound = work["flaw"] == SOUND
    if not len(empty := np.flatnonzero((work["duration_ns"] <= 0) & is_sound)):
        return empty
    has_run = is_sound & (work["duration_ns"] > 0)
    shortest = np.full(work["activity"].max() + 1, np.inf)
    np.minimum.at(shortest, work["activity"][has_run], work["duration_ns"][has_run])
    peers_ns = shortest[work["activity"][empty]]
    return np.asarray(empty[np.isfinite(peers_ns) & (peers_ns >= NEVER_ZERO_NS)])


def _count_without_launch(work: Columns, process: Array) -> tuple[int, int]:
    """Count the work that was queued before the recording, which no step gets, and the rest."""
    before = rest = 0
    for _, places in groups(process) if not work["has_launch"].all() else ():
        has_launch = work["has_launch"][places]
        if not has_launch.any():
            continue
        lacking = places[~has_launch & (work["flaw"][places] == SOUND)]
        ids = work["correlation"][lacking]
        earlier = lacking[(ids > 0) & (ids < work["correlation"][places[has_launch]].min())]
        # Where launches go unrecorded all along, as Triton's may, the first ones prove nothing.
        first_ns = work["launched_ns"][places[has_launch]].min()
        if 2 * len(earlier) > len(lacking) and _is_a_backlog(only(work, earlier), first_ns):
            work["launched_ns"][earlier] = BEFORE_THE_RECORDING
            before, rest = before + len(earlier), rest - len(earlier)
        rest += len(lacking)
    return before, rest


def _is_a_backlog(ran: Columns, first_launch_ns: int) -> bool:
    """Say whether work ran without a pause until the first launch, as what is queued does."""
    ended = np.maximum.accumulate(ran["start_ns"] + ran["duration_ns"])
    resumed = np.minimum(ran["start_ns"][1:], first_launch_ns)
    return not np.any(resumed - ended[:-1] > clock_checks.PROMPT_NS)
