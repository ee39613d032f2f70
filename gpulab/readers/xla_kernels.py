"""Gives XLA's kernels the stacks that the probe compiled_sources has found for them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from gpulab.session.tables import Row


class XlaKernels:
    """A fusion is known by its name, and a library's kernel by the fusions on each side of it."""

    def __init__(self, rows: Sequence[Row], number: Callable[[Any], int | None]) -> None:
        self._fusions = {row["kernel"]: number(row["stack"]) for row in rows if "kernel" in row}
        self._between = {
            (*row["between"], len(row["stacks"])): list(map(number, row["stacks"]))
            for row in rows
            if "between" in row
        }

    def __bool__(self) -> bool:
        return bool(self._fusions)

    def stacks(self, names: Sequence[str]) -> list[int]:
        """Take kernels in the order in which they ran. A stack is 0 where it is not certain."""
        stacks = [self._fusions.get(name) for name in names]
        fusions = (place for place, name in enumerate(names) if name in self._fusions)
        for before, after in pairwise(fusions):
            if calls := self._between.get((names[before], names[after], after - before - 1)):
                stacks[before + 1 : after] = calls
        return [stack or 0 for stack in stacks]
