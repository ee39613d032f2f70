"""The parts of torch.profiler's JSON that we use. Decoding passes over everything else."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw, Struct

from gpulab.readers.cuda import Integers

ARGUMENT_NAMES = {
    "registers": "registers per thread",
    "shared_bytes": "shared memory",
    "graph": "graph id",
    "dimensions": "Input Dims",
    "types": "Input type",
    "settings": "Concrete Inputs",
    "call_stack": "Call stack",
    "sequence": "Sequence number",
    "forward_thread": "Fwd thread id",
    "device_type": "Device Type",
    "device_id": "Device Id",
    "allocated": "Total Allocated",
    "reserved": "Total Reserved",
    "address": "Addr",
    "block_bytes": "Bytes",
    "collective": "Collective name",
    "elements_in": "In msg nelems",
    "elements_out": "Out msg nelems",
}
ABSENT = Raw(b"null")
LATEST_MICROSECOND, LONGEST_MICROSECONDS = 4e15, 1e13


class Arguments(Struct, rename=ARGUMENT_NAMES, gc=False, frozen=True):
    """Untyped, since events of other kinds may use the same keys for other things."""

    correlation: Any = None
    device: Any = None
    stream: Any = None
    grid: Any = (None,) * 3
    block: Any = (None,) * 3
    registers: Any = None
    shared_bytes: Any = None
    graph: Any = None
    dimensions: Raw = ABSENT
    types: Raw = ABSENT
    settings: Raw = ABSENT
    call_stack: Any = ""
    sequence: Any = None
    forward_thread: Any = -1
    device_type: Any = None
    device_id: Any = None
    allocated: Any = None
    reserved: Any = None
    address: Any = None
    block_bytes: Any = None
    collective: Any = None
    elements_in: Any = None
    elements_out: Any = None
    dtype: Any = None
    name: Any = None
    labels: Any = None
    bytes: Any = None


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Raw = ABSENT
    dur: float = 0
    args: Arguments = Arguments()


class Device(Struct, rename="camel"):
    id: int
    name: str | None = None
    total_global_mem: int | None = None
    num_sms: int | None = None
    compute_major: int | None = None
    compute_minor: int | None = None


class Distributed(Struct):
    rank: int | None = None


class Document(Struct, rename="camel"):
    device_properties: list[Device] | None = None
    distributed_info: Distributed | None = None
    base_time_nanoseconds: int = 0
    host_name: str | None = msgspec.field(default=None, name="host_name")


def starts(events: Sequence[Event]) -> Integers:
    """Read start times in nanoseconds from their digits, since a double would round them.

    An impossible time is read as 0, for the checks to find.
    """
    joined = b",".join([event.ts for event in events]).replace(b'"', b"")
    texts = pc.split_pattern(pa.array([joined], pa.string()), ",").flatten()
    roughly = texts.cast(pa.float64()).to_numpy()
    is_zero = ~((abs(roughly) >= 1e-3) & (abs(roughly) < LATEST_MICROSECOND))
    if is_zero.any():  # also such as 1e-99, which no decimal can hold
        texts, roughly = pc.if_else(is_zero, "0", texts), np.where(is_zero, 0, roughly)
    exactly = texts.cast(pa.decimal128(38, 3), safe=False)
    nanoseconds = np.frombuffer(exactly.buffers()[1], np.int64, 2 * len(exactly))[::2].copy()
    if (abs(nanoseconds / 1000 - roughly) > 2).any():
        raise ValueError("An event's time has too many digits.")
    return nanoseconds


def durations(events: Sequence[Event]) -> Integers:
    microseconds = np.array([event.dur for event in events], float)
    return np.array(np.rint(microseconds.clip(0, LONGEST_MICROSECONDS) * 1000), np.int64)
