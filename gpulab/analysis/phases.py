"""The phase of the step that each piece of GPU work belongs to."""

import re

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.program_kind import BACKWARD_THREADS, is_jax
from gpulab.analysis.stack_meaning import Meanings
from gpulab.session.arrays import Array, Columns, integers
from gpulab.session.session import Session

OPTIMIZER_KERNEL = re.compile(r"multi_tensor_apply|(?i:adam|sgd)")
SCALAR_BYTES = 16
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = map(
    causes.PHASES.index,
    (causes.DATA, causes.FORWARD, causes.BACKWARD, causes.OPTIMIZER, causes.OTHER),
)


class Phases:
    def __init__(self, session: Session, meanings: Meanings) -> None:
        backward = {(row["process"], row["thread"]) for row in session.query(BACKWARD_THREADS)}
        callers = [(c, meanings.of(c["stack"])) for c in session.work.callers.to_pylist()]
        by_caller = (
            causes.BACKWARD if (c["process"], c["thread"]) in backward else meaning.phase
            for c, meaning in callers
        )
        self._by_caller = np.fromiter(map(causes.PHASES.index, by_caller), np.int8)
        # XLA mixes the two halves of a gradient, so the order of its kernels tells nothing.
        self._may_be_forward = np.array([not m.cause for _, m in callers]) & (not is_jax(session))
        self._by_activity = np.full(len(session.work.activities), OTHER, np.int8)
        self._by_activity[session.work.named(OPTIMIZER_KERNEL)] = OPTIMIZER
        is_scalar = integers(session.work.activities["bytes"].combine_chunks()) <= SCALAR_BYTES
        self._by_activity[session.work.where("name", "HtoD".__eq__) & ~is_scalar] = DATA

    def of(self, work: Columns) -> Array:
        """Return places in PHASES. What its stack leaves open is forward if a backward follows."""
        phases = self._by_caller[work["caller"]]
        np.copyto(phases, self._by_activity[work["activity"]], where=phases == OTHER)
        known = np.flatnonzero((phases == BACKWARD) | (phases == OPTIMIZER) | (phases == DATA))
        if len(known):
            following = np.repeat(known, np.diff(known, prepend=-1))
            earlier = phases[: len(following)]
            is_in_step = work["step"][following] == work["step"][: len(following)]
            is_open = (earlier == OTHER) & self._may_be_forward[work["caller"][: len(following)]]
            earlier[is_open & (phases[following] == BACKWARD) & is_in_step] = FORWARD
        return np.asarray(phases)
