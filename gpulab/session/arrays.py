"""Array work that takes DuckDB too much time or memory on ten million rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Array = npt.NDArray[Any]
Columns = dict[str, Array]


FOREVER = 2**63 - 1


class Labels:
    """Numbers the distinct rows of a table that arrives in batches, and keeps them in `table`."""

    def __init__(self, schema: pa.Schema) -> None:
        self.table = schema.empty_table()

    def number(self, batch: pa.RecordBatch, **shared: Any) -> Array:
        """Number a batch's rows. A column that is in neither the batch nor `shared` is null."""
        schema = self.table.schema
        present = [name for name in schema.names if name in batch.schema.names]
        codes, rows = distinct(batch.select(present))
        columns = [
            rows[name] if name in present else pa.repeat(shared.get(name), len(rows))
            for name in schema.names
        ]
        # Rows are numbered as they first appear, so the known ones keep their numbers.
        both = pa.concat_tables([self.table, pa.table(columns, schema.names).cast(schema)])
        numbers, known = distinct(both.combine_chunks().to_batches()[0])
        self.table = pa.table(known)
        return np.asarray(numbers[-len(rows) :].astype(np.int32)[codes])


class Spans:
    """The union of some intervals of time."""

    def __init__(self, starts: Array, ends: Array) -> None:
        order = np.argsort(starts, kind="stable")
        self._ends = np.maximum.accumulate(ends[order])
        # Each keeps only the part that no earlier one covers.
        self._starts = starts[order]
        self._starts[1:] = np.maximum(self._starts[1:], self._ends[:-1])
        self._covered = np.cumsum(np.maximum(0, self._ends - self._starts))

    def overlap(self, starts: Array, ends: Array) -> Array:
        """Return how much of each of these intervals lies inside."""
        if not len(self._starts):
            return np.zeros(len(starts), np.int64)
        return np.asarray(self._covered_by(ends) - self._covered_by(starts))

    def inside(self) -> Columns:
        """Return the union as intervals that are in order and apart."""
        return only({"start_ns": self._starts, "end_ns": self._ends}, self._ends > self._starts)

    def outside(self) -> Columns:
        inside = self.inside()
        starts, ends = np.r_[-FOREVER, inside["end_ns"]], np.r_[inside["start_ns"], FOREVER]
        return {"start_ns": starts, "end_ns": ends}

    def _covered_by(self, times: Array) -> Array:
        last = np.searchsorted(self._starts, times, "right") - 1
        return np.where(last < 0, 0, self._covered[last] - np.maximum(0, self._ends[last] - times))


def intersect(spans: Columns, others: Columns) -> Columns:
    """Cut spans to their parts within `others`, which are in order and apart.

    Each part keeps its span's columns, and has the place of its `other`.
    """
    first = np.searchsorted(others["end_ns"], spans["start_ns"], "right")
    counts = (np.searchsorted(others["start_ns"], spans["end_ns"]) - first).clip(0)
    parts = only(spans, np.repeat(np.arange(len(counts)), counts))
    other = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    parts["start_ns"] = np.maximum(parts["start_ns"], others["start_ns"][other])
    parts["end_ns"] = np.minimum(parts["end_ns"], others["end_ns"][other])
    return only(parts | {"other": other}, parts["end_ns"] > parts["start_ns"])


def union(*spans: Columns) -> "Spans":
    return Spans(*(np.concatenate([each[key] for each in spans]) for key in ("start_ns", "end_ns")))


def integers(column: pa.Array, missing: int = -1) -> Array:
    """Convert a column to integers. Text is given as its place in the column's dictionary."""
    if pa.types.is_dictionary(column.type):
        column = column.indices
    return np.asarray(column.cast(pa.int64()).fill_null(missing))


def mask(texts: pa.Array, test: Callable[[str], object]) -> Array:
    """Apply a test to a text column, once for each distinct text. Null fails it."""
    passes = [bool(test(text)) for text in texts.dictionary.to_pylist()]
    return np.array([*passes, False])[integers(texts)]


def only(columns: Columns, rows: Array | slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def part(columns: Columns, first: int, end: int) -> Columns:
    """Return some rows without a copy, so that they can be written to."""
    return only(columns, slice(first, end))


def sort_by(columns: Columns, key: Array) -> None:
    """Sort stably, one column at a time, so that there are never two copies of them all."""
    if np.any(key[1:] < key[:-1]):
        order = np.argsort(key, kind="stable")
        for column in columns.values():
            column[:] = column[order]


def run_starts(values: Array) -> Array:
    """Return where each run of equal values begins."""
    return np.flatnonzero(np.r_[len(values) > 0, values[1:] != values[:-1]])


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct key, with the places that hold it."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, run_starts(keys[order]))[1:]:
        yield int(keys[places[0]]), places


def distinct(batch: pa.RecordBatch) -> tuple[Array, pa.RecordBatch]:
    """Return each row's place among the distinct rows, and those.

    A row is read as one number, with a digit for each column.
    """
    key, size = np.zeros(len(batch), np.int64), 1
    for digits in map(integers, batch.columns):
        lowest = int(digits.min())
        base = int(digits.max()) - lowest + 1
        if base == 1:
            continue
        if base > 2**31:
            (digits, base), lowest = _codes(digits), 0
        if size * base >= 2**63:
            key, size = _codes(key)
        key *= base
        key += digits - lowest
        size *= base
    codes, count = _codes(key)
    examples = np.empty(count, np.int64)
    examples[codes] = np.arange(len(codes))
    return codes, batch.take(examples)


def _codes(values: Array) -> tuple[Array, int]:
    encoded = pa.array(values).dictionary_encode()
    return np.array(encoded.indices, np.int64), len(encoded.dictionary)
