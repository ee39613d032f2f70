"""The memory of tensors: its peak by category and line, its course, and how far it can grow."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.sources import Sources
from gpulab.analysis.stack_meaning import Meanings
from gpulab.session.arrays import FOREVER, Array, Columns, groups
from gpulab.session.session import Session, once_per_session
from gpulab.session.tables import FAILED, Row

TITLES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "other": "other tensors",
}
CATEGORIES = list(TITLES)
PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, OTHER = range(len(CATEGORIES))
IN_MODEL = (causes.FORWARD, causes.PREFILL, causes.GENERATION)
# Near the limit, this share of memory lies in pieces too small to use.
FRAGMENTED = 0.1
FEWEST_LATER_STEPS = 6

# The device on which memory ran out or, failing that, the GPU that was fullest.
FULLEST = f"""
SELECT process, device FROM (
    SELECT process, device, allocated_bytes AS bytes, false AS has_failed FROM {{0}}.memory
    UNION ALL SELECT process, device, bytes, kind = '{FAILED}' FROM {{0}}.allocations
) SEMI JOIN {{0}}.allocations USING (process, device)
GROUP BY process, device
ORDER BY bool_or(has_failed) DESC NULLS LAST, device >= 0 DESC, max(bytes) DESC, process LIMIT 1
"""
# Autocast's copies of the weights do not grow with the batch. They have the shape of a gradient.
BLOCKS = f"""
WITH shaped AS (
    SELECT thread, start_ns, duration_ns, name, regexp_extract(inputs, '\\[[^]]+\\]') AS shape
    FROM {{0}}.operators WHERE process = {{process}}
      AND name IN ('aten::_to_copy', 'torch::autograd::AccumulateGrad')
), casts AS (
    SELECT thread, start_ns AS cast_ns, start_ns + duration_ns AS cast_end_ns FROM shaped
    WHERE name = 'aten::_to_copy' AND shape <> ''
      AND shape IN (SELECT shape FROM shaped WHERE name <> 'aten::_to_copy')
)
SELECT start_ns, coalesce(start_ns + duration_ns, {FOREVER}) AS end_ns, bytes, stack, freed_by,
       is_older::INTEGER AS is_older, list_position({CATEGORIES}, kind) - 1 AS kind,
       coalesce(start_ns <= cast_end_ns, false)::INTEGER AS is_a_weight
