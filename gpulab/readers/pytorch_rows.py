"""Sorts torch.profiler's events into compact columns, a slice of the file at a time."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpulab.readers import cuda, pytorch_collectives
from gpulab.readers.nesting import ANNOTATION, OPERATOR, PYTHON, Label
from gpulab.readers.operator_costs import CONVOLUTIONS, cost_of
from gpulab.readers.pytorch_events import ABSENT, Event, durations, starts
from gpulab.session.tables import COLUMNS, LONG, SHAPE

Events = list[Event]

SPAN = ["start_ns", "duration_ns"]
WORK = [*SPAN, "correlation", "device", "stream"]
FIELDS = {
    "kernels": [*WORK, "name", "in_graph", *SHAPE],
    "copies": [*WORK, "bytes", "direction", "host_memory"],
    "memsets": [*WORK, "bytes"],
    "calls": [*SPAN, "thread", "correlation", "api"],
    "overheads": [*SPAN, "thread", "name"],
    "memory": ["start_ns", "device", "allocated_bytes", "reserved_bytes"],
    "blocks": ["start_ns", "thread", "device", "address", "bytes", "has_failed"],
    "collectives": [*SPAN, "thread", "name", "bytes", "is_described"],
    "spans": [*SPAN, "thread", "label", "sequence", "forward_thread"],
}
SCHEMAS = {
    table: pa.schema({name: COLUMNS.get(table, {}).get(name, LONG) for name in names})
    for table, names in FIELDS.items()
}
LONGEST_INPUTS = 500
CPU_MEMORY = 0
# Kineto's categories for other makers' devices, and the names that those have as processes.
OTHER_CATEGORY = re.compile(r"(xpu|mtia|hpu|npu|privateuse1)_", re.IGNORECASE)
OTHER_PROCESS = re.compile(r"Ascend Hardware|\b(NPU|HPU|MTIA)\b")
BEFORE_KINETO = "a GPU, as timed by torch.autograd.profiler"
PYTHON_FILE = re.compile(r".{1,1000}?\.py(?=\(\d+\): )", re.DOTALL)
# In an unescaped Windows path, JSON reads the \n of torch\nn as a line feed.
AS_PATH = str.maketrans({"\\": "/", "\n": "/n", "\t": "/t", "\r": "/r", "\f": "/f", "\b": "/b"})


class Rows:
    """One file's rows. They are held back, since what a row needs can come anywhere in the file."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self.thread_names: dict[int, str] = {}
        self.pid: int | None = None
        self.other_devices: set[str] = set()  # whose events are not read
        self._label_numbers: dict[int, dict[Any, int]] = defaultdict(dict)
        self._batches: dict[str, list[Any]] = {table: [] for table in FIELDS}
        # Complete events go by their category, as each release spells it, and others by name.
        adders: dict[tuple[str, ...], Callable[[Events], None]] = {
            ("kernel",): self._kernels,
            ("gpu_memcpy", "memcpy"): self._copies,
            ("gpu_memset", "memset"): self._memsets,
            ("cuda_runtime", "cuda_driver", "runtime"): self._calls,
            ("cpu_op", "operator"): self._operators,
            ("",): self._operators_before_kineto,
            ("user_annotation",): self._annotations,
            ("python_function",): functools.partial(self._named_spans, PYTHON),
            ("overhead",): self._overheads,
            ("device",): lambda events: self.other_devices.update(e.args.name for e in events),
        }
        self._by_category = {name: add for names, add in adders.items() for name in names}
        self._by_name = {"[memory]": self._memory, "thread_name": self._thread_names}
        self._by_name["[outofmemory]"] = functools.partial(self._memory, has_failed=True)
        self._by_name |= dict.fromkeys(["process_name", "process_labels"], self._processes)

    def add(self, events: Iterable[Event]) -> None:
        complete: dict[str, Events] = defaultdict(list)
        others: dict[str, Events] = defaultdict(list)
        for event in events:
            (complete[event.cat] if event.ph == "X" else others[event.name]).append(event)
        for groups, adders in ((complete, self._by_category), (others, self._by_name)):
            for key, group in groups.items():
                if add := adders.get(key.lower()):
                    add(group)
        makers = filter(None, map(OTHER_CATEGORY.match, complete))
        self.other_devices.update(maker[1].upper() for maker in makers)

    def peek(self, table: str) -> Any:
        return pa.Table.from_batches(self._batches[table], SCHEMAS[table])

    def take(self, table: str) -> Any:
        return pa.Table.from_batches(self._batches.pop(table), SCHEMAS[table]).combine_chunks()

    def _kernels(self, events: Events) -> None:
        args = [event.args for event in events]
        names, in_graph = [event.name for event in events], [bool(a.graph) for a in args]
        shape = zip(*[(*a.grid, *a.block, a.registers, a.shared_bytes) for a in args], strict=True)
        self._append("kernels", *_work(events), names, in_graph, *shape)

    def _copies(self, events: Events) -> None:
        routes = zip(*[_route(event.name) for event in events], strict=True)
        self._append("copies", *_work(events), [event.args.bytes for event in events], *routes)

    def _memsets(self, events: Events) -> None:
        self._append("memsets", *_work(events), [event.args.bytes for event in events])

    def _calls(self, events: Events) -> None:
        correlations = [event.args.correlation for event in events]
        self.pid = _pid(events[0].pid)
        self._append("calls", *_thread_spans(events), correlations, [e.name for e in events])

    def _overheads(self, events: Events) -> None:
        if events := [event for event in events if cuda.is_profilers_own(event.name)]:
            self._append("overheads", *_thread_spans(events), [event.name for event in events])

    def _memory(self, events: Events, has_failed: bool = False) -> None:
        if events := [event for event in events if event.args.allocated is not None]:
            args, times = [event.args for event in events], starts(events)
            devices = [-1 if a.device_type == CPU_MEMORY else a.device_id for a in args]
            amounts = [a.allocated for a in args], [a.reserved for a in args]
            self._append("memory", times, devices, *amounts)
            blocks = [a.address or 0 for a in args], [a.block_bytes or 0 for a in args]
            threads, failed = _threads(events), [int(has_failed)] * len(args)
            self._append("blocks", times, threads, devices, *blocks, failed)

    def _annotations(self, events: Events) -> None:
        self._named_spans(ANNOTATION, events)
        self._collectives([e for e in events if e.name.startswith(pytorch_collectives.BACKENDS)])

    def _collectives(self, events: Events) -> None:
        if events:
            names, sizes, flags = zip(*map(pytorch_collectives.described, events), strict=True)
            self._append("collectives", *_thread_spans(events), names, sizes, [*map(int, flags)])

    def _thread_names(self, events: Events) -> None:
        for event in events:
            name = str(event.args.name).strip()
            if not name.startswith(("stream ", "Device ")):
                self.thread_names[_thread(event.tid)] = name

    def _processes(self, events: Events) -> None:
        names = (OTHER_PROCESS.search(f"{e.args.name} {e.args.labels}") for e in events)
        self.other_devices.update(name[0] for name in names if name)

    def _operators(self, events: Events) -> None:
        keys = [
            event.name
            if (args := event.args).dimensions is ABSENT and not args.call_stack
            else (
                event.name,
                bytes(args.dimensions),
                bytes(args.types),
                args.call_stack,
                bytes(args.settings) if event.name in CONVOLUTIONS else b"[]",
            )
            for event in events
        ]
        self._spans(OPERATOR, events, keys)
        described = (e for e in events if e.name == pytorch_collectives.DESCRIPTION)
        self._collectives([event for event in described if event.args.collective])
        self.pid = _pid(events[0].pid)

    def _operators_before_kineto(self, events: Events) -> None:
        if any(event.pid == "CUDA functions" for event in events):
            self.other_devices.add(BEFORE_KINETO)
        if events := [event for event in events if event.pid == "CPU functions"]:
            self._operators(events)

    def _named_spans(self, kind: int, events: Events) -> None:
        self._spans(kind, events, [event.name for event in events])
        self.pid = self.pid or _pid(events[0].pid)

    def _spans(self, kind: int, events: Events, keys: list[Any]) -> None:
        """Add spans. A key is a name, alone or with an operator's details."""
        numbers = self._label_numbers[kind]
        for key in dict.fromkeys(keys):
            if key not in numbers:
                numbers[key] = len(self.labels)
                self.labels.append(
                    _label(kind, key) if isinstance(key, str) else _label(kind, *key)
                )
        autograd = _autograd(events) if kind == OPERATOR else [pa.nulls(len(events), LONG)] * 2
        self._append("spans", *_thread_spans(events), [numbers[key] for key in keys], *autograd)

    def _append(self, table: str, *columns: Any) -> None:
        self._batches[table].append(pa.record_batch(list(columns), SCHEMAS[table]))


