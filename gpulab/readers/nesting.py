"""Stacks, from how a thread's operators, ranges and Python calls nest."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from gpulab.readers.cuda import Integers
from gpulab.readers.operator_costs import Cost
from gpulab.session.arrays import run_starts
from gpulab.session.spans import MOST_DEPTH, SpanTree
from gpulab.session.step_names import ANY_MARK, NUMBER
from gpulab.session.tables import BACKWARD, MODULE_PREFIX, TableWriter

OPERATOR, ANNOTATION, PYTHON = range(3)
SOURCE_LINE = re.compile(r"(.{1,1000}?)\((\d{1,9})\): (.*)", re.DOTALL)
# What would keep equal frames apart: an object's address, and the number of a step.
INCIDENTAL = re.compile(rf" at 0x[0-9a-f]+|(?<=[Ss]tep){NUMBER}+$")
STEP_MARK = re.compile(ANY_MARK)

Place = tuple[str, str, int | None]  # a file, a function and a line


class Label(NamedTuple):
    """What the spans of one name and one set of inputs share."""

    kind: int
    name: str
    inputs: str | None = None
    call_stack: str = ""  # before PyTorch 1.12: an operator's Python frames, innermost first
    cost: Cost = Cost()


class Spans(NamedTuple):
    start: Integers
    duration: Integers
    label: Integers

    def only(self, kept: np.ndarray) -> "Spans":
        return Spans(*(column[kept] for column in self))

    def order(self) -> Integers:
        return np.lexsort((-self.duration, self.start))

    def outermost_first(self) -> "Spans":
        return self.only(self.order())

    def tree(self) -> SpanTree:
        return SpanTree(self.start, self.start + self.duration)


class Frames:
    """The table `frames`, which the processes of a session share."""

    def __init__(self, tables: TableWriter) -> None:
        self._tables = tables
        self._known: dict[tuple[int, str | Place], int] = {}
        self._depths = [0]
        self._has_source = [False]  # whether a stack has a file or a module
        self.is_backward = [False]  # whether it goes on from the forward stack that caused it

    def enter(self, caller: int, label: Label) -> int:
        if label.call_stack and not caller:
            for text in reversed(label.call_stack.strip(";").split(";")):
                caller = self._frame(caller, text)
        return self._frame(caller, label.name)

    def chain(self, caller: int, places: Iterable[Place]) -> int:
        """Enter frames, the outermost first."""
        for place in places:
            caller = self._known.get((caller, place)) or self._add(caller, place)
        return caller

    def backward_of(self, forward: int) -> int:
        """Return the frame for a forward stack's backward work, or 0 if it would tell nothing."""
        return self._frame(forward, BACKWARD) if self._has_source[forward] else 0

    def _frame(self, caller: int, text: str) -> int:
        if frame := self._known.get((caller, text)):
            return frame
        name = INCIDENTAL.sub("", text)
        match = SOURCE_LINE.fullmatch(name)
        place = (match[1], match[3], int(match[2])) if match else ("", name, None)
        frame = self._known[caller, text] = self.chain(caller, [place])
        return frame

    def _add(self, caller: int, place: Place) -> int:
        if self._depths[caller] >= MOST_DEPTH:
            return caller
        file, function, line = place
        frame = self._known[caller, place] = len(self._depths)
        self._depths.append(self._depths[caller] + 1)
        self._has_source.append(self._has_source[caller] or bool(file) or MODULE_PREFIX in function)
        self.is_backward.append(self.is_backward[caller] or function == BACKWARD)
        row = {"file": file, "function": function, "line": line or None}
        self._tables.add("frames", frame=frame, caller=caller or None, **row)
        return frame


class Log(Protocol):
    """A thread's Python stacks over time, recorded apart from its spans."""

    extent: Integers  # its first and last time

    def entries_of(self, starts: Integers, durations: Integers) -> Integers: ...
    def entries_at(self, times: Integers) -> Integers: ...
    def is_brief_at(self, times: Integers) -> Integers: ...
    def frame_of(self, entry: int) -> int: ...


class Nest:
    """One thread's spans, outermost first. Only those around a call or a sample become frames."""

    def __init__(
        self, spans: Spans, labels: Sequence[Label], frames: Frames, log: Log | None = None
    ) -> None:
        self.spans, self._labels, self._frames = spans, labels, frames
        self.tree = spans.tree()
        # For a backward operator, the forward one, whose stack takes the place of its callers.
        self.causes: dict[int, tuple[Nest, int]] = {}
        self._frame_of = np.zeros(len(self.tree.parents), np.int64)
        self._entered: dict[int, int] = {}  # by a caller and a label, as one number
        # A span's callers are those in the log, if Python has run since the span around it began.
        self.extent = log.extent if log else np.zeros(0, np.int64)
        self.log, self._entries = log, np.full(len(self.tree.parents), -1)
        if log:
            own = np.r_[log.entries_of(spans.start, spans.duration), -1]
            self._entries = np.where(own > own[self.tree.parents], own, -1)

    def stacks_at(self, times: Integers) -> Integers:
        """Return the innermost frame at each time, or 0."""
        spans = self.tree.innermost_at(times)
        self._resolve(spans[run_starts(spans)].tolist())
        stacks = self._frame_of[spans]
        if self.log:
            entries, places = np.unique(self.log.entries_at(times[spans < 0]), return_inverse=True)
            stacks[spans < 0] = np.fromiter(map(self.log.frame_of, entries), np.int64)[places]
        return stacks

    def _resolve(self, spans: list[int]) -> int:
        """Give these spans their frames, and return that of the last."""
        # Plain memory is several times faster than NumPy for one element at a time.
        parents, label_of = self.tree.parents.data, self.spans.label.data
        frame_of, causes, entered, frame = self._frame_of.data, self.causes, self._entered, 0
        for innermost in spans:
            unresolved, span = [], innermost
            while span >= 0 and not frame_of[span]:
                unresolved.append(span)
                span = parents[span]
            frame = frame_of[span]
            for span in reversed(unresolved):
                entry = self._entries[span] if self.log else -1
                if self.log and entry >= 0 and not self._frames.is_backward[frame]:
                    frame = self.log.frame_of(entry)
                if span in causes:
                    nest, forward = causes[span]
                    frame = self._frames.backward_of(nest._resolve([forward])) or frame
                if (key := frame << 32 | label_of[span]) not in entered:
                    entered[key] = self._frames.enter(frame, self._labels[label_of[span]])
                frame = frame_of[span] = entered[key]
        return frame


def step_marks(labels: Sequence[Label]) -> np.ndarray:
    """Say of each label whether it marks a step."""
    return np.array(
        [its.kind == ANNOTATION and bool(STEP_MARK.fullmatch(its.name)) for its in labels], bool
    )


def nullable(stacks: Integers) -> Any:
    return pa.array(stacks, mask=stacks == 0)
