"""What the thread that takes a process's steps was doing at any time.

Events and slow driver calls are known exactly, and the rest from samples. Where that thread waits
for another, such as a loader's worker or the holder of the GIL, the other's line is the answer.
"""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.causes import Charge
from gpulab.analysis.computing_lines import computing_lines, line_of
from gpulab.analysis.sources import Sources
from gpulab.analysis.stack_meaning import Meaning, Meanings
from gpulab.session.arrays import Array, Columns, groups, intersect, only, union
from gpulab.session.session import Session
from gpulab.session.step_names import ANY_MARK

Choice = Callable[[Charge], Charge | None]

STATES = ["", "running", "core", "gil", "sleep", "io", "blocked"]
ACTIVE = ("running", "core", "gil")
BY_STATE = {"core": causes.CORES, "sleep": causes.SLEEP, "io": causes.IO, "blocked": causes.WAITING}
LOGGED = "logged"  # a charge's detail: quick lines of Python, which the log of lines stretches
SHORTEST_CALL_NS = 20_000
# A worker is sampled less often than the thread that waits for it.
NEAR_NS = 10_000_000

SAMPLES = f"""
SELECT process, thread, start_ns, duration_ns, stack, coalesce(holds_gil, false) AS holds_gil,
       coalesce(list_position({STATES}, state), 1) - 1 AS state
FROM {{0}}.samples WHERE process = {{1}} OR process IN (
    SELECT others.process FROM {{0}}.processes AS others, {{0}}.processes AS own
    WHERE own.process = {{1}} AND others.rank IS NOT DISTINCT FROM own.rank
      AND others.process NOT IN (
          SELECT process FROM {{0}}.steps UNION SELECT process FROM activities
      )
)
ORDER BY start_ns
"""
LEAD = """
SELECT thread FROM (SELECT DISTINCT process, thread FROM {0}.samples WHERE process = {1})
LEFT JOIN (SELECT process, thread, count(*) AS steps FROM {0}.steps GROUP BY ALL)
    USING (process, thread)
LEFT JOIN (SELECT process, thread, sum(count) AS launches FROM measured_totals GROUP BY ALL)
    USING (process, thread)
ORDER BY steps DESC NULLS LAST, launches DESC NULLS LAST, thread LIMIT 1
"""
# A collection stops every thread. A call stops only its own, which matters if that one launches.
EXACT = f"""
SELECT start_ns, start_ns + duration_ns AS end_ns, stack, kind, detail FROM (
    SELECT start_ns, duration_ns, stack, kind, detail FROM {{0}}.events
    WHERE process = {{1}} AND kind = 'gc'
    UNION ALL
    SELECT start_ns, duration_ns, stack, kind, api FROM (
        FROM {{0}}.calls
        WHERE process = {{1}} AND kind IN ('memory', 'load') AND duration_ns >= {SHORTEST_CALL_NS}
    ) SEMI JOIN measured_kernels USING (process, thread)
) ORDER BY start_ns, duration_ns DESC
"""
EXACT_CAUSES = {"gc": causes.GC, "memory": causes.ALLOCATION, "load": causes.LOADING}
WAITS_FOR_GPU = """
SELECT start_ns, start_ns + duration_ns AS end_ns FROM {0}.calls
WHERE process = {1} AND thread = {2} AND kind = 'sync'
"""
ANOMALY_MODE = "SELECT stack FROM {0}.events WHERE process = {1} AND kind = 'anomaly mode'"


