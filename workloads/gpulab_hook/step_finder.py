"""Chooses what to take for a step, in a program that was not written to be profiled.

torch_steps.py and jax_steps.py report what the program calls. A better source replaces a worse one
whenever it appears, so a program that evaluates first has its training measured.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path

from gpulab_hook import call_stacks
from gpulab_hook.step_counter import FOUND_WARMUP, Settings, Steps

MARKS, OPTIMIZER, GRADIENTS, GENERATE = "own marks", "optimizer steps", "gradient steps", "generate"
MODULE, COMPILED, GRAPH, JIT = "module calls", "compiled calls", "graph replays", "jit calls"
CALLS, GENERATING, TRAINING = 1, 2, 3
TRUST = {None: 0, GENERATE: GENERATING, OPTIMIZER: TRAINING, GRADIENTS: TRAINING, MARKS: 4}
# What is called this often, with no call of the chosen one, takes its place in the warm-up.
RIVAL_CALLS = 8
WAIT_FOR_TRAINING_SECONDS, WAIT_FOR_GENERATE_SECONDS = 60, 20
TRAINS = re.compile(rb"\.(backward|fit|grad)\(|\.train\(\)|\boptim\b|value_and_grad")


class Finder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.steps = Steps(settings, self._patience)
        self.expected = settings.get("source")  # what an earlier pass has settled on
        self.has_optimizer = False
        self.on_settling: Callable[[], object] = bool  # called when `is_searching` may have ended
        self._source: str | None = None
        self._chosen: Hashable = None
        self._calls: Counter[Hashable] = Counter()
        self._generate_calls = 0

    @property
    def is_searching(self) -> bool:
        """Say whether the calls of anything but the chosen one still matter."""
        best = max(TRUST.get(source, CALLS) for source in (self._source, self.expected))
        if self.expected == GENERATE and not self._source:
            return True
        return best <= CALLS and not self.steps.is_measuring

    def trust(self, source: str, chosen: Hashable = None, warmup: int | None = None) -> bool:
        """Take steps from this source if it is the best so far, and say whether they are."""
        is_better = TRUST.get(source, CALLS) > TRUST.get(self._source, CALLS)
        if is_better and (self.expected in (None, source) or source == MARKS):
            self._choose(source, chosen, warmup)
        return (source, chosen) == (self._source, self._chosen)

    def on_step(self, source: str, called: Hashable) -> None:
        """End a step and begin the next, so that each includes the wait for its data."""
        if self.trust(source, called):
            self.steps.end()
            self.steps.begin()
            self.on_settling()

    def is_chosen(self, called: Hashable) -> bool:
        return called == self._chosen

    def on_call(self, source: str, called: Hashable) -> None:
        """Count a call from outside any other. The first thing to be called twice is the step."""
        if called == self._chosen:
            self._calls.clear()
        elif self.is_searching and self.expected in (None, source):
            self._calls[called] += 1
            if self._calls[called] >= (RIVAL_CALLS if self._source else 2):
                self._choose(source, called)
        if called == self._chosen:
            self.on_step(source, called)

    def on_generate(self) -> None:
        """Take tokens for steps, until it is clear that `generate` is called again and again."""
        self._generate_calls += 1
        warmup = FOUND_WARMUP if self.settings["warmup"] is None else self.settings["warmup"]
        is_repeated = self.expected or self._generate_calls >= max(2, warmup)
        if self._source == GENERATE:
            self.on_step(GENERATE, None)
        elif is_repeated and self.trust(GENERATE, None, None if self.expected else 1):
            self.steps.begin()

    def _choose(self, source: str, chosen: Hashable, warmup: int | None = None) -> None:
        self._source, self._chosen = source, chosen
        self._calls.clear()
        is_token = self._generate_calls and source not in TRUST
        self.steps.start_over(source, source != MARKS, warmup, "tokens" if is_token else source)
        self.on_settling()

    def _patience(self) -> float:
        """Return how long to wait, with enough steps measured, for better ones."""
        trust = TRUST.get(self._source, CALLS)
        if self.expected or trust >= TRUST.get(self.settings.get("best") or OPTIMIZER, CALLS):
            return 0
        if self.has_optimizer or _mentions_training():
            return WAIT_FOR_TRAINING_SECONDS
        return WAIT_FOR_GENERATE_SECONDS if self._generate_calls and trust < GENERATING else 0


def _mentions_training() -> bool:
    for module in list(sys.modules.values()):
        with contextlib.suppress(KeyError, OSError, TypeError):
            file = vars(module)["__file__"]
            is_script = call_stacks.is_users(file) and file.endswith(".py")
            if is_script and TRAINS.search(Path(file).read_bytes()):
                return True
    return False
