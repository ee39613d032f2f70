"""The stored tables of a session, as a DuckDB database with a schema for each pass."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar, cast

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from gpulab.errors import GpulabError
from gpulab.session.arrays import Columns, integers
from gpulab.session.folder import SUMMARY, TABLES
from gpulab.session.manifest import Manifest
from gpulab.session.roles import SOURCES, Role, best_first, source_of
from gpulab.session.summary_format import Summary
from gpulab.session.tables import SCHEMAS, SQL_TYPES, Row

ROWS_PER_BATCH = 100_000
T = TypeVar("T")
PASS_NAME = re.compile(r"(?!(main|temp|system|memory)$)[a-z]+[0-9]*")  # it becomes a schema


class Database:
    """A session's manifest, summary and tables. It is quick to open, but lacks Session's views."""

    def __init__(self, folder: str | os.PathLike[str], only: str | None = None) -> None:
        """Open all its passes, or `only` one, as if the others had not run."""
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = Manifest.load(self.folder)
        names = filter(
            PASS_NAME.fullmatch,
            [only] if only else dict.fromkeys([*SOURCES, *self.manifest.passes]),
        )
        self.passes = best_first([name for name in names if (self.folder / name / TABLES).is_dir()])
        self.profile = next(iter(self.passes), "main")
        self.baselines = self.with_role(Role.TIMING)
        self._database = duckdb.connect(
            config={"autoinstall_known_extensions": False, "temp_directory": ""}
        )
        with contextlib.suppress(duckdb.InvalidInputException):  # a notebook without ipywidgets
            self._database.execute("SET enable_progress_bar = false")
        for schema in ["main", *self.passes]:
            self._add_schema(schema)

    @property
    def summary(self) -> Summary:
        if not (self.folder / SUMMARY).exists():
            raise GpulabError(
                f"{self.folder} has no summary: the session is {self.manifest.state}.",
                "See the output.log of its last pass.",
            )
        return cast(Summary, json.loads((self.folder / SUMMARY).read_bytes()))

    def with_role(self, role: Role) -> list[str]:
        return [name for name in self.passes if source_of(name).role is role]

    def pass_for(self, table: str) -> str:
        """Name the pass whose table is the main one: an extra pass's, or else the profile."""
        extras = [name for name in self.passes if source_of(name).adds(table)]
        # Only the profile's own rows have the clock of its kernels, and it knows its own frames.
        is_own = extras and self.is_stored(table, self.profile)
        is_own = is_own and (table == "frames" or self.is_stored("kernels", self.profile))
        return extras[0] if extras and not is_own else self.profile

    def pass_with(self, table: str, condition: str = "true", untraced: bool = False) -> str | None:
        """Name the best pass in which this table has such a row, a baseline first if `untraced`."""
        for name in [*self.baselines[:1], *self.passes] if untraced else self.passes:
            if self.is_stored(table, name) and self.query(
                f"FROM {name}.{table} WHERE {condition} LIMIT 1"
            ):
                return name
        return None

    def file_of(self, table: str, schema: str = "main") -> Path:
        name = self.pass_for(table) if schema == "main" else schema
        return self.folder / name / TABLES / f"{table}.parquet"

    def is_stored(self, table: str, schema: str = "main") -> bool:
        """Say whether a table has rows, without a query, whose planning alone takes time."""
        return self.file_of(table, schema).exists()

    def has_rows(self, table: str) -> bool:
        """Say whether a main table, or a view, has any."""
        return (
            self.is_stored(table) if table in SCHEMAS else bool(self.query(f"FROM {table} LIMIT 1"))
        )

    def query(self, sql: str, *parameters: Any) -> list[Row]:
        """Return the rows of a DuckDB query, which has `?` for each parameter.

        `kernels` is the profile's table; `baseline.ranges` is a named pass's.
        """
        rows = self._interruptibly(lambda: self._database.execute(sql, parameters).fetchall())
        names = [column[0] for column in self._database.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def batches(self, sql: str, *parameters: Any) -> Iterator[pa.RecordBatch]:
        """Yield a large result in parts. No other query may run until it is used up."""
        reader = self._interruptibly(
            lambda: self._database.sql(sql, params=parameters or None).to_arrow_reader(
                ROWS_PER_BATCH
            )
        )
        while (batch := self._interruptibly(lambda: next(reader, None))) is not None:
            yield batch

    def arrow(self, sql: str) -> pa.Table:
        return self._interruptibly(lambda: self._database.sql(sql).to_arrow_table())

    def arrays(self, sql: str) -> Columns:
        """Return the columns of a query that gives whole numbers. Null is -1."""
        table = self.arrow(sql)
        return {name: integers(table[name].combine_chunks()) for name in table.column_names}

    def register(self, name: str, table: pa.Table) -> None:
        """Let queries read this table where it lies in memory. The folder is not changed."""
        self._database.register(name, table)

    def _interruptibly(self, work: Callable[[], T]) -> T:
        """Do the work in another thread: DuckDB would miss Ctrl-C, or make it a RuntimeError."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(work)
            try:
                return running.result()
            except KeyboardInterrupt:
                while not wait([running], 0.02).done:
                    self._database.interrupt()
                raise

    def _add_schema(self, schema: str) -> None:
        """Add every table. An absent one, or a column newer than the session, is empty."""
        statements = [f"CREATE SCHEMA IF NOT EXISTS {schema}"]
        for table, columns in SCHEMAS.items():
            path = self.file_of(table, schema)
            stored = _stored_columns(path)
            selected = ", ".join(
                f'"{c.name}"' if c.name in stored else f'NULL::{SQL_TYPES[c.type]} AS "{c.name}"'
                for c in columns
            )
            # A view takes no parameters, and DuckDB takes [ and * in a path for a pattern.
            literal = glob.escape(str(path)).replace("'", "''")
            source = f"FROM read_parquet('{literal}', hive_partitioning = false)"
            rows = source if stored else "WHERE false"
            statements.append(f"CREATE VIEW {schema}.{table} AS SELECT {selected} {rows}")
        self.query(";".join(statements))


def _stored_columns(path: Path) -> list[str]:
    try:
        return list(pq.read_schema(path).names) if path.exists() else []
    except pa.ArrowException as error:
        raise GpulabError(
            f"{path} is damaged.", "Copy the session again, or record it anew.", str(error)
        ) from error
