"""A session as users get it: with its results as tables, data frames and a notebook's display."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import duckdb

from gpulab.errors import GpulabError
from gpulab.session import result_tables, session
from gpulab.session.folder import SUMMARY

WITH_STEPS = """
CREATE OR REPLACE VIEW main.{table} AS
SELECT work.*, step FROM {schema}.{table} AS work LEFT JOIN (
    SELECT DISTINCT process, correlation, step FROM measured WHERE {has_steps}
) USING (process, correlation)
"""


class Session(session.Session):
    """The tables of one run of `profile`, `analyze` or `record`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder)
        for table in ("kernels", "copies", "memsets") if self.passes else ():
            has_steps = self.work.is_in_steps
            self.query(WITH_STEPS.format(table=table, schema=self.profile, has_steps=has_steps))
        summary: Mapping[str, Any] = self.summary if (self.folder / SUMMARY).exists() else {}
        for name, rows in result_tables.of(summary).items():
            self.register(name, rows)

    def df(self, sql: str, *parameters: Any) -> Any:
        """Return a table, given its name, or the result of a query, as a pandas data frame."""
        if not importlib.util.find_spec("pandas"):
            raise GpulabError("A data frame needs pandas.", "Run: pip install pandas")
        sql = f"FROM {sql}" if len(sql.split()) == 1 else sql
        try:
            return self._interruptibly(lambda: self._database.execute(sql, parameters).df())
        except duckdb.Error as error:
            raise GpulabError(str(error), "docs/reference/tables.md lists the tables.") from None

    def __repr__(self) -> str:
        return f"<gpulab.Session of {self.manifest.workload.label!r} in {self.folder}>"

    def _repr_html_(self) -> str | None:
        from gpulab.report.inline import render

        return render(self) if (self.folder / SUMMARY).exists() else None


def open_session(folder: str | os.PathLike[str]) -> Session:
    return Session(folder)
