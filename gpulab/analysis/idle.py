"""Why the GPU idled. Each idle nanosecond goes to the first of these that explains it, or to none:

1. work that the trace lacks, a profiler's own stall, or the time between steps
2. the latency between pieces of work that were already queued
3. an event, a slow driver call, or what the CPU's samples show in a long gap or of a known kind
4. without samples, a long wait that ends when a batch is uploaded
5. a call in which the CPU waited for the GPU, and so lost its lead
6. a short gap before work that was launched late
7. what the samples show in the other gaps
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.blind_spots import blind_spots
from gpulab.analysis.busy import SHORT_GAP_NS, busy_ns, gaps_before
from gpulab.analysis.causes import Charge
from gpulab.analysis.cpu_activity import Choice, CpuActivity
from gpulab.analysis.names import COLLECTIVE
from gpulab.analysis.phases import Phases
from gpulab.analysis.program_kind import is_serving
from gpulab.analysis.sources import Sources
from gpulab.analysis.waits import WAITS, take_waits
from gpulab.session.arrays import (
    Array,
    Columns,
    groups,
    integers,
    intersect,
    only,
    run_starts,
    union,
)
from gpulab.session.session import Session, once_per_session
from gpulab.session.work import Lane, Work

SHORTEST_INPUT_WAIT_NS = 500_000
LONG_GAP_NS = 1_000_000
SMALLEST_BATCH_BYTES = 16_000
# Without step marks, this much work before an upload tells a batch from a model's weights.
LEAST_WORK_ON_A_BATCH = 10
# Work that was launched this long before the GPU fell idle was already in its queue.
QUEUED_NS = 100_000
# A gap of this share of a step is its line's doing, even if a wait for the GPU came before it.
STANDS_OUT = 0.05
GENERAL = (causes.CPU, causes.WAITING)

STEPS = """
SELECT process, step, start_ns, start_ns + duration_ns AS end_ns FROM steps
WHERE NOT is_warmup ORDER BY start_ns
"""
STALLS = "SELECT process, start_ns, start_ns + duration_ns AS end_ns FROM overheads"


class Wait(NamedTuple):
    activity: int  # the last work before the CPU went on
    charge: Charge


@dataclass
class Accounts:
    """Totals over all steps, on each process's busiest GPU."""

    work: Counter[Charge] = field(default_factory=Counter)
    idle: Counter[Charge] = field(default_factory=Counter)
    between_steps: Counter[Charge] = field(default_factory=Counter)
    # What the rules need to know of those:
    after_waits: Counter[Wait] = field(default_factory=Counter)
    waits: Counter[Wait] = field(default_factory=Counter)
    before_launches_ns: int = 0
    launches: int = 0
    long_gaps: list[int] = field(default_factory=list)  # that nothing explains
    long_gap_stacks: Counter[int | None] = field(default_factory=Counter)


@once_per_session
def account_for_gpu(session: Session) -> Accounts:
    """Share out the profile's time, once for the summary and the page."""
    return account_for_lanes(session, _busiest_lanes(session.work))


def account_for_lanes(session: Session, lanes: list[Lane]) -> Accounts:
    accounts, sources = Accounts(), Sources(session)
    events = [session.arrays(sql) for sql in (STEPS, STALLS, WAITS)]
    for lane in lanes:
        steps, stalls, waits = (only(e, np.isin(e["process"], lane.processes)) for e in events)
        _Gaps(accounts, session, sources, lane, steps).share_out(stalls, waits)
    return accounts


def _busiest_lanes(work: Work) -> list[Lane]:
    owned: dict[int | None, list[Lane]] = {}
    for lane in work.lanes:
        owned.setdefault(lane.owner, []).append(lane)
    return [
        max(lanes, key=lambda lane: busy_ns(lane.measured)) if lanes[1:] else lanes[0]
        for lanes in owned.values()
    ]


