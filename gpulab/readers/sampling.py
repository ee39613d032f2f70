"""When to sample threads whose activity a file records as spans of time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpulab.readers.cuda import Integers

INTERVAL_NS = 250_000
MOST_SAMPLES = 100_000  # in one file
# Dozens of threads may do nothing but wait, and must not thin out the samples of those that lead.
OTHERS_SHARE = 0.2


class Activity(NamedTuple):
    """A thread's spans, in any order. It leads if it marks steps or launches work."""

    start: Integers
    end: Integers
    leads: bool

    def periods(self) -> tuple[Integers, Integers]:
        """Return the times to sample: first to last if it leads, and else while a span is open."""
        if self.leads:
            return self.start.min(keepdims=True), self.end.max(keepdims=True)
        order = np.argsort(self.start, kind="stable")
        start, end = self.start[order], np.maximum.accumulate(self.end[order])
        is_break = start[1:] > end[:-1]
        return start[np.r_[True, is_break]], end[np.r_[is_break, True]]


def instants(
    threads: Mapping[int, Activity], most: int = MOST_SAMPLES
) -> Iterator[tuple[int, Integers, int]]:
    """Yield each thread that gets samples, with their times and the interval between them."""
    periods = {thread: its.periods() for thread, its in threads.items() if len(its.start)}
    total = {True: 0.0, False: 0.0}
    for thread, (start, end) in periods.items():
        total[threads[thread].leads] += (end - start).sum(dtype=float)
    for_others = max(1, most * OTHERS_SHARE, most - total[True] / INTERVAL_NS)
    allowed = {True: max(1, most - min(for_others, total[False] / INTERVAL_NS)), False: for_others}
    for thread, (start, end) in periods.items():
        leads = threads[thread].leads
        interval = max(INTERVAL_NS, int(total[leads] / allowed[leads]))
        first = -(-start // interval)
        counts = np.maximum(-(-end // interval) - first, 0)
        if count := counts.sum():
            ticks = np.arange(count) + np.repeat(first - (counts.cumsum() - counts), counts)
            yield thread, ticks * interval, interval
