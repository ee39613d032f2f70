"""An SQLite export of Nsight Systems, which may lack any table or column, and is not trusted."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from adbc_driver_manager import AdbcConnection, AdbcStatement
from adbc_driver_sqlite import StatementOptions, connect

from gpulab.readers.cuda import Integers

BATCH_ROWS = 1 << 17
LONGEST_TEXT = 1 << 16
STORED_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"


class NsysExport:
    """Reads only what is stored. A view or a generated column could compute for ever."""

    def __init__(self, path: Path) -> None:
        # Immutable, or SQLite may leave a journal beside the file.
        self._uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        self._tables = {name for (name,) in self._query(STORED_TABLES)}
        self._is_closed = False

    def close(self) -> None:
        """Close, and end another thread's `batches`, so that Ctrl-C need not wait for them."""
        self._is_closed = True

    def columns(self, table: str) -> set[str]:
        if table not in self._tables:
            return set()
        stored = "SELECT name FROM pragma_table_xinfo(?) WHERE hidden = 0"
        return {name for (name,) in self._query(stored, table)}

    def rows(self, table: str, *columns: str, where: str = "true") -> list[tuple[Any, ...]]:
        """Read a small table. Absent columns are None, and an absent table is empty."""
        present = self.columns(table)
        if not present:
            return []
        present.add("rowid")
        chosen = ", ".join(_cut(name) if name in present else "NULL" for name in columns)
        return self._query(f"SELECT {chosen} FROM {table} WHERE {where}")

    def batches(
        self,
        table: str,
        needed: str,
        optional: Mapping[str, int | str] | None = None,
        where: str = "true",
    ) -> Iterator[dict[str, Any]]:
        """Read a large table as arrays. An optional column's absent values become its default."""
        present = self.columns(table)
        if not present:
            return
        if missing := set(needed.split()) - present - {"rowid"}:
            raise ValueError(f"{table} has no column {', '.join(sorted(missing))}")
        chosen = [f'"{name}" AS "{name}"' for name in needed.split()]
        defaults = optional or {}
        for name, default in defaults.items():
            if name in present:
                text = f"coalesce(substr({name}, 1, {LONGEST_TEXT}), '') AS {name}"
                chosen.append(text if isinstance(default, str) else f'"{name}"')
        for batch in self._stream(f"SELECT {', '.join(chosen)} FROM {table} WHERE {where}"):
            if self._is_closed:
                return
            columns = {name: _integers(batch[name]) for name in needed.split()}
            for name, default in defaults.items():
                values = batch[name] if name in present else pa.repeat(default, len(batch))
                is_text = isinstance(default, str)
                columns[name] = values if is_text else _integers(values.fill_null(default))
            yield columns

    def strings(self, ids: Integers) -> list[str]:
        """Read only these strings: the others include environments and command lines."""
        wanted = ids.tolist()
        if not {"id", "value"} <= self.columns("StringIds"):
            raise ValueError("it has no table StringIds")
        found = dict(
            self._query(
                f"SELECT id, substr(CAST(value AS TEXT), 1, {LONGEST_TEXT}) FROM StringIds"
                " WHERE id IN (SELECT value FROM json_each(?))",
                json.dumps(wanted),
            )
        )
        return [found.get(number) or "" for number in wanted]

    def strings_by_id(self, ids: Integers) -> dict[int, str]:
        wanted = pa.array(ids).unique().to_numpy()
        return dict(zip(wanted.tolist(), self.strings(wanted), strict=True))

    def texts(self, ids: Integers) -> tuple[Integers, list[str]]:
        """Return each row's index into the distinct strings, and those strings."""
        encoded = pa.array(ids).dictionary_encode()
        codes = encoded.indices.to_numpy().astype(np.int64)
        return codes, self.strings(encoded.dictionary.to_numpy())

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        with closing(sqlite3.connect(self._uri, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            return connection.execute(sql, parameters).fetchall()

    def _stream(self, sql: str) -> Iterator[Any]:
        with (
            connect(self._uri) as database,
            AdbcConnection(database) as connection,
            AdbcStatement(connection) as statement,
        ):
            statement.set_options(**{StatementOptions.BATCH_ROWS.value: str(BATCH_ROWS)})
            statement.set_sql_query(sql)
            reader = pa.RecordBatchReader.from_stream(statement.execute_query()[0])
            with reader, ThreadPoolExecutor(1) as pool:  # which reads ahead, without the GIL
                batches = filter(len, reader)
                ahead = pool.submit(next, batches, None)
                while (batch := ahead.result()) is not None:
                    ahead = pool.submit(next, batches, None)
                    yield batch


def _cut(column: str) -> str:
    name = f'"{column}"'
    return f"iif(typeof({name}) = 'text', substr({name}, 1, {LONGEST_TEXT}), {name})"


def _integers(column: Any) -> Integers:
    if column.null_count:
        raise ValueError("a value that every row needs is missing")
    return np.asarray(column.cast(pa.int64()))
