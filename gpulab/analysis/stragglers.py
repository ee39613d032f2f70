"""The rank that the others wait for, and why it is late."""

import statistics
from collections import Counter
from typing import NamedTuple

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.basis import workers
from gpulab.analysis.budget import account_for_cpu
from gpulab.analysis.busy import busy_ns, exposed_ns
from gpulab.analysis.causes import Charge
from gpulab.analysis.idle import account_for_lanes
from gpulab.analysis.names import COLLECTIVE
from gpulab.analysis.scope import while_measuring
from gpulab.analysis.sources import Sources
from gpulab.session.arrays import groups, only, union
from gpulab.session.session import Session
from gpulab.session.summary_format import Place
from gpulab.session.work import Lane

MORE_WORK, CLOCKS, LATE_START, UNKNOWN = "more work", "clocks", "late start", "unknown"
# A reason explains at least this share of the wait.
MOSTLY = 0.5
SLOWER_KERNEL = 1.05
STEPS = "SELECT process, count(*) AS count FROM steps WHERE NOT is_warmup GROUP BY process"
STEPPING = """
SELECT process, rank FROM {0}.processes SEMI JOIN {0}.steps USING (process) WHERE rank IS NOT NULL
"""
CALLS = f"""
SELECT process, start_ns, start_ns + duration_ns AS end_ns FROM {while_measuring("collectives")}
WHERE name LIKE 'gloo:%'
"""


class Rank(NamedTuple):
    """Its figures are for one step."""

    process: int
    number: int | None
    lanes: list[Lane]  # none on a CPU
    steps: int
    collectives: float
    communicating_ns: float
    exposed_ns: float


class Reason(NamedTuple):
    cause: str  # one of the above, or of the budget's
    ns: float = 0  # a step, beyond what the other rank spends on it
    source: Place | None = None


def ranks_of(session: Session) -> list[Rank]:
    has_gpu_collectives = session.work.lanes and session.work.named(COLLECTIVE).any()
    if not session.work.lanes and (sampled := _sampled_ranks(session)):
        return sampled
    if not (has_gpu_collectives or session.is_stored("collectives")):
        return []
    steps = {row["process"]: row["count"] for row in session.query(STEPS)}
    numbers = {row["process"]: row["rank"] for row in session.query("FROM processes")}
    ranks = []
    if not has_gpu_collectives:
        calls = session.arrays(CALLS)
        for process, places in groups(calls["process"]):
            spans, count = union(only(calls, places)).inside(), steps.get(process, 1)
            ns = (spans["end_ns"] - spans["start_ns"]).sum() / count
            ranks.append(Rank(process, numbers[process], [], count, len(places) / count, ns, ns))
        return ranks
    is_collective = session.work.named(COLLECTIVE)
    for lanes in _by_rank(session, numbers):
        totals = np.zeros(3)
        for ran in (lane.measured for lane in lanes):
            chosen = is_collective[ran["activity"]]
            totals += chosen.sum(), ran["duration_ns"].sum(where=chosen), exposed_ns(ran, chosen)
        if totals[0]:
            process, count = lanes[0].processes[0], sum(steps.get(lane.owner, 1) for lane in lanes)
            ranks.append(Rank(process, numbers.get(process), lanes, count, *totals / count))
    return ranks


def _sampled_ranks(session: Session) -> list[Rank]:
    """Time ranks' waits on a CPU by the sampler, which sees more steps than torch.profiler."""
    schema, ranks = session.pass_for("samples"), []
    rows = session.query(STEPPING.format(schema)) if schema != session.profile else []
    in_profile = {row["rank"]: row["process"] for row in session.query("FROM processes")}
    for row in rows if rows[1:] else ():
        accounts, steps, _ = account_for_cpu(
            session, Sources(session, schema), schema, [row["process"]]
        )
        ns = sum(ns for c, ns in accounts.idle.items() if c.cause == causes.COMMUNICATION) / steps
        ranks.append(Rank(in_profile.get(row["rank"], -1), row["rank"], [], steps, 1, ns, ns))
    return ranks


def waits_in_turn(session: Session, ranks: list[Rank]) -> float:
    """Return a step's wait for whichever rank is last: each collective less its shortest time."""
    is_collective = session.work.named(COLLECTIVE) if session.work.lanes else np.zeros(0, bool)
    lanes = (rank.lanes[0].measured for rank in ranks if len(rank.lanes) == 1)
    times = [ran["duration_ns"][is_collective[ran["activity"]]] for ran in lanes]
    if len(times) < 2 or len(set(map(len, times))) > 1:
        return 0
    waited = (np.mean(times, axis=0) - np.min(times, axis=0)).sum() / ranks[0].steps
    return min(float(waited), statistics.fmean(rank.exposed_ns for rank in ranks))


