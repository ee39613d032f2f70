"""Probes measure a workload from inside. Each module here defines one, as its class `Probe`.

The harness of the built-in workloads and the step counter of users' programs both drive them.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

Results = dict[str, object]


@dataclass
class BaseProbe:
    folder: str  # the pass's, whose files come back to the session
    outputs: Callable[[], Results] | None  # a built-in workload's own way to compute them

    def __post_init__(self) -> None:
        """Do what must come before the program's own start-up."""

    def prepare(self) -> None:
        """Get ready, in the last step of the warm-up."""

    def start(self) -> None:
        """Begin to measure. It is called again if the hook finds better steps."""

    def step(self, name: str) -> AbstractContextManager[object]:
        """Surround one step."""
        return nullcontext()

    def stop(self) -> Results | None:
        """Stop measuring, and return any figures that are to be stored as JSON."""

    def path(self, stem: str, suffix: str) -> str:
        """Name a file of this process's own in the pass's folder."""
        return f"{self.folder}/{stem}-{os.getpid()}{suffix}"


class Probes:
    """Drives the named probes. They start in this order, and stop in the reverse."""

    def __init__(
        self, names: Iterable[str], folder: str, outputs: Callable[[], Results] | None = None
    ) -> None:
        modules = (importlib.import_module(f"{__name__}.{name}") for name in dict.fromkeys(names))
        self._waiting: list[BaseProbe] = [module.Probe(folder, outputs) for module in modules]
        self._prepared: list[BaseProbe] = []

    def prepare(self) -> None:
        while self._waiting:
            self._prepared.append(self._waiting.pop(0))
            self._prepared[-1].prepare()

    def start(self) -> None:
        self.prepare()
        for probe in self._prepared:
            probe.start()

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        with ExitStack() as entered:
            for probe in self._prepared:
                entered.enter_context(probe.step(name))
            yield

    def stop(self) -> Results:
        results: Results = {}
        while self._prepared:
            results |= self._prepared.pop().stop() or {}
        return results
