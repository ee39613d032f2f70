"""The table `allocations`, from a trace's events of allocating and freeing."""

from typing import Any

import numpy as np
import pyarrow as pa

from gpulab.readers.nesting import Frames, Nest, nullable
from gpulab.session.arrays import FOREVER, Columns, groups, only
from gpulab.session.tables import FAILED, Batch

# A program that goes on to allocate this often has caught its failure.
MOST_AFTER_DYING = 20


def has_died(events: Columns) -> bool:
    """Say whether an allocation failed, and the program got no further."""
    failed = events["start_ns"][events["has_failed"] > 0]
    later = (events["start_ns"] > failed.max(initial=0)) & (events["bytes"] > 0)
    return bool(len(failed) and later.sum() <= MOST_AFTER_DYING)


def allocations(
    events: Columns, nests: dict[int, Nest], listed: dict[str, Any] | None, frames: Frames
) -> Batch:
    """Pair each allocation with its release, and add the older blocks that were `listed`.

    An event has `start_ns`, `thread`, `device`, `address`, `bytes` and `has_failed`.
    """
    events["stack"] = np.zeros(len(events["bytes"]), np.int64)
    for thread, places in groups(events["thread"]):
        if thread in nests:
            events["stack"][places] = nests[thread].stacks_at(events["start_ns"][places])
    blocks = _paired(only(events, events["has_failed"] == 0))
    kinds: list[str | None] = [None] * len(blocks["bytes"])
    failed = only(events, np.flatnonzero(events["has_failed"] * has_died(events))[-1:])
    parts = [blocks, failed | {"freed_ns": failed["start_ns"], "freed_by": failed["stack"]}]
    kinds += [FAILED] * len(failed["bytes"])
    if listed:
        parts.append(_label(blocks, kinds, listed, frames))
    rows = {name: np.concatenate([part[name] for part in parts]) for name in blocks}
    began_ns = events["start_ns"].min() if len(events["bytes"]) else (listed or {})["time_ns"]
    is_older = rows["start_ns"] == -FOREVER
    starts = np.where(is_older, began_ns - 1, rows["start_ns"])
    is_kept = rows["freed_ns"] == FOREVER
    return {
        **{name: rows[name] for name in ("thread", "device", "bytes")},
        **{name: nullable(rows[name]) for name in ("stack", "freed_by")},
        "start_ns": starts,
        "duration_ns": pa.array(rows["freed_ns"] - starts, mask=is_kept),
        "is_older": is_older,
        "kind": pa.array(kinds, pa.string()),
    }


def _paired(events: Columns) -> Columns:
    """Return the blocks. One that is freed and was never allocated is older than the trace."""
    events = only(events, np.lexsort((events["start_ns"], events["address"], events["device"])))
    is_new = events["bytes"] > 0
    same_place = [events[name][1:] == events[name][:-1] for name in ("device", "address")]
    has_next = np.r_[same_place[0] & same_place[1], False][: len(is_new)]
    is_freed = has_next & ~np.roll(is_new, -1)
    blocks = {name: events[name] for name in ("thread", "device", "address")} | {
        "bytes": abs(events["bytes"]),
        "start_ns": np.where(is_new, events["start_ns"], -FOREVER),
        "stack": events["stack"] * is_new,
        # Where a release went unrecorded, the next use of the address shows that it had happened.
        "freed_ns": np.where(has_next, np.roll(events["start_ns"], -1), FOREVER),
        "freed_by": np.roll(events["stack"], -1) * is_freed,
    }
    np.copyto(blocks["freed_ns"], events["start_ns"], where=~is_new)
    np.copyto(blocks["freed_by"], events["stack"], where=~is_new)
    return only(blocks, is_new | ~np.roll(has_next, 1))


def _label(
    blocks: Columns, kinds: list[str | None], listed: dict[str, Any], frames: Frames
) -> Columns:
    """Give the listed blocks their kinds, and return those of them that the trace lacks."""
    time_ns = listed["time_ns"]
    alive = np.flatnonzero((blocks["start_ns"] <= time_ns) & (time_ns < blocks["freed_ns"]))
    addresses = zip(*(blocks[name][alive].tolist() for name in ("device", "address")), strict=True)
    places = dict(zip(addresses, alive.tolist(), strict=True))
    stacks = [frames.chain(0, map(tuple, stack)) for stack in listed["stacks"]]
    older = []
    for device, address, size, kind, stack in listed["blocks"]:
        if (place := places.get((device, address))) is None:
            older.append((0, device, address, size, -FOREVER, stacks[stack], FOREVER, 0))
            kinds.append(kind)
        else:
            kinds[place] = kind
            blocks["stack"][place] = blocks["stack"][place] or stacks[stack]
    return dict(zip(blocks, np.array(older, np.int64).reshape(-1, len(blocks)).T, strict=True))