class _Gaps:
    """The gap before each piece of one GPU's work. Each `_take` removes what it explains."""

    def __init__(
        self, accounts: Accounts, session: Session, sources: Sources, lane: Lane, steps: Columns
    ) -> None:
        self._accounts, self._session, self._lane = accounts, session, lane
        self._work, self._ran = session.work, lane.measured
        self._steps = steps if self._work.is_in_steps else only(steps, slice(0))
        # Of steps that were chosen for a file, it is not known which part loads the input.
        self._is_marked = self._work.is_in_steps and not session.steps_taken_from
        process = self._work.activity(self._ran["activity"][-1])["process"]
        self._cpu = CpuActivity(session, sources, session.profile, process)
        self._phases = Phases(session, self._cpu.meanings).of(self._ran)
        self._stacks = self._work.callers["stack"].to_pylist()
        self._gaps = gaps_before(self._ran)
        self._count_work()
        self._gaps.clip(0, out=self._gaps)
        if self._work.is_in_steps:
            self._gaps[0] = max(0, self._ran["start_ns"][0] - steps["start_ns"][0])

    def share_out(self, stalls: Columns, waits: Columns) -> None:
        ran, gaps, accounts = self._ran, self._gaps, self._accounts
        is_short, is_queued = gaps <= SHORT_GAP_NS, self._find_queued()
        spots = blind_spots(self._session, self._lane)
        if len(spots["start_ns"]):  # what ran in such a gap, and for how long, is not known
            gaps[union(spots).overlap(ran["start_ns"] - gaps, ran["start_ns"]) > 0] = 0
        pieces = self._take_stalls_and_pauses(stalls, spots)
        self._take(causes.LATENCY, np.flatnonzero(is_queued & (gaps > 0)))
        small = self._take_by_cpu(pieces, is_short)
        if is_serving(self._session):  # which has no loader, and must wait for its tokens
            self._take_long_gaps(np.flatnonzero(~is_short))
        elif not self._cpu.is_sampled:
            self._take_input()
        self._take_waits(waits)
        has_no_line = np.array([stack is None for stack in self._stacks])[ran["caller"]]
        for pieces in self._short_pieces(is_short & has_no_line):
            self._take_samples(pieces, lambda charge: charge._replace(cause=causes.LAUNCH))
        accounts.before_launches_ns += self._take(causes.LAUNCH, np.flatnonzero(is_short))
        self._take_samples(small, self._as_launch, others_are_taken=True)
        self._take_long_gaps(np.flatnonzero(gaps))
        # The rest of a gap, from the call until the work starts, is the driver's.
        left = np.flatnonzero(gaps)
        self._take(causes.LAUNCH, left, gaps[left] - self._until_launched(left).clip(0))

    def _count_work(self) -> None:
        """Charge busy time. Where kinds of work overlap, computing comes first and copying last."""
        ran, work = self._ran, self._work
        kinds = np.where(work.where("kind", "kernel".__eq__), work.named(COLLECTIVE), 2)
        kinds = kinds.astype(np.int8)[ran["activity"]]
        counted: list[Columns] = []
        for kind, cause in enumerate(causes.ON_GPU):
            places = np.flatnonzero(kinds == kind)
            starts, ends = ran["start_ns"][places], ran["duration_ns"][places]
            ends += starts
            np.maximum(starts[1:], np.maximum.accumulate(ends)[:-1], out=starts[1:])
            np.maximum(starts, ends, out=ends)
            covered = union(*counted).overlap(starts, ends) if counted and len(places) else 0
            self._charge(self._accounts.work, cause, places, ends - starts - covered)
            counted.append({"start_ns": starts, "end_ns": ends})

    def _charge(self, account: Counter[Charge], cause: str, places: Array, times: Array) -> None:
        """Charge times to the stack and phase of the work at these places."""
        keys = self._ran["caller"][places].astype(np.int64) * len(causes.PHASES)
        totals = np.bincount(keys + self._phases[places], times)
        for key in np.flatnonzero(totals).tolist():
            caller, phase = divmod(key, len(causes.PHASES))
            charge = Charge(cause, self._stacks[caller], causes.PHASES[phase])
            is_idle = cause == causes.LAUNCH
            account[self._by_purpose(charge) if is_idle else charge] += round(totals[key])

    def _take(self, cause: str, places: Array, times: Array | None = None) -> int:
        """Take some of these gaps, or all, and return how much stayed with this cause."""
        times, charges = self._gaps[places] if times is None else times, Counter[Charge]()
        self._charge(charges, cause, places, times)
        self._gaps[places] -= times
        self._accounts.idle.update(charges)
        return sum(ns for charge, ns in charges.items() if charge.cause == cause)

    def _by_purpose(self, charge: Charge) -> Charge:
        """Give a launch or a wait to what it was for, such as a checkpoint, if that is known."""
        if self._cpu.anomaly_mode and charge.phase == causes.BACKWARD:
            return charge._replace(cause=causes.ANOMALY, stack=self._cpu.anomaly_mode[0]["stack"])
        purpose = self._cpu.meanings.of(charge.stack).cause
        return charge._replace(cause=purpose) if purpose in causes.SIDE_JOBS else charge

    def _find_queued(self) -> Array:
        """Find work that did not wait for the CPU. All the work of a CUDA graph has one launch."""
        ran = self._ran
        is_new_launch = np.r_[True, ran["launched_ns"][1:] != ran["launched_ns"][:-1]]
        self._accounts.launches += int(is_new_launch.sum())
        lead = ran["start_ns"] - ran["launched_ns"]
        lead -= self._gaps
        return np.asarray(~is_new_launch | (lead >= QUEUED_NS))

    def _pieces(self, places: Array) -> Columns:
        ends = self._ran["start_ns"][places]
        occasions = self._ran["step"][places] if self._work.is_in_steps else places
        starts = ends - self._gaps[places]
        return {"start_ns": starts, "end_ns": ends, "gap": places, "occasion": occasions}

    def _take_stalls_and_pauses(self, stalls: Columns, spots: Columns) -> Columns:
        """Return what is left of the longer gaps, and of the one that follows the last work."""
        ran, gaps, steps, accounts = self._ran, self._gaps, self._steps, self._accounts
        long = np.flatnonzero(gaps > SHORT_GAP_NS)
        pieces = self._pieces(long)
        if len(steps["step"]) and not len(spots["start_ns"]):
            ended = (ran["start_ns"] + ran["duration_ns"]).max()
            last = (ended, max(ended, steps["end_ns"].max()), len(gaps), steps["step"][-1])
            pieces = {k: np.r_[c, v] for (k, c), v in zip(pieces.items(), last, strict=True)}
        # Warm-up, and whatever is launched between steps, keeps the GPU busy too.
        other = self._lane.unmeasured
        other = {"start_ns": other["start_ns"], "end_ns": other["start_ns"] + other["duration_ns"]}
        other = only(other, other["end_ns"] > ran["start_ns"][0] - gaps[0])
        ended, next_began = np.maximum.accumulate(steps["end_ns"])[:-1], steps["start_ns"][1:]
        pauses = only({"start_ns": ended, "end_ns": next_began}, next_began > ended)
        pieces = intersect(pieces, union(other).outside())
        in_steps = intersect(pieces, union(pauses).outside())
        stalled = _lengths(intersect(in_steps, union(stalls).inside())).sum()
        accounts.idle[Charge(causes.PROFILER)] += int(stalled)
        # Where much is launched between the marks, they do not enclose the whole step.
        if self._is_marked and len(other["start_ns"]) <= max(len(gaps) / 10, 4 * len(ended)):
            self._take_pauses(intersect(intersect(pieces, union(stalls).outside()), pauses))
        in_steps = intersect(in_steps, union(stalls).outside())
        gaps[long] = np.bincount(in_steps["gap"], _lengths(in_steps), len(gaps) + 1)[long]
        return in_steps

    def _take_pauses(self, pieces: Columns) -> None:
        """Explain the idle time between steps. With no samples, it is taken for loading."""
        between = self._accounts.between_steps
        pieces = only(pieces, _lengths(pieces) >= SHORTEST_INPUT_WAIT_NS)
        pieces = self._cpu.take_events(pieces, between)
        left = _lengths(pieces) - self._cpu.take_samples(pieces, _lengths(pieces), between)
        for occasion, places in () if self._cpu.is_sampled else groups(pieces["occasion"]):
            between[Charge(causes.DATA, None, causes.DATA, occasion)] += round(left[places].sum())

    def _take_by_cpu(self, pieces: Columns, is_short: Array) -> Columns:
        """Take the events, and the samples that come before waits. Return the other pieces."""
        gaps, launched = self._gaps, self._ran["launched_ns"]
        last = only(pieces, pieces["gap"] == len(gaps))
        pieces = only(pieces, pieces["gap"] < len(gaps))
        pieces["end_ns"] = np.minimum(pieces["end_ns"], launched[pieces["gap"]])
        pieces = only(pieces, (_lengths(pieces) > 0) & (gaps[pieces["gap"]] > 0))
        left = self._cpu.take_events(pieces, self._accounts.idle)
        np.subtract.at(gaps, pieces["gap"], _lengths(pieces))
        np.add.at(gaps, left["gap"], _lengths(left))
        steps = self._steps
        step_ns = np.median(_lengths(steps)) if len(steps["step"]) else 0
        is_large = gaps[left["gap"]] >= max(LONG_GAP_NS, STANDS_OUT * step_ns)
        self._take_samples(only(left, is_large), lambda charge: charge)
        for small in (only(left, ~is_large), *self._short_pieces(is_short)):
            self._take_samples(small, lambda charge: None if charge.cause in GENERAL else charge)
        last = self._cpu.take_events(last, self._accounts.idle)
        taken = self._cpu.take_samples(last, _lengths(last), self._accounts.idle)
        if not self._is_marked:  # in a loop, what ends the last step would precede the first
            ends_loop = round(_lengths(last).sum() - taken.sum())
            gaps[0] += ends_loop
            is_short[0] &= gaps[0] <= SHORT_GAP_NS
        return only(left, ~is_large)

    def _short_pieces(self, is_short: Array) -> list[Columns]:
        if not self._cpu.is_sampled:
            return []
        return [self._pieces(np.flatnonzero(is_short & (self._gaps > 0)))]

    def _take_samples(
        self, pieces: Columns, choose: Choice, others_are_taken: bool = False
    ) -> None:
        """Let the samples explain what is left of these pieces."""
        lengths, gaps = _lengths(pieces), self._gaps
        if len(lengths):
            whole = np.bincount(pieces["gap"], lengths)[pieces["gap"]]
            amounts = lengths * np.minimum(1, gaps[pieces["gap"]] / whole)
            idle = self._accounts.idle
            taken = self._cpu.take_samples(pieces, amounts, idle, choose, others_are_taken)
            np.subtract.at(gaps, pieces["gap"], taken.astype(np.int64))

    def _as_launch(self, charge: Charge) -> Charge | None:
        """Count the framework's code between two launches as launching. Leave what is taken."""
        if charge.cause not in GENERAL:
            return None
        is_users = self._cpu.meanings.of(charge.stack).is_users
        is_framework = charge.phase != causes.OTHER and not is_users
        return charge._replace(cause=causes.LAUNCH) if is_framework else charge

    def _take_input(self) -> None:
        ran, work = self._ran, self._work
        is_upload = work.where("name", lambda name: name == "HtoD")
        uploads = np.flatnonzero(is_upload[ran["activity"]])
        is_large = integers(work.activities["bytes"].combine_chunks()) >= SMALLEST_BATCH_BYTES
        is_batch = is_large[ran["activity"][uploads]]
        if self._is_marked:
            is_batch[run_starts(ran["step"][uploads])] = True
        else:
            is_batch &= np.diff(uploads, prepend=0) > LEAST_WORK_ON_A_BATCH
        batches = uploads[is_batch]
        waited = self._until_launched(batches)
        batches, waited = (c[waited >= SHORTEST_INPUT_WAIT_NS] for c in (batches, waited))
        occasions, callers = self._pieces(batches)["occasion"], ran["caller"][batches]
        self._gaps[batches] -= waited
        for ns, occasion, caller in np.c_[waited, occasions, callers].tolist():
            charge = Charge(causes.DATA, self._stacks[caller], causes.DATA, occasion, "inferred")
            self._accounts.idle[charge] += ns

    def _take_waits(self, waits: Columns) -> None:
        ran, accounts = self._ran, self._accounts
        waits = take_waits(waits, self._work, ran, self._gaps, self._steps)
        resumed = waits["resumed"]
        for activity, places in groups(ran["activity"][resumed - 1]):
            for stack, own in groups(waits["stack"][places]):
                first = places[own[0]]
                cause = causes.ALLOCATION if waits["is_free"][first] else causes.SYNC
                phase = causes.PHASES[self._phases[resumed[first] - 1]]
                charge = self._by_purpose(Charge(cause, stack if stack >= 0 else None, phase))
                accounts.idle[charge] += (ns := int(waits["ns"][places[own]].sum()))
                accounts.after_waits[Wait(activity, charge)] += ns
                accounts.waits[Wait(activity, charge)] += len(own)

    def _take_long_gaps(self, places: Array) -> None:
        """Set aside the long gaps that the CPU caused in some way that was not recorded."""
        waited = self._until_launched(places)
        places, waited = places[waited >= LONG_GAP_NS], waited[waited >= LONG_GAP_NS]
        self._gaps[places] -= waited
        self._accounts.long_gaps += waited.tolist()
        for caller, own in groups(self._ran["caller"][places]):
            self._accounts.long_gap_stacks[self._stacks[caller]] += int(waited[own].sum())

    def _until_launched(self, places: Array) -> Array:
        """Return the part of each gap before its work was launched."""
        late = self._ran["start_ns"][places] - self._ran["launched_ns"][places]
        return np.asarray(self._gaps[places] - late.clip(0))


def _lengths(spans: Columns) -> Array:
    return np.asarray(spans["end_ns"] - spans["start_ns"])
