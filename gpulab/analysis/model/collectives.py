"""Collectives by kind: their time, the part of it that nothing hides, and their bytes."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from gpulab.analysis import basis
from gpulab.analysis.busy import exposed_ns
from gpulab.analysis.model.operators import operator_times
from gpulab.analysis.names import COLLECTIVE
from gpulab.analysis.scope import while_measuring
from gpulab.session.arrays import Array, Columns, groups
from gpulab.session.session import Session
from gpulab.session.spans import SpanTree
from gpulab.session.summary_format import Collective
from gpulab.session.tables import Row

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = "all-reduce", "all-gather", "reduce-scatter"
ALL_TO_ALL, SEND_RECEIVE, BROADCAST, OTHER = "all-to-all", "send and receive", "broadcast", "other"
# These match the names of calls and of kernels. NCCL's kernels for all-to-all are SendRecv.
KINDS = {
    ALL_REDUCE: "all_?reduce|cross_device_reduce",
    ALL_GATHER: "all_?gather",
    REDUCE_SCATTER: "reduce_?scatter",
    ALL_TO_ALL: "all_?to_?all",
    SEND_RECEIVE: "send|recv",
    BROADCAST: "broadcast",
    "barrier": "barrier",
    "reduce": "reduce",
}
CALLS = """
SELECT process, thread, start_ns, start_ns + duration_ns AS end_ns, bytes, name FROM {}
ORDER BY start_ns, duration_ns DESC
"""


class Matched(NamedTuple):
    """The collective kernels of one lane, by their `places` in it."""

    places: Array
    kinds: Array
    bytes: Array  # of each one's call, or -1. A call's later kernels have 0.


def kind_of(name: str | None) -> str:
    found = (kind for kind, sign in KINDS.items() if re.search(sign, name or "", re.IGNORECASE))
    return next(found, OTHER)


def collectives(session: Session) -> list[Collective]:
    """List the kinds, the longest first. Figures are for one step of one rank."""
    if not session.work.lanes:
        return _on_cpu(session)
    if not session.work.named(COLLECTIVE).any():
        return []
    found = _on_gpu(session)
    times = operator_times(session)
    if times and times.session is not session:  # only that pass has the calls
        sizes = {row["kind"]: row for row in _on_gpu(times.session)}
        for row in found:
            if row["kind"] == SEND_RECEIVE and ALL_TO_ALL in sizes:
                row["kind"] = ALL_TO_ALL if SEND_RECEIVE not in sizes else row["kind"]
            if row["kind"] in sizes and (size := sizes[row["kind"]]["bytes"]) and row["ns"]:
                row["bytes"], row["bytes_per_second"] = size, 1e9 * size / row["ns"]
    return found


def _on_gpu(session: Session) -> list[Collective]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    calls = session.query(CALLS.format("collectives"))
    for lane in session.work.lanes:
        ran = lane.measured
        matched = _match(session, ran, calls)
        for kind in set(matched.kinds.tolist()):
            own = matched.kinds == kind
            chosen = np.zeros(len(ran["activity"]), bool)
            chosen[matched.places[own]] = True
            sizes, times = matched.bytes[own], ran["duration_ns"][chosen]
            totals[kind].update(
                count=int(own.sum()),
                ns=int(times.sum()),
                exposed_ns=exposed_ns(ran, chosen),
                bytes=int(sizes.clip(0).sum()),
                unsized=int((sizes < 0).sum()),
            )
    return _listed(totals, basis.of_work(session))


def _match(session: Session, ran: Columns, rows: list[Row]) -> Matched:
    """Find the call around each collective kernel's launch. It knows better than the name does."""
    work = session.work
    places = np.flatnonzero(work.named(COLLECTIVE)[ran["activity"]])
    kinds, sizes = np.empty(len(places), object), np.full(len(places), -1)
    for activity, own in groups(ran["activity"][places]):
        kinds[own] = kind_of(work.activity(activity)["name"])
    for caller, own in groups(ran["caller"][places]) if rows else ():
        thread = [work.callers[name][caller].as_py() for name in ("process", "thread")]
        calls = [row for row in rows if [row["process"], row["thread"]] == thread]
        edges = (np.array([call[edge] for call in calls], int) for edge in ("start_ns", "end_ns"))
        found, seen = SpanTree(*edges).innermost_at(ran["launched_ns"][places[own]]), set()
        for place, number in zip(own[found >= 0], found[found >= 0].tolist(), strict=True):
            call = calls[number]
            if (kind := kind_of(str(call["name"]))) != OTHER:
                kinds[place] = kind
            sizes[place] = -1 if call["bytes"] is None else 0 if number in seen else call["bytes"]
            seen.add(number)
    return Matched(places, kinds, sizes)


def _on_cpu(session: Session) -> list[Collective]:
    if not session.is_stored("collectives"):
        return []
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for call in session.query(CALLS.format(while_measuring("collectives"))):
        ns, size = call["end_ns"] - call["start_ns"], call["bytes"]
        totals[kind_of(call["name"])].update(count=1, ns=ns, bytes=size or 0, unsized=size is None)
    return _listed(totals, basis.of_host(session, "collectives"))


def _listed(totals: dict[str, Counter[str]], over: basis.Basis) -> list[Collective]:
    rows = []
    for kind, total in totals.items():
        is_sized = total["bytes"] and total["ns"] and not total["unsized"]
        rows.append(
            Collective(
                kind=kind,
                count=over.mean(total["count"]),
                ns=round(over.mean(total["ns"])),
                exposed_ns=round(over.mean(total["exposed_ns"])) if "exposed_ns" in total else None,
                bytes=round(over.mean(total["bytes"])) if is_sized else None,
                bytes_per_second=1e9 * total["bytes"] / total["ns"] if is_sized else None,
            )
        )
    return sorted(rows, key=lambda row: (-row["ns"], row["kind"]))