class CpuActivity:
    """A process's activity. `pieces` are spans of time, in order and apart, with an `occasion`."""

    def __init__(self, session: Session, sources: Sources, schema: str, process: int) -> None:
        self.meanings, self._has_gpu = Meanings(sources), bool(session.work.lanes)
        self._sources, self._has_line_log = sources, schema == "torch"
        self._computing = computing_lines(session)
        self._has_ranks = bool(session.query(f"FROM {schema}.processes WHERE rank > 0 LIMIT 1"))
        self.anomaly_mode = session.query(ANOMALY_MODE.format(schema, process))[-1:]
        self._events = session.query(EXACT.format(schema, process))
        starts, ends = (np.array([e[k] for e in self._events], int) for k in ("start_ns", "end_ns"))
        starts[1:] = np.maximum(starts[1:], np.maximum.accumulate(ends)[:-1])
        spans = {"start_ns": starts, "end_ns": ends, "event": np.arange(len(ends))}
        self._exact = only(spans, ends > starts)
        self._charges: list[Charge] = []
        self._own = {name: np.zeros(0, int) for name in ("start_ns", "duration_ns", "charge")}
        self.is_sampled = False  # by a profiler that knows a thread's state
        has_samples = session.is_stored("samples", schema)
        for row in session.query(LEAD.format(schema, process)) if has_samples else ():
            samples = session.arrays(SAMPLES.format(schema, process))
            is_own = (samples["process"] == process) & (samples["thread"] == row["thread"])
            own, others = only(samples, is_own), only(samples, ~is_own)
            waits = session.arrays(WAITS_FOR_GPU.format(schema, process, row["thread"]))
            is_known = union(self._exact, waits).overlap(own["start_ns"], own["start_ns"] + 1) > 0
            self._own = self._explained(only(own, ~is_known), others, process)
            self.is_sampled = bool((own["state"] > 0).any())

    def take_events(self, pieces: Columns, charges: Counter[Charge]) -> Columns:
        """Charge the parts of these pieces that an event or a call covers. Return the others."""
        if not len(self._exact["event"]):
            return pieces
        covered = intersect(pieces, self._exact)
        columns = covered["end_ns"] - covered["start_ns"], covered["occasion"], covered["other"]
        for ns, occasion, other in zip(*(column.tolist() for column in columns), strict=True):
            event = self._events[self._exact["event"][other]]
            cause, phase = EXACT_CAUSES[event["kind"]], self.meanings.of(event["stack"]).phase
            charges[Charge(cause, event["stack"], phase, occasion, event["detail"] or "")] += ns
        return intersect(pieces, union(self._exact).outside())

    def take_samples(
        self,
        pieces: Columns,
        amounts: Array,
        charges: Counter[Charge],
        choose: Choice = lambda charge: charge,
        others_are_taken: bool = False,
    ) -> Array:
        """Share each piece's amount among its samples, and return how much of it was charged.

        Pieces that are too short to be sure of a sample are shared out as one. A sample that is not
        chosen keeps its share, unless `others_are_taken` already.
        """
        own, chosen = self._own, [*map(choose, self._charges), None]
        if not (len(amounts) and len(own["charge"])):
            return np.zeros(len(amounts))
        if others_are_taken:
            own = only(own, np.array([*map(bool, chosen[:-1]), True])[own["charge"]])
        piece = np.searchsorted(pieces["start_ns"], own["start_ns"], "right") - 1
        own = only(
            own | {"piece": piece}, (piece >= 0) & (own["start_ns"] < pieces["end_ns"][piece])
        )
        is_short = pieces["end_ns"] - pieces["start_ns"] < 2 * np.median(self._own["duration_ns"])
        pools = np.where(is_short, len(amounts), np.arange(len(amounts)))
        pool, size = pools[own["piece"]], len(amounts) + 1
        weights = own["duration_ns"] / np.bincount(pool, own["duration_ns"], size).clip(1)[pool]
        times = weights * np.bincount(pools, amounts, size)[pool]
        shares = np.zeros(size)
        for number, places in groups(own["charge"]):
            if charge := chosen[number]:
                np.add.at(shares, pool[places], weights[places])
                for occasion, its in groups(pieces["occasion"][own["piece"][places]]):
                    charges[charge._replace(occasion=occasion)] += round(times[places[its]].sum())
        return np.asarray(amounts * shares[pools])

    def _explained(self, own: Columns, others: Columns, process: int) -> Columns:
        """Give each of the thread's samples the number of its charge, or -1 if it shows nothing."""
        own["charge"] = np.full(len(own["stack"]), -1)
        helpers = _Helpers(only(others, others["stack"] >= 0), self.meanings, process)
        for places in _alike(own):
            stack, state, holds_gil = _kind_of(own, places[0])
            if stack < 0 or (not state and self._is_a_step_mark(stack)):
                continue
            meaning = self.meanings.of(stack)
            nearest = helpers.nearest(meaning, state, own["start_ns"][places])
            own["charge"][places] = self._number(self._charge(stack, state, holds_gil))
            places, nearest = places[nearest["is_near"]], only(nearest, nearest["is_near"])
            for its in _alike(nearest):
                charge = self._charge(*_kind_of(nearest, its[0]))
                if state == "gil" or meaning.phase == causes.DATA or meaning.cause:
                    cause = causes.GIL if state == "gil" else meaning.cause or causes.DATA
                    charge = charge._replace(cause=cause)
                phase = charge.phase if charge.phase == causes.DATA else meaning.phase
                detail = f"{charge.detail} elsewhere"
                own["charge"][places[its]] = self._number(
                    charge._replace(phase=phase, detail=detail)
                )
        return own

    def _is_a_step_mark(self, stack: int) -> bool:
        frame = self._sources.frames[stack]
        return not frame["file"] and bool(re.fullmatch(ANY_MARK, frame["function"] or ""))

    def _number(self, charge: Charge) -> int:
        self._charges.append(charge)
        return len(self._charges) - 1

    def _charge(self, stack: int, state: str, holds_gil: bool) -> Charge:
        meaning = self.meanings.of(stack)
        cause, at = meaning.cause, stack
        checks_gradients = meaning.phase == causes.BACKWARD and self._has_gpu
        if self.anomaly_mode and (meaning.looks_at_stack or checks_gradients):
            cause, at = causes.ANOMALY, self.anomaly_mode[0]["stack"]
        elif cause == causes.COMPILE:  # the call, and not the function that is being traced
            at = meaning.began_at or stack
        elif meaning.phase == causes.DATA:
            cause = causes.DATA
        elif not cause:
            cause = self._general_cause(meaning, state, holds_gil)
            may_compute = cause == causes.CPU and self._computing
            if may_compute and line_of(self._sources, stack) in self._computing:
                cause = causes.COMPUTE
        logged = LOGGED if holds_gil and self._has_line_log else ""
        return Charge(cause, at, meaning.phase, detail=state or logged)

    def _general_cause(self, meaning: Meaning, state: str, holds_gil: bool) -> str:
        # A framework's own threads do its work, and its operators let go of the GIL.
        is_in_model = meaning.phase != causes.OTHER and state != "" and not holds_gil
        if state in ("", "running", "blocked") and (meaning.computes or is_in_model):
            if state == "blocked" and self._has_ranks and not self._has_gpu:
                return causes.COMMUNICATION  # gloo's threads do it
            return causes.CPU if self._has_gpu else causes.COMPUTE
        return causes.GIL if state == "gil" else BY_STATE.get(state, causes.CPU)


