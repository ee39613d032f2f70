"""Joins each kernel, copy and memset to the call that launched it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpulab.session.arrays import Array, Columns, Labels, groups, integers, mask, part, sort_by
from gpulab.session.database import Database
from gpulab.session.roles import source_of
from gpulab.session.tables import FLAG, INT, LONG, SHAPE, TEXT

ROWS_AT_ONCE = 250_000
KINDS = {"kernels": "kernel", "copies": "copy", "memsets": "memset"}
ACTIVITY = pa.schema(
    {"process": INT, "device": INT, "stream": LONG, "kind": TEXT, "name": TEXT}
    | dict.fromkeys(SHAPE, INT)
    | {"in_graph": FLAG, "bytes": LONG, "host_memory": TEXT}
)
CALLER = pa.schema({"process": INT, "thread": LONG, "stack": INT})
TIMES = ("start_ns", "duration_ns", "launched_ns", "correlation")
ID_BITS = 40  # a correlation ID has 32, and means nothing outside its process
BUILDS_A_GRAPH, ONE_KERNEL, GRAPH = -1, 1, 2
CAPTURES = """
SELECT process, start_ns, contains(api, 'Begin')::INTEGER AS begins FROM calls
WHERE kind = 'capture' ORDER BY start_ns
"""


class Launches(NamedTuple):
    work: Columns  # TIMES, `activity`, `caller` and `has_launch`
    without_work: Columns  # `process`, `launched_ns`, `caller` and `is_graph`
    last_call_ns: int


def join_launches(session: Database, activities: Labels, callers: Labels) -> Launches:
    calls = _calls(session, callers)
    count = sum(_count(session, table) for table in KINDS)
    work: Columns = {name: np.empty(count, np.int64) for name in TIMES}
    work |= {name: np.empty(count, np.int32) for name in ("activity", "caller")}
    work["has_launch"] = np.empty(count, bool)
    has_work, done = np.zeros(len(calls["key"]), bool), 0
    for table, kind in KINDS.items():
        for batch in stored_batches(session, table):
            rows = part(work, done, done := done + len(batch))
            for name in ("start_ns", "duration_ns", "correlation"):
                rows[name][:] = integers(batch[name], missing=0)
            named = batch.rename_columns({"direction": "name"}) if kind == "copy" else batch
            rows["activity"][:] = activities.number(named, kind=kind)
            has_work[_join(rows, batch, calls, callers)] = True
    # Our tracer also records the launches that only build a graph. So in a process with graphs,
    # a missing kernel shows only if no more come, as happens once another profiler starts.
    if source_of(session.profile).is_our_tracer and not session.is_stored("losses"):
        processes = calls["key"] >> ID_BITS
        with_graphs = processes[np.isin(calls["launches"], (BUILDS_A_GRAPH, GRAPH))]
        has_work |= _up_to_the_last(has_work, calls["key"]) & np.isin(processes, with_graphs)
    without_work = _without_work(session, calls, has_work)
    return Launches(work, without_work, int(calls["start_ns"][:-1].max(initial=0)))


def _up_to_the_last(chosen: Array, keys: Array) -> Array:
    """Mask each process's calls as far as its last chosen one. The keys are in order."""
    mask = np.zeros(len(keys), bool)
    places = np.flatnonzero(chosen)
    processes = keys[places] >> ID_BITS
    for last in places[np.flatnonzero(np.diff(processes, append=-1))]:
        mask[np.searchsorted(keys, keys[last] >> ID_BITS << ID_BITS) : last + 1] = True
    return mask