def straggler(ranks: list[Rank]) -> tuple[Rank, Rank, float] | None:
    """Return the rank that spends least time in collectives, a typical other, and the wait.

    Collectives end for all at once. That needs no common clock, only the same collectives.
    """
    counts = [rank.collectives for rank in ranks]
    if len(ranks) < 2 or min(counts) < 0.9 * max(counts):
        return None
    slow, *others = sorted(ranks, key=lambda rank: rank.communicating_ns)
    waited = min(
        statistics.median(rank.communicating_ns for rank in others) - slow.communicating_ns,
        statistics.median(rank.exposed_ns for rank in others) - slow.exposed_ns,
    )
    return slow, others[len(others) // 2], float(waited)


def why(session: Session, slow: Rank, other: Rank, waited_ns: float) -> Reason:
    """Find what the slow rank spends the time on, which the other spends waiting."""
    if slow.lanes:
        more_ns = _computing_ns(session, slow) - _computing_ns(session, other)
        if more_ns >= MOSTLY * waited_ns:
            return Reason(CLOCKS if _is_slower(session, slow, other) else MORE_WORK, more_ns)
        if _waits_only_at_first(session, slow, other, waited_ns):
            return Reason(LATE_START, waited_ns)
    schema = session.profile if slow.lanes else session.pass_for("samples")
    sources = Sources(session, schema)
    own, others = (_idle(session, sources, schema, rank) for rank in (slow, other))
    more: Counter[str] = Counter()
    for costs, sign in ((own, 1), (others, -1)):
        for charge, ns in costs.items():
            more[charge.cause] += sign * round(ns)
    for cause, ns in more.most_common(1):
        if ns >= MOSTLY * waited_ns and cause != causes.UNEXPLAINED:
            source = sources.costliest((c.stack, n) for c, n in own.items() if c.cause == cause)
            return Reason(MORE_WORK if cause == causes.COMPUTE else cause, ns, source)
    return Reason(UNKNOWN)


def _by_rank(session: Session, numbers: dict[int, int | None]) -> list[list[Lane]]:
    """Group the lanes that are recordings of one rank. A file of its own makes each a process."""
    found: dict[object, list[Lane]] = {}
    worker_of = workers(session)
    for lane in session.work.lanes:
        process = lane.processes[0]
        worker = worker_of.get(process, process) if numbers.get(process) is None else None
        found.setdefault((numbers.get(process), worker, lane.gpu), []).append(lane)
    return list(found.values())


def _computing_ns(session: Session, rank: Rank) -> float:
    is_other = ~session.work.named(COLLECTIVE)
    work = (only(lane.measured, is_other[lane.measured["activity"]]) for lane in rank.lanes)
    return sum(map(busy_ns, work)) / rank.steps


def _is_slower(session: Session, slow: Rank, other: Rank) -> bool:
    """Say whether the same kernels, in the same shapes and numbers, take longer."""
    sides = []
    for rank in (slow, other):
        rows = session.query(
            "SELECT name::VARCHAR AS name, [grid_x, grid_y, grid_z]::VARCHAR AS grid,"
            " sum(count) AS count, sum(total_ns) AS ns FROM measured_kernels"
            " WHERE list_contains(?, process) AND NOT regexp_matches(name, ?) GROUP BY ALL",
            [process for lane in rank.lanes for process in lane.processes],
            COLLECTIVE.pattern,
        )
        sides.append({(r["name"], r["grid"], r["count"] / rank.steps): r["ns"] for r in rows})
    ratio = other.steps / slow.steps
    slower = [k for k, ns in sides[0].items() if ns * ratio >= SLOWER_KERNEL * sides[1].get(k, ns)]
    matched_ns = sum(ns for key, ns in sides[0].items() if key in sides[1])
    return len(slower) > 1 and matched_ns >= 0.98 * sum(sides[0].values())


def _waits_only_at_first(session: Session, slow: Rank, other: Rank, waited_ns: float) -> bool:
    is_collective, firsts = session.work.named(COLLECTIVE), []
    for ran in (rank.lanes[0].measured for rank in (slow, other)):
        firsts.append(ran["duration_ns"][is_collective[ran["activity"]]][:1].sum())
    is_one_of_many = other.collectives * other.steps > 1 and other.steps > 1
    return bool(is_one_of_many and firsts[1] - firsts[0] >= 0.8 * waited_ns * other.steps)


def _idle(session: Session, sources: Sources, schema: str, rank: Rank) -> dict[Charge, float]:
    """Return what a rank's CPU does in a step while its GPU, if it has one, is idle."""
    if rank.lanes:
        accounts, steps = account_for_lanes(session, rank.lanes), rank.steps
    else:
        same = session.query(f"FROM {schema}.processes WHERE rank = ?", rank.number)
        processes = [rank.process] if schema == session.profile else [p["process"] for p in same]
        accounts, steps, _ = account_for_cpu(session, sources, schema, processes)
    return {c: ns / steps for c, ns in (accounts.idle + accounts.between_steps).items()}
