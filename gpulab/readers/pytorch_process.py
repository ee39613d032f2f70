"""Writes the rows of one process of a Chrome trace into the session's tables."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpulab.errors import GpulabError
from gpulab.readers import cuda
from gpulab.readers.cuda import ApiTotals, Integers, coded
from gpulab.readers.nesting import ANNOTATION, OPERATOR, PYTHON, Frames, Nest, Spans, nullable
from gpulab.readers.pytorch_backward import Numbered, link_backward
from gpulab.readers.pytorch_events import Document
from gpulab.readers.pytorch_memory import allocations, has_died
from gpulab.readers.pytorch_notes import LineLog, Notes
from gpulab.readers.pytorch_rows import Rows
from gpulab.readers.pytorch_samples import Sampler
from gpulab.session.arrays import FOREVER, groups, only
from gpulab.session.clock_checks import DAY_NS, SECOND_NS
from gpulab.session.tables import Batch, TableWriter

FEWEST_EVENTS = 20


class Process:
    def __init__(
        self, number: int, rows: Rows, document: Document, notes: Notes, tables: TableWriter
    ) -> None:
        self._notes = notes
        self._number, self._rows, self._document, self._tables = number, rows, document, tables
        self._impossible, self._latest_end = 0, _latest_end(rows)
        self._kinds = np.array([label.kind for label in rows.labels], np.int8)
        self._names = coded(np.arange(len(rows.labels)), [label.name for label in rows.labels])
        self._inputs = coded(np.arange(len(rows.labels)), [label.inputs for label in rows.labels])
        costs = [label.cost for label in rows.labels]
        self._dtypes = coded(np.arange(len(costs)), [cost.dtype for cost in costs])
        self._bytes = pa.array([cost.bytes for cost in costs], pa.int64())
        self._flops = np.array([cost.flops or 0 for cost in costs], np.int64)

    def write(self, frames: Frames, totals: ApiTotals, most_samples: int) -> None:
        calls = self._calls(totals)
        self._write_kernels(calls)
        for table in ("copies", "memsets", "memory"):
            self._extend(table, _columns(self._rows.take(table)))
        self._extend("overheads", _columns(self._possible("overheads")))

        call_starts, stacks = calls["start_ns"].to_numpy(), np.zeros(len(calls), np.int64)
        calls_of = dict(groups(calls["thread"].to_numpy()))
        sampler = Sampler(self._rows.labels)
        nests = self._nests({t: call_starts[own] for t, own in calls_of.items()}, frames, sampler)
        for thread, own in calls_of.items():
            stacks[own] = nests[thread].stacks_at(call_starts[own])
        self._extend("calls", _columns(calls) | {"stack": nullable(stacks)})
        for rows in sampler.samples(most_samples):
            self._extend("samples", rows)
        for rows in sampler.events():
            self._extend("events", rows)
        self._write_allocations(nests, frames)
        self._write_collectives()
        self._describe(set(nests))

    def _write_allocations(self, nests: dict[int, Nest], frames: Frames) -> None:
        table, found = self._rows.take("blocks").drop_null(), self._notes.tensors or {}
        events = {name: column.to_numpy() for name, column in _columns(table).items()}
        events = only(events, (events["address"] | events["has_failed"]) != 0)
        listed = found.get("at_end")
        if found.get("at_failure") and has_died(events):
            listed = found["at_failure"]
        if listed:
            listed["time_ns"] -= self._document.base_time_nanoseconds
            later, taken = found.get("later", []), self._notes.steps_taken
            known = {"process": self._number, "steps_taken": taken and taken - len(later)}
            for allocator in listed["allocators"]:
                self._tables.add("allocators", **known, **allocator)
            for step, sizes in enumerate(later):
                for device, size in sizes.items():
                    place = {"process": self._number, "device": int(device)}
                    self._tables.add("later_memory", **place, step=step, bytes=size)
        if listed or len(events["bytes"]):
            self._extend("allocations", allocations(events, nests, listed, frames))

    def _write_collectives(self) -> None:
        """Prefer the operators that describe them. Of a gather, a range gives only one part."""
        table = self._rows.take("collectives")
        is_described = table["is_described"].to_numpy() > 0
        is_nccl = pc.starts_with(table["name"].cast(pa.string()), "nccl:").to_numpy()
        table = table.filter(is_described | ~(is_nccl & is_described.any()))
        is_part = pc.match_substring_regex(table["name"].cast(pa.string()), "all_?gather")
        is_part = pc.and_(is_part, pc.equal(table["is_described"], 0))
        sizes = pc.if_else(is_part, pa.scalar(None, pa.int64()), table["bytes"])
        self._extend("collectives", _columns(table) | {"bytes": sizes})

    def _nests(
        self, call_starts: dict[int, Integers], frames: Frames, sampler: Sampler
    ) -> dict[int, Nest]:
        """Write the spans of each thread, and nest them."""
        table, labels = self._possible("spans"), self._rows.labels
        everything = Spans(
            *(table[name].to_numpy() for name in ("start_ns", "duration_ns", "label"))
        )
        lines = self._notes.lines
        has_sources = lines or any(label.kind == PYTHON or label.call_stack for label in labels)
        autograd = ["sequence", "forward_thread"] if has_sources else []
        numbers = [table[name].fill_null(-1).to_numpy() for name in autograd]
        nests, numbered, none = {}, {}, np.zeros(0, np.int64)
        origin_ns = self._document.base_time_nanoseconds
        logs = {lines["thread"]: LineLog(lines, origin_ns, frames)} if lines else {}
        places = dict.fromkeys([*call_starts, *logs], none) | dict(
            groups(table["thread"].to_numpy())
        )
        for thread, indices in sorted(places.items()):
            order = indices[everything.only(indices).order()]
            spans = everything.only(order)
            if thread in logs and len(order) and spans.start[-1] < (end := logs[thread].extent[1]):
                # The recording was stopped inside these, which would get the time of saving it.
                spans.duration[:] = np.minimum(spans.duration, end - spans.start)
            self._write_spans(thread, spans)
            kept = self._stackable(spans)
            nests[thread] = nest = Nest(spans.only(kept), labels, frames, logs.get(thread))
            sampler.add(thread, spans, nest, call_starts.get(thread, none))
            if numbers:
                numbered[thread] = Numbered(nest, *(column[order[kept]] for column in numbers))
        link_backward(numbered, labels)
        return nests

    def _possible(self, name: str) -> Any:
        """Take the CPU's events, less those that begin or end far from all the others."""
        table = self._rows.take(name)
        starts, durations = (table[column].to_numpy() for column in ("start_ns", "duration_ns"))
        is_in_time = starts + durations <= self._latest_end
        if not len(starts) or (np.ptp(starts) + durations.max() < DAY_NS and is_in_time.all()):
            return table
        middle = np.median(starts[starts != 0] if starts.any() else starts)
        is_possible = (abs(starts - middle) < DAY_NS) & (durations < DAY_NS) & is_in_time
        self._impossible += int((~is_possible).sum())
        return table.filter(is_possible).combine_chunks()

    def _calls(self, totals: ApiTotals) -> Any:
        """Return the calls that launch, copy or wait. All calls count in the totals."""
        calls = self._possible("calls")
        names = calls["api"].combine_chunks()
        codes = names.indices.to_numpy()
        apis = [cuda.api_name(name) for name in names.dictionary.to_pylist()]
        totals.add(apis, codes, calls["duration_ns"].to_numpy())
        kinds = coded(codes, [cuda.call_kind(api) for api in apis])
        calls = calls.drop_columns("api").append_column("api", coded(codes, apis))
        return calls.append_column("kind", kinds).filter(kinds.is_valid())

    def _write_kernels(self, calls: Any) -> None:
        kernels = _columns(self._rows.take("kernels"))
        _require_one_rank(kernels, calls)
        is_graph = pc.match_substring(calls["api"].cast(pa.string()), "GraphLaunch")
        graphs = calls["correlation"].filter(is_graph).drop_null().combine_chunks()
        in_graph = pc.or_(kernels["in_graph"], pc.is_in(kernels["correlation"], graphs))
        self._extend("kernels", kernels | {"in_graph": in_graph})
        devices = {device.id: device for device in self._document.device_properties or ()}
        for device in devices.values() if len(in_graph) else ():
            major, minor = device.compute_major, device.compute_minor
            self._tables.add(
                "devices",
                process=self._number,
                device=device.id,
                name=device.name,
                memory_bytes=device.total_global_mem,
                multiprocessors=device.num_sms,
                capability=f"{major}.{minor}" if major else None,
            )

    def _write_spans(self, thread: int, spans: Spans) -> None:
        def columns(of: Spans) -> Batch:
            times = {"start_ns": of.start, "duration_ns": of.duration}
            return times | {"thread": thread, "name": self._names.take(of.label)}

        ranges = spans.only(self._kinds[spans.label] == ANNOTATION)
        self._extend("ranges", columns(ranges) | {"domain": pa.repeat("", len(ranges.start))})
        operators = spans.only(self._kinds[spans.label] == OPERATOR)
        details = {
            "self_ns": operators.tree().self_times(),
            "inputs": self._inputs.take(operators.label),
            "dtype": self._dtypes.take(operators.label),
            "bytes": self._bytes.take(operators.label),
            "flops": nullable(self._flops_once(operators)),
        }
        self._extend("operators", columns(operators) | details)

    def _flops_once(self, operators: Spans) -> Integers:
        """Count the outer of two, unless it only called itself again, as it does under autocast."""
        flops = self._flops[operators.label]
        counted = np.flatnonzero(flops)
        parents = operators.only(counted).tree().parents[:-1]
        inner, outer = counted[parents >= 0], counted[parents[parents >= 0]]
        names = [
            self._names.take(operators.label[each]).cast(pa.string()) for each in (inner, outer)
        ]
        flops[np.where(np.asarray(pc.equal(*names)), outer, inner)] = 0
        return np.asarray(flops)

    def _stackable(self, spans: Spans) -> np.ndarray:
        """Say which spans nest. An annotation crosses Python calls, so the two cannot mix."""
        kinds = self._kinds[spans.label]
        return np.asarray(
            (kinds != ANNOTATION) | (not (self._notes.lines or (kinds == PYTHON).any()))
        )

    def _describe(self, threads: set[int]) -> None:
        distributed = self._document.distributed_info
        facts = {"pid": self._rows.pid, "host": self._document.host_name, "capture": "all"}
        rank = distributed.rank if distributed else None
        self._tables.add("processes", process=self._number, rank=rank, **facts)
        if self._impossible:
            message = f"CPU events with an impossible time are left out: {self._impossible:,}."
            self._tables.add("warnings", message=message)
        for thread, name in self._rows.thread_names.items():
            if thread in threads:
                self._tables.add("threads", process=self._number, thread=thread, name=name)

    def _extend(self, table: str, columns: Batch) -> None:
        starts = np.asarray(columns["start_ns"]) + self._document.base_time_nanoseconds
        self._tables.extend(table, columns | {"process": self._number, "start_ns": starts})


