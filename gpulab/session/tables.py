"""The tables that every reader fills and all analysis reads. See docs/reference/tables.md."""

from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Row = dict[str, Any]  # of a table, or of a query's result
Batch = dict[str, Any]  # many rows: for each column an array, or one value that all of them share

ROWS_PER_GROUP = 500_000
TEXT = pa.dictionary(pa.int32(), pa.string())
INT, LONG, REAL, FLAG = pa.int32(), pa.int64(), pa.float64(), pa.bool_()
SQL_TYPES = {TEXT: "VARCHAR", INT: "INTEGER", LONG: "BIGINT", REAL: "DOUBLE", FLAG: "BOOLEAN"}

_SPAN = {"process": INT, "start_ns": LONG, "duration_ns": LONG}
_WORK = {**_SPAN, "correlation": LONG, "device": INT, "stream": LONG}
SHAPE = ["grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "registers", "shared_bytes"]
COUNTERS = [
    "compute_percent",
    "memory_percent",
    "dram_percent",
    "tensor_percent",
    "occupancy_percent",
    "most_occupancy_percent",
    "waves",
    "flops",
    "dram_bytes",
    "peak_flops_per_second",
    "peak_bytes_per_second",
]

COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "kernels": {
        **_WORK,
        "name": TEXT,
        **dict.fromkeys(SHAPE, INT),
        "in_graph": FLAG,
        "stack": INT,  # where that of its launch does not tell, as in a graph
    },
    "copies": {**_WORK, "bytes": LONG, "direction": TEXT, "host_memory": TEXT},
    "memsets": {**_WORK, "bytes": LONG},
    "calls": {
        **_SPAN,
        "correlation": LONG,
        "thread": LONG,
        "kind": TEXT,
        "api": TEXT,
        "stack": INT,
    },
    "ranges": {**_SPAN, "thread": LONG, "domain": TEXT, "name": TEXT},
    "step_marks": {**_SPAN, "thread": LONG, "source": TEXT},
    "gpu_steps": {
        "pid": LONG,
        "start_ns": LONG,
        "duration_ns": LONG,
        "is_found": FLAG,
        "time_ns": LONG,
    },
    "operators": {
        **_SPAN,
        "thread": LONG,
        "self_ns": LONG,
        "name": TEXT,
        "inputs": TEXT,
        "dtype": TEXT,
        "flops": LONG,
        "bytes": LONG,
    },
    "collectives": {**_SPAN, "thread": LONG, "name": TEXT, "bytes": LONG},
    "usage": {"cpu_share": REAL, "peak_memory_bytes": LONG},
    "batches": {"pid": LONG, "samples": REAL, "tokens": REAL, "each_call": LONG, "read_from": TEXT},
    "samples": {**_SPAN, "thread": LONG, "state": TEXT, "holds_gil": FLAG, "stack": INT},
    "events": {**_SPAN, "thread": LONG, "kind": TEXT, "detail": TEXT, "stack": INT},
    "frames": {"frame": INT, "caller": INT, "file": TEXT, "function": TEXT, "line": INT},
    "source_lines": {"file": TEXT, "line": INT, "text": TEXT},
    "threads": {"process": INT, "thread": LONG, "name": TEXT},
    "processes": {
        "process": INT,
        "pid": LONG,
        "host": TEXT,
        "program": TEXT,
        "capture": TEXT,
        "observed_ns": LONG,
        "captured_ns": LONG,
        "stacks": TEXT,
        "cupti": TEXT,
        "rank": INT,
        "steps": TEXT,  # what the hook took for them
        "measured_from_ns": LONG,  # if the hook chose among the program's own marks
        "measured_until_ns": LONG,
    },
    "devices": {
        "process": INT,
        "device": INT,
        "name": TEXT,
        "uuid": TEXT,
        "memory_bytes": LONG,
        "multiprocessors": INT,
        "capability": TEXT,
    },
    "kernel_totals": {"name": TEXT, "count": LONG, "total_ns": LONG},
    "api_totals": {"library": TEXT, "api": TEXT, "count": LONG, "total_ns": LONG, "max_ns": LONG},
    "overheads": {**_SPAN, "thread": LONG, "name": TEXT},
    "memory": {
        "process": INT,
        "start_ns": LONG,
        "device": INT,
        "allocated_bytes": LONG,
        "reserved_bytes": LONG,
    },
    "allocations": {
        **_SPAN,
        "thread": LONG,
        "device": INT,
        "bytes": LONG,
        "stack": INT,
        "freed_by": INT,
        "is_older": FLAG,
        "kind": TEXT,
    },
    "later_memory": {"process": INT, "device": INT, "step": INT, "bytes": LONG},
    "allocators": {
        "process": INT,
        "device": INT,
        **dict.fromkeys(["limit_bytes", "first_bytes", "steps_taken"], LONG),
    },
    "counters": {"process": INT, "correlation": LONG, **dict.fromkeys(COUNTERS, REAL)},
    "rules": {
        "process": INT,
        "correlation": LONG,
        "rule": TEXT,
        "message": TEXT,
        "speedup_kind": TEXT,
        "speedup_percent": REAL,
    },
    "telemetry": {
        "start_ns": LONG,
        "uuid": TEXT,
        "utilization_percent": REAL,
        "memory_used_bytes": LONG,
        "memory_total_bytes": LONG,
        "power_watts": REAL,
        "power_limit_watts": REAL,
        "default_power_limit_watts": REAL,
        "temperature_celsius": REAL,
        "sm_clock_mhz": REAL,
        "sm_clock_max_mhz": REAL,
        "throttled_by": TEXT,
    },
    "cpu_load": {"start_ns": LONG, "cpus": REAL, "busy_cpus": REAL, "waiting_cpus": REAL},
    "load": {
        "start_ns": LONG,
        "duration_ns": LONG,
        "per_second": REAL,
        **dict.fromkeys(["mean_ns", "p50_ns", "p90_ns", "p95_ns", "p99_ns"], LONG),
    },
    "losses": {"process": INT, "reason": TEXT, "count": LONG},
    "warnings": {"message": TEXT},
}
# A frame with this function and no file follows the forward stack that caused a backward one.
BACKWARD = "(backward)"
# The function of a frame that stands for a module begins with this.
MODULE_PREFIX = "nn.Module: "
# The kind of the allocation that a program died of.
FAILED = "failed"
SCHEMAS = {name: pa.schema(columns) for name, columns in COLUMNS.items()}
RISING = ("start_ns", "correlation")


