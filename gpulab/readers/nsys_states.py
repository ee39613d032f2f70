"""Whether a thread of an nsys export ran, or for what it waited."""

import re
from typing import NamedTuple

import numpy as np

from gpulab.readers.cuda import ApiTotals, Integers
from gpulab.readers.nesting import Spans
from gpulab.readers.nsys_batches import by_thread, durations_of
from gpulab.readers.nsys_database import NsysExport
from gpulab.readers.nsys_nvtx import HOLDING_GIL, WAITING_FOR_GIL, Ranges
from gpulab.session.tables import Batch, TableWriter

STATES = [None, "running", "gil", "sleep", "io", "blocked"]
UNKNOWN, RUNNING, GIL, SLEEP, IO, BLOCKED = range(len(STATES))
WAITS = {
    SLEEP: re.compile(r"(clock_)?(nano|u)?sleep"),
    IO: re.compile(
        r"[ep]?poll(_p?wait)?|p?select|[pf]?(read|write)v?|(recv|send)(from|to|m?msg)?|accept4?"
        r"|connect|f?open(at)?|f?close|f(data)?sync|fflush|fgets|[fl]?x?stat(at)?"
    ),
    BLOCKED: re.compile(
        r"pthread_\w*((?<!un)(?<!try)lock|wait|join(_np)?)|sem_(timed|clock)?wait|futex|flock"
        r"|wait(pid|id|3|4)?|sig(timed)?wait(info)?|pause|system"
    ),
}
VARIANT = re.compile(r"(64)?(_unlocked)?$")
NO_SPANS = Spans(*np.zeros((3, 0), np.int64))


class Doing(NamedTuple):
    """Of one thread, at some times."""

    state: Integers  # an index into STATES
    os_call: Integers  # an index into `States.os_names`, or -1
    is_off_core: np.ndarray
    holds_gil: Integers  # 1 or 0, or -1 if that was not traced


class States:
    """Reads the OS calls, which it adds to `api_totals`, and the scheduler's switches."""

    def __init__(self, database: NsysExport, ranges: Ranges, tables: TableWriter) -> None:
        self._database, self._ranges = database, ranges
        self._numbers: dict[str, int] = {}
        totals = ApiTotals("os")
        batches = database.batches("OSRT_API", "start end nameId", {"globalTid": 0})
        calls = by_thread((self._named(rows, totals) for rows in batches), "start duration name")
        totals.write(tables)
        self.os_calls = {thread: Spans(*columns) for thread, columns in calls.items()}
        self.os_names = list(self._numbers)
        self._waits = np.array([*map(_wait, self.os_names), UNKNOWN])
        batches = database.batches("SCHED_EVENTS", "start", {"globalTid": 0, "isSchedIn": -1})
        self._switches = by_thread(batches, "start isSchedIn")

    def at(self, thread: int, times: Integers) -> Doing:
        os_call = _open_at(self.os_calls.get(thread, NO_SPANS), times)
        switched, is_in = self._switches.get(thread, NO_SPANS[:2])
        on_core = np.r_[-1, is_in][np.searchsorted(switched, times, "right")]
        state = self._waits[os_call]
        state[(state == UNKNOWN) & (on_core > 0)] = RUNNING
        holds_gil = np.full(len(times), -1)
        if thread in self._ranges.gil:
            gil = _open_at(self._ranges.gil[thread], times)
            holds_gil[:] = gil == HOLDING_GIL
            state[gil == WAITING_FOR_GIL] = GIL
        return Doing(state, os_call, on_core == 0, holds_gil)

    def _named(self, rows: Batch, totals: ApiTotals) -> Batch:
        codes, apis = self._database.texts(rows["nameId"])
        durations = durations_of(rows)
        totals.add(apis, codes, durations)
        numbers = np.array([self._numbers.setdefault(api, len(self._numbers)) for api in apis])
        return rows | {"duration": durations, "name": numbers[codes]}


def _wait(api: str) -> int:
    name = VARIANT.sub("", api[:100])
    return next((state for state, names in WAITS.items() if names.fullmatch(name)), UNKNOWN)


def _open_at(spans: Spans, times: Integers) -> Integers:
    """Return the label of the innermost span at each time, or -1."""
    return np.asarray(np.r_[spans.label, -1][spans.tree().innermost_at(times)])
