"""Reads the SQLite export of Nsight Systems. A process's number in the tables is its pid."""

import sqlite3
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import adbc_driver_manager
import numpy as np
import pyarrow as pa

from gpulab.errors import GpulabError
from gpulab.readers import cuda
from gpulab.readers.cuda import ApiTotals, Integers, coded
from gpulab.readers.demangle import demangle
from gpulab.readers.nesting import Frames, nullable
from gpulab.readers.nsys_batches import (
    ID_MASK,
    distinct,
    durations_of,
    known,
    pid_of,
    thread_span,
)
from gpulab.readers.nsys_callchains import Callchains
from gpulab.readers.nsys_database import NsysExport
from gpulab.readers.nsys_nvtx import Ranges
from gpulab.readers.nsys_samples import Samples
from gpulab.session.arrays import groups, only
from gpulab.session.tables import SHAPE, Batch, TableWriter

CUPTI = "CUPTI_ACTIVITY_KIND_"
WORK = "start end deviceId streamId"
WORK_OWNER = {"correlationId": -1, "globalPid": 0}
LAUNCH = "gridX gridY gridZ blockX blockY blockZ registersPerThread"
HOST_SPAN = "start end nameId"
# ENUM_CUDA_MEMCPY_OPER. An array lives on the device, and the last three are unified memory's.
DIRECTIONS = "unknown HtoD DtoH HtoD DtoH DtoD DtoD DtoD DtoD HtoH PtoP HtoD DtoH DtoD".split()  # noqa: SIM905
PAGEABLE, PINNED = 0, 1
NEARLY_ALL = 0.9
UNREADABLE = (
    sqlite3.Error,
    adbc_driver_manager.Error,
    pa.ArrowException,
    ValueError,
    TypeError,
    OverflowError,
)


