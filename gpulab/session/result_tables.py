"""The lists of a summary as tables, in which a source is the columns file, line and function."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpulab.session.tables import INT, LONG, REAL, Row

TEXT = pa.string()
SOURCE = {"file": TEXT, "line": INT, "function": TEXT}
MODULE = {"name": TEXT, "kind": TEXT, "depth": INT, "instances": INT}
MODULE |= {"forward_ns": LONG, "backward_ns": LONG}
RATES = ["share", "flops_per_second", "flops_of_peak", "bytes_per_second", "bytes_of_peak"]


class Result(NamedTuple):
    about: str
    columns: dict[str, pa.DataType]
    rows: Callable[[Mapping[str, Any]], list[Row]] | None = None  # else the key of the table's name


def _inside(summary: Mapping[str, Any], outer: str, inner: str) -> Any:
    return (summary.get(outer) or {}).get(inner, {})


RESULTS = {
    "findings": Result(
        "What is slow, where, and what to try, with the largest saving first.",
        dict.fromkeys(["id", "title", "evidence", "advice"], TEXT)
        | {"most_saved_ns": LONG, "most_saved_bytes": LONG, **SOURCE},
    ),
    "budget": Result("The mean step, by cause and line.", {"cause": TEXT, "ns": LONG, **SOURCE}),
    "budget_by_phase": Result("The mean step, by phase.", {"phase": TEXT, "ns": LONG}),
    "gpu_by_module": Result("GPU time by module, over all measured steps.", MODULE),
    "cpu_by_module": Result(
        "The same for a program that uses no GPU.",
        MODULE,
        lambda summary: _inside(summary, "operators", "by_module"),
    ),
    "gpu_by_operator": Result(
        "GPU time by operator and input shapes, over all measured steps.",
        dict.fromkeys(["name", "shapes", "dtype"], TEXT)
        | dict.fromkeys(["count", "gpu_ns", "copy_ns"], LONG)
        | dict.fromkeys(["flops", "bytes", *RATES], REAL)
        | {"kernels": pa.list_(TEXT), **SOURCE},
    ),
    "memory_by_category": Result(
        "The peak of memory, by what the tensors are.",
        {"category": TEXT, "bytes": LONG},
        lambda summary: [
            {"category": name, "bytes": size}
            for name, size in _inside(summary, "memory", "by_category").items()
        ],
    ),
    "memory_by_line": Result(
        "The peak of memory, by the line that allocated it.",
        {**SOURCE, "total_bytes": LONG, "count": LONG, "share": REAL},
        lambda summary: _inside(summary, "memory", "by_line"),
    ),
}


def of(summary: Mapping[str, Any]) -> dict[str, pa.Table]:
    """Make every table. One that the summary lacks, as an older one does, is empty."""
    tables = {}
    for name, result in RESULTS.items():
        rows = result.rows(summary) if result.rows else summary.get(name, [])
        flat = [row | (row.get("source") or {}) for row in rows]
        columns = {
            key: pa.array(
                [row.get(key) for row in flat] if kind != REAL else _reals(flat, key), kind
            )
            for key, kind in result.columns.items()
        }
        tables[name] = pa.table(columns)
    return tables


def _reals(rows: list[Row], key: str) -> list[float | None]:
    """Convert them first, since Arrow refuses a count of FLOPs that a double cannot hold."""
    return [None if row.get(key) is None else float(row[key]) for row in rows]