class TableWriter:
    """Streams rows into one Parquet file for each table that gets any."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: dict[str, list[Row]] = {name: [] for name in SCHEMAS}
        self._batches: dict[str, list[pa.Table]] = {name: [] for name in SCHEMAS}
        self._files: dict[str, pq.ParquetWriter] = {}

    def add(self, table: str, **row: Any) -> None:
        """Add one row. Columns that are left out are null."""
        self._rows[table].append(row)
        if len(self._rows[table]) >= ROWS_PER_GROUP // 10:
            self._batch_rows(table)

    def extend(self, table: str, columns: Batch) -> None:
        """Add many rows."""
        count = len(columns["start_ns"])
        arrays = [columns.get(f.name, pa.nulls(count, f.type)) for f in SCHEMAS[table]]
        arrays = [np.full(count, a) if isinstance(a, int) else a for a in arrays]
        self._append(table, pa.table(arrays, SCHEMAS[table].names).cast(SCHEMAS[table]))

    def check_rows(self) -> None:
        """Raise now, and not on closing, if a row's values do not suit their columns."""
        for table in SCHEMAS:
            self._batch_rows(table)

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            for table in SCHEMAS if kind is None else ():
                self._batch_rows(table)
                self._write_group(table)
        finally:
            for file in self._files.values():
                file.close()

    def _batch_rows(self, table: str) -> None:
        rows, self._rows[table] = self._rows[table], []
        self._append(table, pa.Table.from_pylist(rows, SCHEMAS[table]))

    def _append(self, table: str, batch: pa.Table) -> None:
        if len(batch):
            self._batches[table].append(batch)
        if sum(map(len, self._batches[table])) >= ROWS_PER_GROUP:
            self._write_group(table)

    def _write_group(self, table: str) -> None:
        batches, self._batches[table] = self._batches[table], []
        if not batches:
            return
        if table not in self._files:
            names = SCHEMAS[table].names
            self._files[table] = pq.ParquetWriter(
                self._folder / f"{table}.parquet",
                SCHEMAS[table],
                compression="zstd",
                write_statistics=list(set(names) & {"start_ns", "kind"}),  # which queries filter by
                write_batch_size=1 << 14,
                use_dictionary=[name for name in names if name not in RISING],
                column_encoding={name: "DELTA_BINARY_PACKED" for name in names if name in RISING},
            )
        self._files[table].write_table(pa.concat_tables(batches).unify_dictionaries())