def _join(rows: Columns, batch: pa.RecordBatch, calls: Columns, callers: Labels) -> Array:
    """Fill in a batch's launches, and return their places among the calls.

    IDs rise with time, so work whose launch is missing was launched before the next call.
    """
    key = _call_key(batch)
    call = np.searchsorted(calls["key"], key)
    has_id = np.asarray(batch["correlation"].is_valid())
    rows["has_launch"][:] = is_known = (calls["key"][call] == key) & has_id
    rows["launched_ns"][:] = calls["start_ns"][call]
    rows["caller"][:] = calls["caller"][call]
    if "stack" in batch.schema.names and batch["stack"].null_count < len(batch):
        _use_own_stacks(rows, batch["stack"], is_known, callers)
    if not is_known.all():
        has_next = has_id & (calls["key"][call] >> ID_BITS == key >> ID_BITS)
        latest = np.where(has_next, rows["launched_ns"], rows["start_ns"])
        rows["launched_ns"][~is_known] = np.minimum(latest, rows["start_ns"])[~is_known]
        rows["caller"][~is_known] = callers.number(batch.filter(~is_known))
    return np.asarray(call[is_known])


def _use_own_stacks(rows: Columns, stacks: pa.Array, is_known: Array, callers: Labels) -> None:
    """Give work that has a stack of its own a caller with that, and the thread of its launch."""
    places = np.flatnonzero(np.asarray(stacks.is_valid()) & is_known)
    own = callers.table.take(rows["caller"][places]).drop_columns("stack")
    for batch in own.append_column("stack", stacks.take(places)).combine_chunks().to_batches():
        rows["caller"][places] = callers.number(batch)


def _without_work(session: Database, calls: Columns, has_work: Array) -> Columns:
    """Find the launches of which no work was recorded. Those that a graph captured have none."""
    places = np.flatnonzero((calls["launches"] > 0) & ~has_work)
    places = places[calls["key"][places] != calls["key"][places - 1]]
    process, times = calls["key"][places] >> ID_BITS, calls["start_ns"][places]
    is_lost = np.ones(len(places), bool)
    marks = session.arrays(CAPTURES) if len(places) else {"process": places}
    for owner, own in groups(marks["process"]):
        before = np.searchsorted(marks["start_ns"][own], times)
        is_open = np.r_[1 - marks["begins"][own[0]], marks["begins"][own]] > 0
        is_lost &= ~((process == owner) & is_open[before])
    found = {"process": process, "launched_ns": times, "caller": calls["caller"][places]}
    found["is_graph"] = calls["launches"][places] == GRAPH
    return {name: column[is_lost] for name, column in found.items()}


def _calls(session: Database, callers: Labels) -> Columns:
    """Read the calls, sorted for searching, with a last row that ends every search."""
    count = _count(session, "calls") + 1
    calls: Columns = {name: np.full(count, np.iinfo(np.int64).max) for name in ("key", "start_ns")}
    calls |= {"caller": np.zeros(count, np.int32), "launches": np.zeros(count, np.int8)}
    done, columns = 0, ["start_ns", "correlation", "kind", "api", *CALLER.names]
    for batch in stored_batches(session, "calls", columns):
        rows = part(calls, done, done := done + len(batch))
        rows["key"][:] = _call_key(batch)
        rows["start_ns"][:] = integers(batch["start_ns"])
        rows["caller"][:] = callers.number(batch)
        is_launch = mask(batch["kind"], "launch".__eq__)
        is_launch &= np.asarray(batch["correlation"].is_valid())
        is_graph = mask(batch["api"], lambda api: "Graph" in api)
        rows["launches"][is_graph] = BUILDS_A_GRAPH
        rows["launches"][is_launch] = np.where(is_graph[is_launch], GRAPH, ONE_KERNEL)
    # A runtime call and the driver call inside it share an ID. The earlier one is the launch.
    sort_by(calls, calls["start_ns"])
    sort_by(calls, calls["key"])
    return calls


def _call_key(batch: pa.RecordBatch) -> Array:
    correlations = integers(batch["correlation"]) & (2**ID_BITS - 1)
    return np.asarray(integers(batch["process"]) << ID_BITS | correlations)


def _count(session: Database, table: str) -> int:
    return pq.read_metadata(session.file_of(table)).num_rows if session.is_stored(table) else 0


def stored_batches(
    session: Database, table: str, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Read a table straight from its file, where names are still numbers."""
    if _count(session, table):
        with pq.ParquetFile(session.file_of(table)) as file:
            yield from file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
