"""Counts the calls of models in the measured steps, or the tokens of Hugging Face's `generate`.

What a model computes can decide how long an episode or an answer is, and so how long a step takes.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpulab_hook.patching import hide_from_compiler, hooked, is_compiling, on_import
from gpulab_hook.probes import BaseProbe, Results


class Probe(BaseProbe):
    def __post_init__(self) -> None:
        """Patch before anything is compiled, so that nothing is compiled again."""
        self._in_step, self._measured = Counter[str](), Counter[str]()
        on_import("torch", self._watch_modules)
        on_import("transformers.generation.stopping_criteria", self._watch_tokens)

    def start(self) -> None:
        self._measured.clear()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._in_step.clear()
        yield
        self._measured.update(self._in_step, steps=1)

    def stop(self) -> Results | None:
        """Prefer tokens: the calls of a `generate` that compiles its model cannot be seen."""
        calls = self._measured["tokens"] or self._measured["calls"]
        return {"calls_per_step": calls / self._measured["steps"]} if calls else None

    def _watch_modules(self, torch: Any) -> None:
        usual, thread = torch.nn.Module.__call__, threading.local()
        has_weights: dict[int, bool] = {}

        @functools.wraps(usual)
        def call(module: Any, *arguments: Any, **options: Any) -> Any:
            if is_compiling() or getattr(thread, "is_inside", False):
                return usual(module, *arguments, **options)
            if id(module) not in has_weights:
                has_weights[id(module)] = any(True for _ in module.parameters())
            self._in_step["calls"] += has_weights[id(module)]
            thread.is_inside = True
            try:
                return usual(module, *arguments, **options)
            finally:
                thread.is_inside = False

        hide_from_compiler(call)
        torch.nn.Module.__call__ = call

    def _watch_tokens(self, module: Any) -> None:
        def count(*_: Any, **_options: Any) -> None:
            self._in_step["tokens"] += 1

        criteria = module.StoppingCriteriaList
        criteria.__call__ = hooked(count, criteria.__call__)