def read_nsys(path: Path, tables: TableWriter, shown_as: Path | None = None) -> None:
    try:
        database = NsysExport(path)
        export = _Export(database, tables)
        # Each part fills tables of its own, and SQLite lets go of the GIL while it reads.
        with ThreadPoolExecutor(1) as pool, closing(database):
            host = pool.submit(export.read_host)
            export.read_gpus()
            host.result()
            export.describe()
        tables.check_rows()
    except (*UNREADABLE, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # from this machine; Arrow reports the driver's errors without a number
        raise GpulabError(
            f"{shown_as or path} is cut short, damaged or not an export of Nsight Systems.",
            "Export it again: nsys export --type sqlite REPORT.nsys-rep",
            str(error)[:300],
        ) from error


def _traced(chains: Integers, is_launch: np.ndarray) -> np.ndarray:
    """Say which calls take their backtrace. By default only slow ones have one.

    Launches take theirs if nearly all have one, or a few would stand for all in the top lines.
    """
    has_chain = chains >= 0
    is_enough = (chains[is_launch] > 0).sum() >= NEARLY_ALL * is_launch.sum()
    return np.asarray(has_chain & (~is_launch | is_enough))


class _Export:
    def __init__(self, database: NsysExport, tables: TableWriter) -> None:
        self._database, self._tables = database, tables
        self._pids: set[int] = set()
        self._threads: set[int] = set()
        self._capture = "all"

    def read_gpus(self) -> None:
        self._kernels()
        self._copies()
        for rows in self._database.batches(f"{CUPTI}MEMSET", f"{WORK} bytes", WORK_OWNER):
            self._tables.extend("memsets", self._work(rows) | {"bytes": rows["bytes"]})

    def read_host(self) -> None:
        frames = Frames(self._tables)
        ranges = Ranges(self._database, frames, self._tables)
        self._meet(ranges.threads)
        calling = self._calls(ranges, Callchains(self._database, "CUDA_CALLCHAINS", frames))
        self._threads.update(Samples(self._database, ranges, frames, self._tables).write(calling))
        self._overheads()

    def describe(self) -> None:
        if not self._database.columns("StringIds"):
            raise ValueError("it has no table StringIds")
        programs = dict(self._database.rows("PROCESSES", "pid", "name"))
        for pid in sorted(self._pids):
            # Where a program has renamed itself, the name can go on with its arguments.
            program = str(programs.get(pid) or "").partition(" ")[0].rpartition("/")[2]
            facts = {"pid": pid, "program": program or None, "capture": self._capture}
            self._tables.add("processes", process=pid, **facts)
        named = self._database.rows("ThreadNames", "globalTid", "nameId")
        threads = {thread: name for thread, name in named if thread in self._threads}
        names = self._database.strings(np.array(list(threads.values()), np.int64))
        for thread, name in zip(threads, names, strict=True):
            self._tables.add("threads", process=pid_of(thread), thread=thread & ID_MASK, name=name)
        self._devices()
        self._warnings()

    def _kernels(self) -> None:
        needed = f"{WORK} {LAUNCH} staticSharedMemory dynamicSharedMemory demangledName"
        optional = WORK_OWNER | {"mangledName": -1, "graphNodeId": 0}
        for rows in self._database.batches(f"{CUPTI}KERNEL", needed, optional):
            shape = [rows[name] for name in LAUNCH.split()]
            shape.append(rows["staticSharedMemory"] + rows["dynamicSharedMemory"])
            columns = self._work(rows) | dict(zip(SHAPE, shape, strict=True))
            columns |= {"name": self._kernel_names(rows), "in_graph": rows["graphNodeId"] != 0}
            self._tables.extend("kernels", columns)

    def _kernel_names(self, rows: Batch) -> Any:
        """Name kernels as the other passes do; nsys spells template arguments its own way."""
        codes, symbols = self._database.texts(rows["mangledName"])
        ours = [demangle(symbol) for symbol in symbols]
        usable = np.array([bool(name) and not name.startswith("_Z") for name in ours])[codes]
        their_codes, theirs = self._database.texts(rows["demangledName"])
        return coded(np.where(usable, codes, their_codes + len(ours)), ours + theirs)

    def _copies(self) -> None:
        optional = WORK_OWNER | {"srcKind": -1, "dstKind": -1}
        for rows in self._database.batches(f"{CUPTI}MEMCPY", f"{WORK} bytes copyKind", optional):
            kind, ends = rows["copyKind"], np.stack([rows["srcKind"], rows["dstKind"]])
            known_kind = np.where((kind >= 0) & (kind < len(DIRECTIONS)), kind, 0)
            memory = np.select([(ends == PAGEABLE).any(0), (ends == PINNED).any(0)], [0, 1], 2)
            columns = {"bytes": rows["bytes"], "direction": coded(known_kind, DIRECTIONS)}
            columns["host_memory"] = coded(memory, ["pageable", "pinned", None])
            self._tables.extend("copies", self._work(rows) | columns)

    def _calls(self, ranges: Ranges, chains: Callchains) -> dict[int, list[int]]:
        """Write the calls, and return some times of each thread's, with its first and last."""
        totals = ApiTotals("cuda")
        calling: dict[int, list[int]] = defaultdict(list)
        optional = {"globalTid": 0, "correlationId": -1}
        optional |= {"callchainId": -1} if chains.exist else {}
        for rows in self._database.batches(f"{CUPTI}RUNTIME", HOST_SPAN, optional):
            codes, recorded = self._database.texts(rows["nameId"])
            apis = [cuda.api_name(name) for name in recorded]
            totals.add(apis, codes, durations_of(rows))
            if any(api.endswith("ProfilerStart") for api in apis):
                self._capture = "profiler-api"  # so the warm-up is over before the first step
            kinds = [cuda.call_kind(api) for api in apis]
            kept = np.flatnonzero(np.array([kind is not None for kind in kinds])[codes])
            calls = only(rows, kept)
            columns = {"kind": coded(codes[kept], kinds), "api": coded(codes[kept], apis)}
            columns["correlation"] = known(calls["correlationId"])
            stacks = ranges.stacks_at(calls["globalTid"], calls["start"])
            if chains.exist:
                is_launch = np.array([kind == "launch" for kind in kinds])[codes[kept]]
                own = _traced(calls["callchainId"], is_launch)
                stacks[own] = chains.stacks(calls["callchainId"][own], stacks[own])
            columns["stack"] = nullable(stacks)
            for thread, own in groups(calls["globalTid"]):
                calling[thread] += [calls["start"][own].min(), calls["end"][own].max()]
            self._tables.extend("calls", thread_span(calls) | columns)
        totals.write(self._tables)
        self._meet(list(calling))
        return calling

    def _overheads(self) -> None:
        for table in ("PROFILER_OVERHEAD", f"{CUPTI}OVERHEAD"):
            for rows in self._database.batches(table, "start end", {"globalTid": 0, "nameId": -1}):
                codes, names = self._database.texts(rows["nameId"])
                kept = np.array([cuda.is_profilers_own(name) for name in names])[codes]
                columns = thread_span(only(rows, kept)) | {"name": coded(codes[kept], names)}
                self._tables.extend("overheads", columns)

    def _devices(self) -> None:
        properties = ("name", "uuid", "totalMemory", "smCount", "computeMajor", "computeMinor")
        gpus = {
            gpu: rest for gpu, *rest in self._database.rows("TARGET_INFO_GPU", "id", *properties)
        }
        # CUDA_VISIBLE_DEVICES gives each process its own numbers for the machine's GPUs.
        visible = self._database.rows("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId")
        for pid in sorted(self._pids):
            numbers = {device: gpu for owner, device, gpu in visible if owner == pid}
            for device, gpu in (numbers or {gpu: gpu for gpu in gpus}).items():
                if gpu in gpus:
                    name, uuid, memory, multiprocessors, major, minor = gpus[gpu]
                    self._tables.add(
                        "devices",
                        process=pid,
                        device=device,
                        name=name,
                        uuid=f"GPU-{uuid}" if str(uuid or "").strip("0-") else None,
                        memory_bytes=memory,
                        multiprocessors=multiprocessors,
                        capability=f"{major}.{minor}" if major else None,
                    )

    def _warnings(self) -> None:
        graphs = self._database.batches(f"{CUPTI}GRAPH_TRACE", "start end")
        durations = np.concatenate([np.zeros(0, np.int64), *map(durations_of, graphs)])
        if len(durations):
            self._tables.add(
                "warnings",
                message=f"{len(durations):,} CUDA graph launches, {durations.sum() / 1e6:,.1f} ms "
                "of GPU time, are left out, because nsys hid their kernels. Record with "
                "--cuda-graph-trace=node.",
            )

    def _work(self, rows: Batch) -> Batch:
        pids = pid_of(rows["globalPid"])
        self._pids.update(distinct(pids))
        columns = {"process": pids, "start_ns": rows["start"], "duration_ns": durations_of(rows)}
        columns |= {"device": rows["deviceId"], "stream": rows["streamId"]}
        return columns | {"correlation": known(rows["correlationId"])}

    def _meet(self, threads: list[int]) -> None:
        self._threads.update(threads)
        self._pids.update([pid_of(thread) for thread in threads])
