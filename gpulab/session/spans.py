"""How the spans of one thread nest: its ranges, operators or calls."""

from array import array

import numpy as np

from gpulab.session.arrays import FOREVER, Array

MOST_DEPTH = 1000


class SpanTree:
    """Spans must come outermost first. The index -1 stands for the outside of them all.

    A span that outlasts the one around it, as NVTX's start-end ranges may, is cut short.
    """

    def __init__(self, starts: Array, ends: Array) -> None:
        parents = _enclosing(starts, ends)
        if np.any((ends > ends[parents]) & (parents >= 0)):
            parents, ends = _cut_short(starts, ends)
        self.starts, self.ends, self.parents = starts, np.r_[ends, FOREVER], np.r_[parents, -1]

    def innermost_at(self, times: Array) -> Array:
        spans = np.searchsorted(self.starts, times, side="right") - 1
        over = np.arange(len(times))
        for _ in range(MOST_DEPTH):
            over = over[self.ends[spans[over]] <= times[over]]
            if not len(over):
                break
            spans[over] = self.parents[spans[over]]
        spans[over] = -1
        return spans

    def self_times(self) -> Array:
        """Return each span's duration less those of the spans directly inside it."""
        own: Array = np.append(self.ends[:-1] - self.starts, 0)
        np.subtract.at(own, self.parents[:-1], own[:-1].copy())
        return own[:-1]


def _enclosing(starts: Array, ends: Array) -> Array:
    """Find the last span before each that is still open, for all at once.

    Each points at an earlier one. While that has ended, it takes over that one's pointer.
    """
    parents = np.arange(len(starts)) - 1
    ends = np.r_[ends, FOREVER]
    searching = np.arange(len(starts))
    while len(searching := searching[ends[parents[searching]] <= starts[searching]]):
        parents[searching] = parents[parents[searching]]
    return parents


def _cut_short(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return the parents and ends of spans that cross, where each cut bears on the later ones."""
    parents, cut = array("q"), array("q")
    enclosing: list[tuple[int, int]] = []
    parent, parent_end = -1, FOREVER + 1
    for index, (start, end) in enumerate(zip(starts.data, ends.data, strict=True)):
        while parent_end <= start:
            parent, parent_end = enclosing.pop()
        parents.append(parent)
        cut.append(end if end < parent_end else parent_end)
        if end > start:
            enclosing.append((parent, parent_end))
            parent, parent_end = index, cut[-1]
    return np.frombuffer(parents, np.int64), np.frombuffer(cut, np.int64)