FROM (
    FROM {{0}}.allocations
    WHERE process = {{process}} AND device = {{device}} AND kind IS DISTINCT FROM '{FAILED}'
) AS blocks ASOF LEFT JOIN casts ON blocks.thread = casts.thread AND start_ns >= cast_ns
ORDER BY start_ns
"""
OWN = "WHERE process = {process} AND device = {device}"
TOTALS = f"SELECT start_ns, allocated_bytes, reserved_bytes FROM {{0}}.memory {OWN} ORDER BY 1"
FAILURE = f"FROM {{0}}.allocations {OWN} AND kind = '{FAILED}'"
LIMITS = f"""
SELECT coalesce(limit_bytes, total_bytes) AS limit_bytes, total_bytes, first_bytes, steps_taken
FROM (SELECT max(memory_bytes) AS total_bytes FROM {{0}}.devices {OWN})
LEFT JOIN (FROM {{0}}.allocators {OWN}) ON true
"""
LATER = f"SELECT bytes FROM {{0}}.later_memory {OWN} ORDER BY step"
RUN_PEAK = "SELECT max(peak_memory_bytes) AS bytes FROM {}.usage"
STEPS = """
SELECT start_ns, start_ns + duration_ns AS end_ns, is_warmup::INTEGER AS is_warmup FROM {0}.steps
WHERE process = {process} ORDER BY start_ns
"""


class Growth(NamedTuple):
    bytes: float  # a step
    stacks: Counter[int | None]
    steps: int  # over which it was seen


class Memory:
    """One device's blocks. Those of one time are the rows of `blocks` that are `alive` then."""

    def __init__(self, session: Session, schema: str, process: int, device: int) -> None:
        def sql(text: str) -> str:
            return text.format(schema, process=process, device=device)

        self.schema, self.process, self.device = schema, process, device
        self.sources = Sources(session, schema)
        session.query("SET asof_loop_join_threshold = 0")
        self.blocks, self._totals = session.arrays(sql(BLOCKS)), session.arrays(sql(TOTALS))
        self.failure: Row | None = next(iter(session.query(sql(FAILURE))), None)
        (limits,) = session.query(sql(LIMITS))
        self.limit_bytes: int | None = limits["limit_bytes"]
        self.total_bytes: int | None = limits["total_bytes"]
        self.steps_taken: int | None = limits["steps_taken"]
        self._first_bytes: int | None = limits["first_bytes"]
        steps = session.arrays(sql(STEPS))
        self.steps = [
            (a, b) for a, b, is_warmup in zip(*steps.values(), strict=True) if not is_warmup
        ]
        # A program of ours has died if its baseline has. In a file, no step may follow.
        if self.failure and session.manifest.workload.file:
            has_died = not (steps["start_ns"] > self.failure["start_ns"]).any()
        else:
            has_died = session.manifest.has_run_out_of_memory
        self.failure = self.failure if has_died else None
        self._categorise()
        self._later = session.arrays(sql(LATER))["bytes"]
        peaks = (session.query(RUN_PEAK.format(name))[0]["bytes"] for name in session.baselines)
        self.run_peak_bytes: int | None = (
            max(filter(None, peaks), default=None) if device >= 0 else None
        )
        if self.failure:
            self.steps = [step for step in self.steps if step[1] < self.failure["start_ns"]]
        self.times = self._moments()
        held = self.held(self.times)
        self.peak_ns = int(self.times[len(held) - 1 - np.argmax(held[::-1])])
        if self.failure:
            self.peak_ns = self.failure["start_ns"]
        self.peak_bytes = int(self.held(np.array([self.peak_ns]))[0])

    @property
    def reserved_bytes(self) -> int | None:
        reserved = self.recorded(np.array([self.peak_ns]), "reserved_bytes")[0]
        return int(reserved) if self.device >= 0 and reserved > 0 else None

    def alive(self) -> Array:
        blocks = self.blocks
        return np.asarray((blocks["start_ns"] <= self.peak_ns) & (self.peak_ns < blocks["end_ns"]))

    def by_category(self) -> dict[str, int]:
        """Split the peak. What was allocated before the recording, and is not known, is other."""
        alive = self.alive()
        sums = np.bincount(self.blocks["kind"][alive], self.blocks["bytes"][alive], len(CATEGORIES))
        sums[OTHER] += self.peak_bytes - sums.sum()
        return dict(zip(CATEGORIES, sums.astype(int).tolist(), strict=True))

    def held(self, times: Array, chosen: Array | None = None) -> Array:
        """Return the bytes of some blocks at these times, or else those of all."""
        if chosen is None:
            known = self.held(times, np.ones(len(self.blocks["bytes"]), bool))
            return np.asarray(np.maximum(known, self.recorded(times) * (self.device >= 0)))
        sizes, sums = self.blocks["bytes"][chosen], []
        for edges in (self.blocks["start_ns"][chosen], self.blocks["end_ns"][chosen]):
            order = np.argsort(edges, kind="stable")
            passed = np.searchsorted(edges[order], times, "right")
            sums.append(np.r_[0, np.cumsum(sizes[order])][passed])
        return np.asarray(sums[0] - sums[1])

    def recorded(self, times: Array, column: str = "allocated_bytes") -> Array:
        """Return the allocator's own count."""
        passed = np.searchsorted(self._totals["start_ns"], times, "right")
        return np.asarray(np.r_[0, self._totals[column]][passed])

    def largest_batch_factor(self) -> float | None:
        """Return by how much the batch could grow. What a step allocates grows with it."""
        if self.failure or self.device < 0 or not (self._first_bytes and self.limit_bytes):
            return None
        is_new = (self.blocks["kind"] >= ACTIVATIONS) & (self.blocks["is_older"] == 0)
        growing = self.held(self.times, is_new & ~self._is_of_the_weights)
        if not growing.any():
            return None
        fixed = self.held(self.times) - growing
        # The run may have needed more than these steps did, as for a prompt or a longer batch.
        unseen = max(0, (self.run_peak_bytes or 0) - self.peak_bytes)
        growing[np.argmax(growing)] += unseen
        room = (1 - FRAGMENTED) * self.limit_bytes - fixed
        return max(1.0, float((room[growing > 0] / growing[growing > 0]).min()))

    def growth(self) -> Growth | None:
        """Find memory that keeps growing, and the stacks that grew in the recorded steps."""
        if not self.steps:
            return None
        edges = np.array([self.steps[0][0], *(end for _, end in self.steps)])
        blocks, stacks = self.blocks, Counter[int | None]()
        held = [(blocks["start_ns"] <= ns) & (ns < blocks["end_ns"]) for ns in edges[[0, -1]]]
        changed = np.flatnonzero(held[0] != held[1])
        sizes = blocks["bytes"][changed] * np.where(held[1][changed], 1, -1)
        for stack, places in groups(blocks["stack"][changed]):
            stacks[stack if stack >= 0 else None] = int(sizes[places].sum())
        if len(self._later) >= FEWEST_LATER_STEPS:
            rate, steps = _rate_of_the_floor(self._later), len(self._later)
        else:
            rate, steps = self._steady_rate(edges), len(self.steps)
        # On a CPU the later steps count all of the heap, so tensors must have grown too.
        is_of_tensors = self.device >= 0 or stacks.total() >= rate / 2
        return Growth(rate, +stacks, steps) if rate > 0 and is_of_tensors else None

    def _steady_rate(self, edges: Array) -> float:
        rises = np.diff(held := self.held(edges))
        # On a CPU, the release of an older block may go unrecorded.
        is_more = held[-1] - (self._first_bytes or 0) >= rises.sum() / 2
        return float(np.median(rises)) if len(rises) >= 3 and rises.min() > 0 and is_more else 0

    def _moments(self) -> Array:
        """List the times in the measured steps at which a peak could be."""
        times = np.unique(self.blocks["start_ns"])
        inside = (
            times[(times >= self.steps[0][0]) & (times <= self.steps[-1][1])]
            if self.steps
            else times
        )
        return inside if len(inside) else times if len(times) else np.zeros(1, int)

    def _categorise(self) -> None:
        """Go by the phases that allocate and free a block, where no probe has seen what it is."""
        blocks, meanings = self.blocks, Meanings(self.sources)
        born, freed = (_phases(meanings, blocks[name]) for name in ("stack", "freed_by"))
        is_backward, is_optimizers = born == causes.BACKWARD, born == causes.OPTIMIZER
        kinds = np.select(
            [
                blocks["kind"] >= 0,
                freed == causes.BACKWARD,
                is_backward,
                np.isin(born, IN_MODEL) & (blocks["is_older"] == 0),
            ],
            [blocks["kind"], ACTIVATIONS, GRADIENTS, ACTIVATIONS],
            OTHER,
        )
        if self.failure:  # a model that was being built is gone by the time that tensors are listed
            built = {s for s in np.unique(blocks["stack"]).tolist() if self._is_in_constructor(s)}
            kinds[np.isin(blocks["stack"], list(built)) & (kinds == OTHER)] = PARAMETERS
        blocks["kind"] = kinds
        self._is_of_the_weights = is_optimizers | (blocks["is_a_weight"] > 0)

    def _is_in_constructor(self, stack: int) -> bool:
        frames = (frame for frame in self.sources.outwards(stack) if frame["file"])
        return any(
            "torch/nn/modules/" in f["file"] and f["function"].endswith("__init__") for f in frames
        )


