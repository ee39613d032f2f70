"""What the threads of a Chrome trace were doing: regular samples, collections and compiles."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from gpulab.readers.cuda import Integers
from gpulab.readers.nesting import Label, Nest, Spans, nullable, step_marks
from gpulab.readers.sampling import Activity, instants
from gpulab.session.arrays import FOREVER
from gpulab.session.tables import Batch

EVENTS = {
    "gc": re.compile("Python GC"),
    "compile": re.compile(
        r"(_compile(\.<locals>)?(\.compile_inner)?|compile_fx\.<locals>\.bw_compiler)"
        r" \(dynamo_timed\)"
    ),
}


class Sampler:
    """Is told of each thread of one process, and then gives the rows of `samples` and `events`."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._marks = step_marks(labels)
        self._events = {
            kind: np.array([bool(pattern.fullmatch(label.name)) for label in labels], bool)
            for kind, pattern in EVENTS.items()
        }
        self._nests: dict[int, Nest] = {}
        self._activities: dict[int, Activity] = {}
        self._longest_steps: dict[int, int] = {}
        self._found: list[tuple[int, str, Spans]] = []

    def add(self, thread: int, spans: Spans, nest: Nest, call_starts: Integers) -> None:
        busy = np.r_[call_starts, nest.extent]
        leads = bool(len(busy) or self._marks[spans.label].any())
        self._longest_steps[thread] = (
            spans.duration[self._marks[spans.label]].max(initial=0) or FOREVER
        )
        if leads:
            start = np.r_[spans.start[:1], busy]
            end = np.r_[spans.start + spans.duration, busy]
            activity = Activity(start.min(keepdims=True), end.max(keepdims=True), leads)
        else:
            activity = Activity(nest.tree.starts, nest.tree.ends[:-1], leads)
        self._nests[thread], self._activities[thread] = nest, activity
        for kind, is_one in self._events.items():
            if is_one.any():
                found = spans.only(is_one[spans.label])
                self._found.append((thread, kind, found.only(found.tree().parents[:-1] < 0)))

    def samples(self, most: int) -> Iterator[Batch]:
        for thread, times, interval in instants(self._activities, most):
            nest = self._nests[thread]
            # A span that outlasts a step, with nothing inside it, does not say what the step did.
            innermost_ns = np.r_[nest.spans.duration, 0][nest.tree.innermost_at(times)]
            stacks = nest.stacks_at(times) * (innermost_ns <= self._longest_steps[thread])
            rows = {"thread": thread, "start_ns": times, "duration_ns": interval}
            in_python = {"holds_gil": nest.log.is_brief_at(times)} if nest.log else {}
            yield rows | in_python | {"stack": nullable(stacks)}

    def events(self) -> Iterator[Batch]:
        for thread, kind, spans in self._found:
            stacks = nullable(self._nests[thread].stacks_at(spans.start - 1))  # around it
            times = {"start_ns": spans.start, "duration_ns": spans.duration}
            yield times | {"thread": thread, "kind": pa.repeat(kind, len(stacks)), "stack": stacks}