def _work(events: Events) -> tuple[Any, ...]:
    args = [event.args for event in events]
    place = [a.device or 0 for a in args], [a.stream for a in args]
    return starts(events), durations(events), [a.correlation for a in args], *place


def _thread_spans(events: Events) -> tuple[Any, ...]:
    return starts(events), durations(events), _threads(events)


def _threads(events: Events) -> Any:
    return np.fromiter(map(_thread, [event.tid for event in events]), np.int64)


def _autograd(events: Events) -> list[Any]:
    """Read the operators' sequence numbers and forward threads, which a trace can do without."""
    columns = np.full((2, len(events)), -1)
    numbered = [place for place, event in enumerate(events) if event.args.sequence is not None]
    args = [events[place].args for place in numbered]
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        columns[:, numbered] = [a.sequence for a in args], [a.forward_thread for a in args]
    return list(columns)


def _pid(recorded: int | str | None) -> int | None:
    digits = re.search(r"\d{1,18}$", str(recorded))
    return int(digits[0]) if digits else None


@functools.lru_cache(maxsize=1 << 10)
def _thread(tid: int | str | None) -> int:
    digits = re.search(r"\d{1,18}", str(tid))
    return int(digits[0]) if digits else 0


@functools.lru_cache(maxsize=1 << 10)
def _route(name: str) -> tuple[str, str | None]:
    """Read a copy's direction and host memory from "Memcpy HtoD (Pageable -> Device)"."""
    direction = re.search(r"\b[HDAP]to[HDAP]\b", name)
    memory = next((kind for kind in ("pageable", "pinned") if kind in name.lower()), None)
    return direction[0].replace("A", "D") if direction else "unknown", memory


