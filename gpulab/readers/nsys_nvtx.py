"""The NVTX ranges of an nsys export. Those around a call stand in for its stack."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from gpulab.readers.cuda import Integers, coded
from gpulab.readers.nesting import ANNOTATION, Frames, Label, Nest, Spans, step_marks
from gpulab.readers.nsys_batches import distinct, pid_of, thread_span
from gpulab.readers.nsys_database import NsysExport
from gpulab.session.arrays import groups, only
from gpulab.session.tables import Batch, TableWriter

TABLE = "NVTX_EVENTS"
OPTIONAL: dict[str, int | str] = {
    "end": -1,
    "globalTid": 0,
    "domainId": 0,
    "text": "",
    "textId": -1,
}
PUSHED, STARTED, DOMAIN_CREATED = (59, 70), (60, 71), 75
# torch.autograd.profiler.emit_nvtx numbers every range, which would leave nothing to add up.
SERIAL_NUMBERS = re.compile(r", (seq|stashed seq|op_id) = \d+|, input_op_ids = .*")
# The ranges of --trace=python-gil, which cross the program's own.
GIL_RANGES = ["Holding GIL", "Waiting for GIL"]
HOLDING_GIL, WAITING_FOR_GIL = range(2)


class Ranges:
    """Fills the table `ranges`, and then knows which of them were open at any time."""

    def __init__(self, database: NsysExport, frames: Frames, tables: TableWriter) -> None:
        self._database, self._tables = database, tables
        self._name_numbers = {name: number for number, name in enumerate(GIL_RANGES)}
        self.domains = self._read_domains()
        self.threads: list[int] = []
        pushed = [
            self._write(rows) for rows in database.batches(TABLE, "start eventType", OPTIONAL)
        ]

        threads, *columns = np.concatenate([np.zeros((4, 0), np.int64), *pushed], axis=1)
        labels = [Label(ANNOTATION, name) for name in self._name_numbers]
        is_mark = step_marks(labels)
        # By global thread ID: the program's own ranges, those of the GIL, and both.
        self.nests: dict[int, Nest] = {}
        self.gil: dict[int, Spans] = {}
        self._all: dict[int, Nest] = {}
        self.stepping: set[int] = set()
        for thread, indices in groups(threads):
            spans = Spans(*columns).only(indices).outermost_first()
            self.nests[thread] = self._all[thread] = Nest(spans, labels, frames)
            if (is_gil := spans.label < len(GIL_RANGES)).any():
                self.gil[thread] = spans.only(is_gil)
                self.nests[thread] = Nest(spans.only(~is_gil), labels, frames)
            if is_mark[spans.label].any():
                self.stepping.add(thread)

    def stacks_at(self, threads: Integers, times: Integers) -> Integers:
        stacks = np.zeros(len(times), np.int64)
        for thread, indices in groups(threads) if self._all else ():
            if thread in self._all:
                stacks[indices] = self._all[thread].stacks_at(times[indices])
        return stacks

    def _write(self, rows: Batch) -> Integers:
        """Write the ranges, and return the thread, start, duration and name of those that nest."""
        rows["name"], names = self._names(rows.pop("text"), rows["textId"])
        ranges = only(rows, np.isin(rows["eventType"], PUSHED + STARTED))
        span, is_open = thread_span(ranges), ranges["end"] == -1
        domains, codes = np.unique(ranges["domainId"] << 24 | span["process"], return_inverse=True)
        columns = {
            "duration_ns": pa.array(span["duration_ns"], mask=is_open),
            "domain": coded(codes, [self.domains.get(key, "") for key in domains.tolist()]),
            "name": coded(ranges["name"], names),
        }
        self._tables.extend("ranges", span | columns)
        self.threads += distinct(ranges["globalTid"])

        numbers = [self._name_numbers.setdefault(name, len(self._name_numbers)) for name in names]
        name = np.array(numbers)[ranges["name"]]
        nesting = np.stack([ranges["globalTid"], ranges["start"], span["duration_ns"], name])
        return nesting[:, np.isin(ranges["eventType"], PUSHED) & ~is_open]

    def _names(self, texts: Any, ids: Integers) -> tuple[Integers, list[str]]:
        """Look up the names, each of which is either registered beforehand or written out."""
        codes, registered = self._database.texts(ids)
        encoded = texts.cast(pa.binary()).dictionary_encode()
        written = [text.decode(errors="replace") for text in encoded.dictionary.to_pylist()]
        codes = np.where(ids >= 0, codes, encoded.indices.to_numpy() + len(registered))
        return codes, [SERIAL_NUMBERS.sub("", name) for name in registered + written]

    def _read_domains(self) -> dict[int, str]:
        """Read the domains' names, by their number and their process."""
        created = self._database.rows(
            TABLE, "domainId", "globalTid", "text", where=f"eventType = {DOMAIN_CREATED}"
        )
        return {(number or 0) << 24 | pid_of(thread or 0): name for number, thread, name in created}
