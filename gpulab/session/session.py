"""An open session: its stored tables, and the views that are derived from them."""

import functools
import os
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar, cast

import pyarrow as pa

from gpulab.session import step_clocks, step_names
from gpulab.session.database import Database
from gpulab.session.flaws import Checked, read_checked
from gpulab.session.work import read_work

Result = TypeVar("Result")

# As an ENUM, a long name costs no more to group by than a number.
MEASURED = """
CREATE TYPE work_name AS ENUM (
    SELECT name FROM _activities WHERE name IS NOT NULL UNION SELECT '' ORDER BY 1
);
CREATE TABLE activities AS SELECT * REPLACE (name::work_name AS name) FROM _activities;
CREATE TABLE callers AS SELECT * EXCLUDE (process) FROM _callers;

CREATE VIEW flawed AS FROM _flawed JOIN activities USING (activity);

CREATE VIEW measured AS
SELECT * REPLACE (
    if({timed}, start_ns, NULL) AS start_ns, if({timed}, launched_ns, NULL) AS launched_ns
)
FROM _measured JOIN activities USING (activity) JOIN callers USING (caller);

CREATE TABLE measured_totals AS
FROM (
    SELECT activity, caller, count(*) AS count, sum(duration_ns)::BIGINT AS total_ns,
           min(duration_ns) AS min_ns, max(duration_ns) AS max_ns
    FROM _measured GROUP BY ALL
) JOIN activities USING (activity) JOIN callers USING (caller)
UNION ALL BY NAME
SELECT 'kernel' AS kind, name, count, total_ns FROM kernel_totals WHERE NOT EXISTS (FROM kernels);

CREATE VIEW measured_kernels AS FROM measured_totals WHERE kind = 'kernel'
"""

CHOSEN_STEPS = """
INSERT INTO {0}.steps
SELECT process, thread, row_number() OVER (PARTITION BY process ORDER BY start_ns), start_ns,
       duration_ns, false, true, duration_ns, 'cpu'
FROM {0}.step_marks
"""
NO_STEPS = """
CREATE OR REPLACE TABLE {0}.steps (
    process INTEGER, thread BIGINT, step BIGINT, start_ns BIGINT, duration_ns BIGINT,
    is_warmup BOOL, is_found BOOL, time_ns BIGINT, clock VARCHAR
)
"""


class Session(Database):
    """A session's manifest, summary and tables, with these views:

    `steps`, in every pass. `duration_ns` is a step's range on the CPU, and `time_ns` how long it
    took by its `clock`: see gpulab.session.step_clocks.
    `measured`: the profile's kernels, copies and memsets in its measured steps.
    `measured_totals`: their count and time by `activity` and `caller`. It is small.
    `measured_kernels`: the kernels among those totals.
    `flawed`: the work whose recorded time cannot be true, with the `reason`. It is not measured.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        with_periods: bool = True,
        checked: Checked | None = None,
        only: str | None = None,
    ) -> None:
        """Open a session. `checked` is taken over from an earlier opening, which it spoils."""
        super().__init__(folder, only)
        self._results: dict[object, Any] = {}
        chosen = self.query("FROM step_marks LIMIT 1") if self.is_stored("step_marks") else []
        # Where the steps are not the file's own marks, what they are instead.
        self.steps_taken_from: str | None = chosen[0]["source"] if chosen else None
        if self.has_periods and not with_periods:
            self.steps_taken_from = None
        self._add_steps()
        self.checked = checked or read_checked(self)
        self.work = work = read_work(self, self.checked)
        step_clocks.time_by_kernels(self, work)
        self.register("_measured", pa.table(work.measured))
        self.register("_flawed", work.flaws.left_out)
        self.register("_activities", _numbered(work.activities, "activity"))
        self.register("_callers", _numbered(work.callers, "caller"))
        self.query(MEASURED.format(timed=bool(work.lanes)))

    @property
    def has_periods(self) -> bool:
        """Say whether the steps were inferred from how the kernels repeat."""
        return (self.steps_taken_from or "").startswith(step_names.OF_A_PERIOD)

    def _add_steps(self) -> None:
        workload = self.manifest.workload
        # A built-in workload warms up outside its steps, even where a profiler misses that range.
        warmup = 0 if workload.model else 1 if workload.warmup is None else workload.warmup
        script = resources.files("gpulab.session").joinpath("steps.sql").read_text()
        for name in self.passes or ["main"]:
            steps = script.format(
                schema=name, warmup=warmup, most=workload.steps or "NULL", names=step_names
            )
            if self.steps_taken_from and name == self.profile:
                steps = f"{NO_STEPS};{CHOSEN_STEPS}".format(name)
            elif not self.is_stored("ranges", name):
                steps = NO_STEPS.format(name)
            self.query(steps)
            step_clocks.time_by_events(self, name)
        if self.passes:
            self.query(f"CREATE VIEW main.steps AS FROM {self.profile}.steps")


def open_session(folder: str | os.PathLike[str]) -> Session:
    return Session(folder)


def once_per_session(compute: Callable[[Session], Result]) -> Callable[[Session], Result]:
    """Keep a result in its session, so that the two are freed together."""

    @functools.wraps(compute)
    def cached(session: Session) -> Result:
        if compute not in session._results:
            session._results[compute] = compute(session)
        return cast(Result, session._results[compute])

    return cached


def _numbered(table: pa.Table, id_column: str) -> pa.Table:
    return table.append_column(id_column, pa.array(range(len(table)), pa.int32()))