def _label(
    kind: int,
    name: str,
    dimensions: bytes = b"[]",
    types: bytes = b"[]",
    call_stack: Any = "",
    settings: bytes = b"[]",
) -> Label:
    if kind == PYTHON and (file := PYTHON_FILE.match(name)):
        name = file[0].translate(AS_PATH) + name[file.end() :]
    if kind != OPERATOR:
        return Label(kind, name)
    if name.startswith("ProfilerStep#"):  # in early releases
        return Label(ANNOTATION, name)
    shapes, names, values = (
        json.loads(text.decode(errors="replace"), strict=False)
        for text in (dimensions, types, settings)
    )
    if not isinstance(shapes, list) or not isinstance(names, list):
        return Label(kind, name, None, str(call_stack or ""))
    cost = cost_of(name, shapes, names, values)
    return Label(kind, name, _inputs(shapes, names), str(call_stack or ""), cost)


def _inputs(shapes: list[Any], names: list[Any]) -> str | None:
    """Describe an operator's inputs, as in "float[8, 512], Scalar"."""
    names += [""] * (len(shapes) - len(names))
    inputs = (f"{name}{shape or ''}" for name, shape in zip(names, shapes, strict=False))
    return ", ".join(filter(None, inputs))[:LONGEST_INPUTS] or None
