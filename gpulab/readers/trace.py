"""Reads the files of our own tracer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpulab.readers.demangle import demangle
from gpulab.readers.opening import open_maybe_gzipped
from gpulab.readers.segment import Damage, Rows, read_chunks
from gpulab.readers.trace_process import TracedProcess
from gpulab.readers.xla_kernels import XlaKernels
from gpulab.session.tables import BACKWARD, SHAPE, Batch, Row, TableWriter

PATTERN = "trace-*.gpulab*"

CALL_KINDS = pa.array(["unknown", "launch", "copy", "memset", "sync", "range", "memory", "load"])
# CUPTI's codes. An array lives on the device.
DIRECTIONS = pa.array(["unknown", "HtoD", "DtoH", "DtoD", "HtoH", "PtoP"])
DIRECTION_OF_CODE = np.array([0, 1, 2, 1, 2, 3, 3, 3, 3, 4, 5])
HOST_MEMORY = pa.array(["pageable", "pinned"])
PAGEABLE, PINNED = 1, 2
IDENTITY = ("host", "pid", "started_ns")


def read_traces(paths: Sequence[Path], tables: TableWriter) -> None:
    trace = Trace(tables)
    trace.read(paths)
    trace.write_processes()


class Trace:
    """What the files share. `compiled` has the rows of the probe compiled_sources."""

    def __init__(self, tables: TableWriter, compiled: Sequence[Row] = ()) -> None:
        self.tables = tables
        self._processes: dict[tuple[str | None, ...], TracedProcess] = {}
        self._frames: dict[tuple[int | None, str, str, int], int] = {}
        self._launchers = {(r["file"], r["line"]): r["stack"] for r in compiled if "file" in r}
        self._compiled_from: dict[int | None, int | None] = {}  # for a frame in generated code
        self.xla = XlaKernels(compiled, self.stack)

    def read(self, paths: Sequence[Path]) -> None:
        """Read any number of processes and their segments, each file up to any damage."""
        for path in sorted(paths, key=lambda path: ("-samples-" in path.name, path)):
            segment = _Segment(self)
            with open_maybe_gzipped(path) as file:
                try:
                    for table, rows in read_chunks(file):
                        getattr(segment, table)(rows)
                except (Damage, EOFError) as damage:
                    message = f"{path.name} was read only in part: {damage}."
                    self.tables.add("warnings", message=message)
                except (IndexError, OverflowError, pa.ArrowInvalid):
                    message = f"{path.name} was read only in part: it holds impossible values."
                    self.tables.add("warnings", message=message)

    def write_processes(self) -> None:
        for process in self._processes.values():
            process.write(self.tables)

    def process(self, facts: dict[str, str]) -> TracedProcess:
        identity = tuple(facts.get(key) for key in IDENTITY)
        return self._processes.setdefault(identity, TracedProcess(len(self._processes)))

    def process_with(self, pid: str, host: str | None = None) -> TracedProcess:
        """Return the latest process with this ID, for a file that knows no more of it."""
        for (its_host, its_pid, _), process in reversed(self._processes.items()):
            if its_pid == pid and host in (None, its_host):
                return process
        process = self.process({"pid": pid, **({"host": host} if host else {})})
        process.facts["pid"] = pid
        return process

    def frame(self, caller: int | None, file: str, function: str, line: int) -> int:
        """Number a frame. One in generated code goes under the source that it was made from."""
        origin = self._compiled_from.get(caller)
        if function == BACKWARD and origin:  # it is that of the whole compiled region
            caller, origin = origin, None
        if source := self._launchers.get((file, line)):
            origin, caller = caller, self.stack(source, caller)
        frame = self._number(caller, file, function, line)
        if origin:
            self._compiled_from[frame] = origin
        return frame

    def stack(self, frames: Sequence[Sequence[Any]], caller: int | None = None) -> int | None:
        """Number a stack of the hook's, whose outermost frame comes first."""
        for file, function, line in frames:
            caller = self._number(caller, file, function, line or 0)
        return caller

    def _number(self, caller: int | None, file: str, function: str, line: int) -> int:
        key = (caller, file, function, line)
        if key not in self._frames:
            frame = self._frames[key] = len(self._frames) + 1
            known_line = line if 0 < line < 2**31 else None
            self.tables.add(
                "frames", frame=frame, caller=caller, file=file, function=function, line=known_line
            )
        return self._frames[key]


