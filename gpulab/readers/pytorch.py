"""Reads torch.profiler's Chrome traces, one event at a time."""

import codecs
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
import numpy as np
import pyarrow as pa

from gpulab.errors import GpulabError
from gpulab.readers.files import open_maybe_gzipped
from gpulab.session.tables import SHAPE, TableWriter

Event = dict[str, Any]

CALL_KINDS = {"Launch": "launch", "Memcpy": "copy", "Memset": "memset", "Synchronize": "sync"}
LATEST_MICROSECOND = 4 * 10**15
STEP_OPERATOR = "ProfilerStep#"


def read_pytorch(path: Path, tables: TableWriter) -> None:
    operators = _Operators()
    has_gpu_work = False
    try:
        for event in _items(path, "traceEvents.item"):
            if event.get("ph") == "X":
                has_gpu_work |= _add_event(event, tables, operators)
        operators.write(tables)
        for device in _devices(path) if has_gpu_work else ():
            _add_device(device, tables)
        tables.check_rows()
    except (
        ijson.JSONError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
    ) as e:
        raise GpulabError(
            f"{path} is not a whole PyTorch trace.",
            "Export it again with torch.profiler's export_chrome_trace.",
            str(e)[:300],
        ) from e
    tables.add("processes", process=0, capture="all")


def _items(path: Path, prefix: str) -> Iterator[Any]:
    with open_maybe_gzipped(path) as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        # Not as floats: a double cannot hold microseconds since 1970 to the nanosecond.
        yield from ijson.items(file, prefix)


def _devices(path: Path) -> list[Event]:
    return list(next(_items(path, "deviceProperties"), []))


def _add_device(device: Event, tables: TableWriter) -> None:
    tables.add(
        "devices",
        process=0,
        device=device["id"],
        name=device["name"],
        memory_bytes=device.get("totalGlobalMem"),
        multiprocessors=device.get("numSms"),
        capability=f"{device.get('computeMajor')}.{device.get('computeMinor')}",
    )


def _nanoseconds(microseconds: Any) -> int:
    if abs(microseconds) > LATEST_MICROSECOND:
        raise ValueError(f"{microseconds} is not a possible time")
    return int(microseconds * 1000)


def _add_event(event: Event, tables: TableWriter, operators: "_Operators") -> bool:
    """True if the event is work on a GPU."""
    category, name, args = event.get("cat", "").lower(), event["name"], event.get("args", {})
    start, duration = _nanoseconds(event["ts"]), _nanoseconds(event["dur"])
    if not isinstance(name, str):
        raise TypeError(f"an event is named {name!r}")
    span = {"process": 0, "start_ns": start, "duration_ns": duration}
    work = span | {key: args.get(key) for key in ("correlation", "stream")}
    work["device"] = args.get("device") or 0
    match category:
        case "kernel":
            shape = [*args.get("grid", [None] * 3), *args.get("block", [None] * 3)]
            shape += [args.get("registers per thread"), args.get("shared memory")]
            tables.add("kernels", name=name, **work, **dict(zip(SHAPE, shape, strict=True)))
        case "gpu_memcpy" | "memcpy":
            direction = re.search(r"\wto\w", name)
            memory = next((m for m in ("pageable", "pinned") if m in name.lower()), None)
            work |= {"direction": direction[0] if direction else "unknown", "host_memory": memory}
            tables.add("copies", bytes=args.get("bytes"), **work)
        case "gpu_memset" | "memset":
            tables.add("memsets", bytes=args.get("bytes"), **work)
        case _:
            _add_host_event(category, event, span, tables, operators)
            return False
    return True


def _add_host_event(
    category: str, event: Event, span: dict[str, int], tables: TableWriter, operators: "_Operators"
) -> None:
    name, digits = event["name"], re.search(r"\d+", str(event.get("tid")))
    thread = int(digits[0]) if digits else 0
    is_operator = category in ("cpu_op", "operator")
    if category == "user_annotation" or (is_operator and name.startswith(STEP_OPERATOR)):
        tables.add("ranges", thread=thread, domain="", name=name, **span)
    elif is_operator:
        operators.add(thread, span["start_ns"], span["duration_ns"], name)
    elif category in ("cuda_runtime", "cuda_driver", "runtime"):
        kind = next((kind for word, kind in CALL_KINDS.items() if word in name), None)
        if kind:
            correlation = event.get("args", {}).get("correlation")
            tables.add("calls", thread=thread, kind=kind, api=name, correlation=correlation, **span)


class _Operators:
    """Held back in compact form, since self time needs all of a thread's operators in order."""

    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._threads: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def add(self, thread: int, start: int, duration: int, name: str) -> None:
        self._threads[thread].extend(
            (start, duration, self._names.setdefault(name, len(self._names)))
        )

    def write(self, tables: TableWriter) -> None:
        names = pa.array(self._names, pa.string())
        for thread, flat in self._threads.items():
            rows = np.frombuffer(flat, np.int64).reshape(-1, 3)
            start, duration, name = rows[np.lexsort((-rows[:, 1], rows[:, 0]))].T
            columns = {"process": 0, "thread": thread, "start_ns": start, "duration_ns": duration}
            columns["self_ns"] = np.array(_self_times(start.tolist(), duration.tolist()))
            tables.extend(
                "operators", columns | {"name": pa.DictionaryArray.from_arrays(name, names)}
            )


def _self_times(starts: list[int], durations: list[int]) -> list[int]:
    """Each duration less those of the operators directly inside it. Outer ones come first."""
    own = list(durations)
    enclosing: list[tuple[int, int]] = []
    for index, (start, duration) in enumerate(zip(starts, durations, strict=True)):
        while enclosing and enclosing[-1][1] <= start:
            enclosing.pop()
        if enclosing:
            parent, parent_end = enclosing[-1]
            own[parent] -= min(duration, parent_end - start)
        enclosing.append((index, start + duration))
    return own
