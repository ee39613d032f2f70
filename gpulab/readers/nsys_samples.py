"""Fills `samples` from an nsys export, with the best that it holds of each thread.

A thread's time is cut into regular instants. Those near one of nsys's own samples, of Python or
else native, go to that sample. The others get the NVTX ranges and the OS call that were open.
"""

import numpy as np

from gpulab.readers.cuda import Integers, coded
from gpulab.readers.nesting import ANNOTATION, Frames, Label, nullable
from gpulab.readers.nsys_batches import ID_MASK, Sampled, known, pid_of
from gpulab.readers.nsys_callchains import CHAINS, Callchains, native_samples
from gpulab.readers.nsys_database import NsysExport
from gpulab.readers.nsys_nvtx import Ranges
from gpulab.readers.nsys_python import python_samples, python_stacks
from gpulab.readers.nsys_states import NO_SPANS, RUNNING, STATES, States
from gpulab.readers.sampling import INTERVAL_NS, Activity, instants
from gpulab.session.arrays import groups
from gpulab.session.tables import Batch, TableWriter

NO_SAMPLES = Sampled(*NO_SPANS[:2])
REACH = 8  # periods, since nsys's sampler may itself be short of a core
FURTHEST_NS = 10**9  # nsys samples at 1 Hz or more


class Samples:
    def __init__(
        self, database: NsysExport, ranges: Ranges, frames: Frames, tables: TableWriter
    ) -> None:
        self._database, self._ranges, self._frames, self._tables = database, ranges, frames, tables
        self._states = States(database, ranges, tables)
        self._chains = Callchains(database, CHAINS, frames)
        self._python = python_samples(database, ranges.domains, tables)
        self._sampled = native_samples(database, self._chains) | self._python

    def write(self, calling: dict[int, list[int]]) -> list[int]:
        """Write the table and return its threads. `calling` has times of each one's CUDA calls."""
        threads = {*calling, *self._ranges.nests, *self._states.os_calls, *self._sampled} - {0}
        activities = {thread: self._activity(thread, calling) for thread in sorted(threads)}
        written = []
        for thread, times, interval in instants(activities):
            owner = {"process": pid_of(thread), "thread": thread & ID_MASK}
            self._tables.extend("samples", owner | self._rows(thread, times, interval))
            written.append(thread)
        return written

    def _activity(self, thread: int, calling: dict[int, list[int]]) -> Activity:
        nest, calls = self._ranges.nests.get(thread), np.array(calling.get(thread, []), np.int64)
        spans = [nest.spans if nest else NO_SPANS, self._states.os_calls.get(thread, NO_SPANS)]
        sampled = self._sampled.get(thread, NO_SAMPLES).start
        return Activity(
            np.concatenate([calls, sampled, *(each.start for each in spans)]),
            np.concatenate(
                [calls, sampled + _period(sampled), *(s.start + s.duration for s in spans)]
            ),
            thread in calling or thread in self._ranges.stepping,
        )

    def _rows(self, thread: int, times: Integers, interval: int) -> Batch:
        sampled, is_python = self._sampled.get(thread, NO_SAMPLES), thread in self._python
        nearest, doing = _nearest(sampled.start, times), self._states.at(thread, times)
        if not is_python:  # native samples are of a running thread only
            nearest[doing.is_off_core | (doing.state > RUNNING)] = -1
            doing.state[nearest >= 0] = RUNNING

        # A sample's instants become one row for each state. That at its own time would mislead,
        # since nsys holds the thread up to take it.
        changes = np.diff(np.stack([nearest, doing.state, doing.holds_gil])).any(0)
        first = np.flatnonzero(np.r_[True, changes | (nearest[1:] < 0)])
        counts, nearest = np.diff(first, append=len(times)), nearest[first]
        own, starts = nearest >= 0, times[first]
        latest = times[first + counts - 1]
        starts[own] = sampled.start[nearest[own]].clip(starts[own], latest[own])

        nest, keys = self._ranges.nests.get(thread), sampled.key[nearest[own]]
        stacks = nest.stacks_at(starts) if nest else np.zeros(len(starts), np.int64)
        stacks = self._inside(stacks, np.where(own, -1, doing.os_call[first]))
        if is_python:
            found = python_stacks(self._database, keys, self._frames)
            stacks[own] = np.where(found, found, stacks[own])
        else:
            stacks[own] = self._chains.stacks(keys, stacks[own])
        return {
            "start_ns": starts,
            "duration_ns": counts * interval,
            "state": coded(doing.state[first], STATES),
            "holds_gil": known(doing.holds_gil[first]),
            "stack": nullable(stacks),
        }

    def _inside(self, stacks: Integers, os_calls: Integers) -> Integers:
        """Add the OS call, where there is one, as the innermost frame."""
        for call, places in groups(os_calls):
            if call >= 0:
                label = Label(ANNOTATION, self._states.os_names[call])
                callers, codes = np.unique(stacks[places], return_inverse=True)
                inner = [self._frames.enter(caller, label) for caller in callers.tolist()]
                stacks[places] = np.array(inner)[codes]
        return stacks


def _period(sampled: Integers) -> int:
    usual = int(np.median(np.diff(sampled))) if len(sampled) > 1 else 0
    return min(max(usual, INTERVAL_NS), FURTHEST_NS)


def _nearest(sampled: Integers, times: Integers) -> Integers:
    """Return the sample nearest to each time, or -1 if none is within reach."""
    if not len(sampled):
        return np.full(len(times), -1)
    nearest = np.searchsorted(sampled[:-1] + np.diff(sampled) // 2, times)
    return np.where(abs(sampled[nearest] - times) <= REACH * _period(sampled), nearest, -1)
