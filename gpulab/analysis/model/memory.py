"""The memory of tensors: its peak by category and line, its course, and how far it can grow."""

from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.sources import Sources
from gpulab.analysis.stack_meaning import Meanings
from gpulab.session.arrays import FOREVER, Array, Columns, groups
from gpulab.session.session import Session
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
        self._categorise()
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
        room = (1 - FRAGMENTED) * self.limit_bytes - (self.held(self.times) - growing)
        return max(1.0, float((room[growing > 0] / growing[growing > 0]).min()))

    def growth(self) -> Growth | None:
        """Find what stays allocated from every step, if the total rises with every step too."""
        if len(self.steps) < 3:
            return None
        edges = np.array([self.steps[0][0], *(end for _, end in self.steps)])
        rises = np.diff(held := self.held(edges))
        # On a CPU, the release of an older block may go unrecorded.
        is_more = held[-1] - (self._first_bytes or 0) >= rises.sum() / 2
        if rises.min() <= 0 or not is_more:
            return None
        blocks, stacks = self.blocks, Counter[int | None]()
        born = np.searchsorted(edges, blocks["start_ns"]) - 1
        kept = np.flatnonzero((blocks["end_ns"] > edges[-1]) & (born >= 0) & (born < len(rises)))
        for stack, places in groups(blocks["stack"][kept]):
            sizes = np.bincount(born[kept[places]], blocks["bytes"][kept[places]], len(rises))
            stacks[stack if stack >= 0 else None] = int(sizes.min())
        size = min(float(np.median(rises)), stacks.total())
        return Growth(size, +stacks, len(rises)) if size else None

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
        blocks["kind"] = kinds
        self._is_of_the_weights = is_optimizers | (blocks["is_a_weight"] > 0)


_KNOWN: WeakKeyDictionary[Session, Memory | None] = WeakKeyDictionary()


def memory_of(session: Session) -> Memory | None:
    if session not in _KNOWN:
        schema = session.pass_for("allocations")
        found = session.query(FULLEST.format(schema)) if session.is_stored("allocations") else []
        _KNOWN[session] = Memory(session, schema, **found[0]) if found else None
    return _KNOWN[session]


def peak_rows(memory: Memory) -> Columns:
    """Return the blocks of the peak, and a last one for what is not known of it."""
    alive = memory.alive()
    rows = {name: memory.blocks[name][alive] for name in ("stack", "kind", "bytes")}
    rest = {"stack": -1, "kind": OTHER, "bytes": memory.peak_bytes - rows["bytes"].sum()}
    return {name: np.r_[column, rest[name]] for name, column in rows.items()}


def _phases(meanings: Meanings, stacks: Array) -> Array:
    known, places = np.unique(stacks, return_inverse=True)
    return np.array([meanings.of(int(stack)).phase for stack in known], str)[places]