class _Segment:
    """One file, with a method for each of its tables. Its IDs count from 1 and end with it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._known_process: TracedProcess | None = None
        self._strings = [""]
        self._frames = [0]
        self._sites = np.zeros((1, 6), np.int64)
        self._shapes = np.zeros((1, 13), np.int64)  # each with its stack
        self._is_samplers = False

    def strings(self, texts: list[str]) -> None:
        self._strings += texts

    def frames(self, rows: Rows) -> None:
        for caller, file, function, line in rows.tolist():
            function_name = demangle(self._strings[function])
            caller_id = self._frames[caller] or None
            self._frames.append(
                self._trace.frame(caller_id, self._strings[file], function_name, line)
            )

    def sites(self, rows: Rows) -> None:
        rows[:, 5] = [self._frames[frame] for frame in rows[:, 5].tolist()]
        self._sites = np.concatenate([self._sites, rows])

    def shapes(self, rows: Rows) -> None:
        self._shapes = np.concatenate([self._shapes, np.pad(rows, ((0, 0), (0, 1)))])

    def captures(self, rows: Rows) -> None:
        for shape, frame in rows.tolist():
            self._shapes[shape, -1] = self._frames[frame]

    def facts(self, rows: Rows) -> None:
        facts = {self._strings[key]: self._strings[value] for key, value in rows.tolist()}
        if "sampler" in facts:
            self._known_process = self._trace.process_with(facts.get("pid", ""), facts.get("host"))
            self._process.facts = facts | self._process.facts
            self._is_samplers = True
            return
        self._known_process = self._known_process or self._trace.process(facts)
        self._process.facts |= facts
        number, records_before = facts.get("segment", "0"), facts.get("records_before", "0")
        self._process.segments[number] = records_before

    def devices(self, rows: Rows) -> None:
        for device, name, uuid, memory, multiprocessors, major, minor in rows.tolist():
            self._process.devices[int(np.int32(device))] = {
                "name": self._strings[name],
                "uuid": self._strings[uuid],
                "memory_bytes": memory,
                "multiprocessors": int(np.int32(multiprocessors)),
                "capability": f"{major}.{minor}",
            }

    def calls(self, rows: Rows) -> None:
        kind, thread, _, api, _, stack = self._use_sites(rows[:, 3])
        columns = {"thread": thread, "kind": _coded(kind, CALL_KINDS), "api": self._texts(api)}
        self._extend("calls", rows, columns | {"stack": pa.array(stack, mask=stack == 0)})

    def kernels(self, rows: Rows) -> None:
        name, device, stream, *shape, in_graph, stack = self._shapes[rows[:, 3]].T
        if self._trace.xla:
            order = np.lexsort((rows[:, 0], device))
            told = self._trace.xla.stacks([self._strings[i] for i in name[order].tolist()])
            stack[order] = np.where(told, told, stack[order])
        columns = {"name": self._texts(name, symbols=True), "device": device, "stream": stream}
        columns |= dict(zip(SHAPE, shape, strict=True))
        columns |= {"in_graph": in_graph != 0, "stack": pa.array(stack, mask=stack == 0)}
        self._extend("kernels", rows, columns)

    def samples(self, rows: Rows) -> None:
        _, thread, _, state, _, stack = self._use_sites(rows[:, 2])
        columns = {"start_ns": rows[:, 0], "duration_ns": rows[:, 1], "thread": thread}
        columns |= {"state": self._texts(state), "holds_gil": rows[:, 3] != 0, "stack": stack}
        self._trace.tables.extend("samples", {"process": self._process.number, **columns})

    def copies(self, rows: Rows) -> None:
        device, stream, size, kind, source, target = rows[:, 3:].T
        pageable = (source == PAGEABLE) | (target == PAGEABLE)
        pinned = (source == PINNED) | (target == PINNED)
        memory = pa.array(np.where(pageable, 0, 1), mask=~(pageable | pinned))
        known_kind = np.where(kind < len(DIRECTION_OF_CODE), kind, 0)
        columns = {"device": device, "stream": stream, "bytes": size}
        columns["direction"] = _coded(DIRECTION_OF_CODE[known_kind], DIRECTIONS)
        self._extend("copies", rows, columns | {"host_memory": _coded(memory, HOST_MEMORY)})

    def memsets(self, rows: Rows) -> None:
        device, stream, size = rows[:, 3:].T
        self._extend("memsets", rows, {"device": device, "stream": stream, "bytes": size})

    def range_begins(self, rows: Rows) -> None:
        _, thread, _, name, domain, _ = self._use_sites(rows[:, 2])
        columns = {"start_ns": rows[:, 0], "range": rows[:, 1], "thread": thread}
        columns |= {"domain": self._texts(domain), "name": self._texts(name)}
        self._process.range_begins.append(pa.table(columns))

    def range_ends(self, rows: Rows) -> None:
        self._process.range_ends.append(rows)

    def losses(self, rows: Rows) -> None:
        self._process.losses |= dict(rows.tolist())

    def timeline(self, rows: Rows) -> None:
        if not self._is_samplers:
            self._process.follow(rows)

    @property
    def _process(self) -> TracedProcess:
        if not self._known_process:
            raise Damage("it does not say which process wrote it")
        return self._known_process

    def _use_sites(self, ids: Rows) -> Rows:
        for _, thread, thread_name, *_ in self._sites[np.unique(ids)].tolist():
            self._process.threads[thread] = self._strings[thread_name]
        return self._sites[ids].T

    def _texts(self, ids: Rows, symbols: bool = False) -> Any:
        used, codes = np.unique(ids, return_inverse=True)
        texts = [self._strings[i] for i in used.tolist()]
        return _coded(codes, pa.array(map(demangle, texts) if symbols else texts, pa.string()))

    def _extend(self, table: str, rows: Rows, columns: Batch) -> None:
        start, correlation, duration = rows[:, :3].T
        span = {"start_ns": start, "correlation": correlation, "duration_ns": duration}
        self._trace.tables.extend(table, {"process": self._process.number, **span, **columns})


def _coded(codes: Any, texts: Any) -> Any:
    return pa.DictionaryArray.from_arrays(codes, texts)
