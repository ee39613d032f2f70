"""Finds the forward operator that caused each backward one.

A forward operator records the number that its thread's next autograd node will get. Operators that
make no node share it, and so do those around the one that does: the last to start made the node.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpulab.readers.cuda import Integers
from gpulab.readers.nesting import Label, Nest
from gpulab.session.arrays import Columns, groups, only

ENGINE = "autograd::engine::evaluate_function: "
ACCUMULATE = "torch::autograd::AccumulateGrad"


class Numbered(NamedTuple):
    """A thread's nest, with what each of its spans says of autograd, or -1."""

    nest: Nest
    sequence: Integers
    forward_thread: Integers  # positive in a backward operator


def link_backward(threads: Mapping[int, Numbered], labels: Sequence[Label]) -> None:
    """Fill the `causes` of each nest."""
    if not any((thread.forward_thread > 0).any() for thread in threads.values()):
        return
    nests = [thread.nest for thread in threads.values()]
    parts = [_operators(lane, thread) for lane, thread in enumerate(threads.values())]
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    rows = only(rows, np.lexsort((rows["forward_thread"] <= 0, rows["start"], rows["sequence"])))
    backward, forward = _pairs(rows)
    links = (rows[c][of].tolist() for of in (backward, forward) for c in ("lane", "span"))
    for lane, span, its_lane, its_span in zip(*links, strict=True):
        nests[lane].causes[span] = nests[its_lane], its_span
    accumulates = np.array([label.name.removeprefix(ENGINE) == ACCUMULATE for label in labels])
    for nest, part in zip(nests, parts, strict=True):
        _inherit(nest, accumulates[nest.spans.label], part["span"][part["forward_thread"] > 0])


def _operators(lane: int, thread: Numbered) -> Columns:
    """List a thread's numbered operators, less a backward one inside the engine's own for it."""
    nest, sequence, forward_thread = thread
    spans = np.flatnonzero(sequence >= 0)
    parents = nest.tree.parents[spans]
    repeats = (parents >= 0) & (forward_thread[spans] > 0) & (sequence[parents] == sequence[spans])
    spans = spans[~(repeats & (forward_thread[parents] == forward_thread[spans]))]
    columns = {"sequence": sequence, "forward_thread": forward_thread, "start": nest.spans.start}
    return only(columns, spans) | {"span": spans, "lane": np.full(len(spans), lane)}


def _pairs(rows: Columns) -> tuple[Integers, Integers]:
    """Pair backward rows with forward ones, among rows in the order of number and time.

    Each thread counts for itself, and "Fwd thread id" is an ID that no forward operator states. It
    is taken for the thread that has most of its numbers, and of equals for the nearest in time.
    """
    is_forward = rows["forward_thread"] <= 0
    backward, forwards = np.flatnonzero(~is_forward), np.flatnonzero(is_forward)
    ids, owner = np.unique(rows["forward_thread"][backward], return_inverse=True)
    chosen, (most, nearest) = np.full(len(backward), -1), np.zeros((2, len(ids)))
    for _, places in groups(rows["lane"][forwards]):
        last = forwards[places][np.searchsorted(forwards[places], backward) - 1]
        is_found = (last < backward) & (rows["sequence"][last] == rows["sequence"][backward])
        count = np.bincount(owner, is_found)
        apart = np.bincount(owner, is_found * (rows["start"][backward] - rows["start"][last]))
        is_better = (count > most) | ((count == most) & (apart < nearest))
        most[is_better], nearest[is_better] = count[is_better], apart[is_better]
        chosen = np.where(is_better[owner], np.where(is_found, last, -1), chosen)
    return backward[chosen >= 0], chosen[chosen >= 0]


def _inherit(nest: Nest, accumulates: np.ndarray, backward: Integers) -> None:
    """Give AccumulateGrad, which has no forward, the cause of the backward operator before it."""
    spans = np.flatnonzero(accumulates)
    spans = spans[~np.r_[accumulates, False][nest.tree.parents[spans]]]
    before = np.r_[-1, backward][np.searchsorted(backward, spans)]
    for span, earlier in zip(spans.tolist(), before.tolist(), strict=True):
        if earlier in nest.causes:
            nest.causes[span] = nest.causes[earlier]