@once_per_session
def memory_of(session: Session) -> Memory | None:
    schema = session.pass_for("allocations")
    found = session.query(FULLEST.format(schema)) if session.is_stored("allocations") else []
    return Memory(session, schema, **found[0]) if found else None


def peak_rows(memory: Memory) -> Columns:
    """Return the blocks of the peak, and a last one for what is not known of it."""
    alive = memory.alive()
    rows = {name: memory.blocks[name][alive] for name in ("stack", "kind", "bytes")}
    rest = {"stack": -1, "kind": OTHER, "bytes": memory.peak_bytes - rows["bytes"].sum()}
    return {name: np.r_[column, rest[name]] for name, column in rows.items()}


def _rate_of_the_floor(sizes: Array) -> float:
    """Return how fast the least in use rises, unless it levels off. A cycle has a level floor."""
    thirds = np.array_split(sizes, 3)
    first, last = (
        (later.min() - earlier.min()) / len(earlier)
        for earlier, later in itertools.pairwise(thirds)
    )
    end = thirds[2][-len(thirds[2]) // 4 :].min() - thirds[2].min()
    is_level = last < first / 2 or end < last * len(thirds[2]) / 4
    return 0 if first <= 0 or is_level else float(last)


def _phases(meanings: Meanings, stacks: Array) -> Array:
    known, places = np.unique(stacks, return_inverse=True)
    return np.array([meanings.of(int(stack)).phase for stack in known], str)[places]
