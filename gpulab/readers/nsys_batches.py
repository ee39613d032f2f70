"""From a batch of an nsys table's columns to ours."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpulab.readers.cuda import Integers
from gpulab.session.arrays import groups
from gpulab.session.tables import Batch

# A global ID holds the thread in its lowest 24 bits, and the process in the next 24.
ID_MASK = (1 << 24) - 1
LATEST_NS = 1 << 62


class Sampled(NamedTuple):
    """The samples that nsys took of one thread, in order."""

    start: Integers
    key: Integers  # by which its stack is found


def by_thread(batches: Iterable[Batch], names: str) -> dict[int, Integers]:
    """Gather these columns for each global thread ID, in the order of the first: a time."""
    parts = defaultdict(list)
    for rows in batches:
        columns = np.stack([rows[name] for name in names.split()])
        if max(int(columns[0].max()), -int(columns[0].min())) > LATEST_NS:
            raise ValueError("it holds an impossible time")
        for thread, places in groups(rows["globalTid"]):
            parts[thread].append(columns.take(places, 1))
    found = {}
    for thread in list(parts):
        columns = np.concatenate(parts.pop(thread), 1)
        found[thread] = columns.take(np.argsort(columns[0], kind="stable"), 1)
    return found


def among(column: str, numbers: Integers) -> str:
    """Write a condition in SQL."""
    return f"{column} IN ({','.join(map(str, numbers.tolist()))})"


def thread_span(rows: Batch) -> Batch:
    owner = {"process": pid_of(rows["globalTid"]), "thread": rows["globalTid"] & ID_MASK}
    return owner | {"start_ns": rows["start"], "duration_ns": durations_of(rows)}


def durations_of(rows: Batch) -> Integers:
    if (
        max(
            max(int(rows[e].max(initial=0)), -int(rows[e].min(initial=0))) for e in ("start", "end")
        )
        > LATEST_NS
    ):
        raise ValueError("it holds an impossible time")
    return np.asarray(np.maximum(rows["end"] - rows["start"], 0))


def pid_of(global_id: Any) -> Any:
    return global_id >> 24 & ID_MASK


def distinct(values: Integers) -> list[int]:
    return list(pa.array(values).unique().to_pylist())


def known(values: Integers) -> Any:
    return pa.array(values, mask=values < 0)