class _Helpers:
    """The samples of other threads and of workers, by whom they could be keeping waiting."""

    def __init__(self, samples: Columns, meanings: Meanings, process: int) -> None:
        works, loads = np.zeros((2, len(samples["stack"])), bool)
        for places in _alike(samples):
            stack, state, _ = _kind_of(samples, places[0])
            meaning = meanings.of(stack)
            works[places] = state in ACTIVE or not meaning.waits_for_another
            loads[places] = meaning.phase == causes.DATA
        is_active = np.isin(samples["state"], [0, *map(STATES.index, ACTIVE)])
        is_here = samples["process"] == process
        self._holders = only(samples, is_here & (samples["holds_gil"] > 0))
        self._loaders = [only(samples, works & loads & where) for where in (~is_here, is_here)]
        self._active = only(samples, works & is_active)
        self._threads = only(samples, works & is_active & is_here & ~loads)
        # A thread that never wakes, or only to say that it lives, keeps nobody waiting.
        self._blocked = only(samples, works & np.isin(samples["thread"], _waking(samples)))

    def nearest(self, meaning: Meaning, state: str, times: Array) -> Columns:
        """Return for each time a sample of what the thread waited for, if one `is_near`."""
        candidates, reach = [], NEAR_NS
        if state == "gil":
            candidates = [self._holders]
        elif state not in ACTIVE and meaning.waits_for_another:
            candidates = self._loaders * (meaning.phase == causes.DATA)
            candidates += [self._active, self._blocked]
        elif state not in ACTIVE and meaning.phase == causes.BACKWARD:  # autograd's thread
            candidates, reach = [self._threads], 0
        found = {name: np.zeros(len(times), int) for name in self._holders}
        found["is_near"] = np.zeros(len(times), bool)
        for samples in filter(lambda samples: len(samples["stack"]), candidates):
            when = samples["start_ns"]
            place = np.searchsorted(when[:-1] + np.diff(when) // 2, times)
            is_new = (abs(when[place] - times) <= reach) & ~found["is_near"]
            for name, column in samples.items():
                found[name][is_new] = column[place[is_new]]
            found["is_near"] |= is_new
        return found


def _waking(samples: Columns) -> list[int]:
    """List the threads that were seen in more than one stack or state."""
    kinds = samples["stack"] * len(STATES) + samples["state"]
    return [thread for thread, own in groups(samples["thread"]) if np.ptp(kinds[own])]


def _alike(samples: Columns) -> list[Array]:
    kinds = (samples["stack"] * len(STATES) + samples["state"]) * 2 + samples["holds_gil"]
    return [places for _, places in groups(kinds)]


def _kind_of(samples: Columns, place: int) -> tuple[int, str, bool]:
    stack, state, holds_gil = (samples[name][place] for name in ("stack", "state", "holds_gil"))
    return int(stack), STATES[state], bool(holds_gil)