def _require_one_rank(kernels: Batch, calls: Any) -> None:
    """Refuse the kernels of several ranks, whose IDs are the same, under the launches of one."""
    is_plain = pc.match_substring(calls["api"].cast(pa.string()), "LaunchKernel")
    plain = calls["correlation"].filter(is_plain).drop_null().combine_chunks()
    own = pa.table(
        {name: kernels[name] for name in ("correlation", "start_ns", "duration_ns", "device")}
    )
    own = own.filter(pc.is_in(own["correlation"], plain))
    launches = pc.count_distinct(own["correlation"]).as_py()
    if (
        len(own) > 1.4 * launches
        and len(own.group_by(own.column_names).aggregate([])) > 1.4 * launches
    ):
        raise GpulabError(
            "This file holds several ranks, merged in such a way that they cannot be told apart.",
            "Give the folder with each rank's own file.",
        )


def _latest_end(rows: Rows) -> int:
    """Return the time after which no CPU event can end: a hundred recordings past all else."""
    on_cpu = [rows.peek(table) for table in ("spans", "calls")]
    on_gpu = [rows.peek(table) for table in ("kernels", "copies")]
    times = np.concatenate(
        [table["start_ns"].to_numpy() for table in on_cpu + on_gpu]
        + [table["start_ns"].to_numpy() + table["duration_ns"].to_numpy() for table in on_gpu]
    )
    if len(times) < FEWEST_EVENTS or not any(map(len, on_gpu)):
        return FOREVER
    first, last = int(times.min()), int(times.max())
    return min(FOREVER, last + max(SECOND_NS, 100 * (last - first)))


def _columns(table: Any) -> Batch:
    return dict(zip(table.column_names, table.columns, strict=True))
