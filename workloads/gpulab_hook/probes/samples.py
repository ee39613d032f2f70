"""Has the Python stacks of this process and of its workers sampled, once it is nearly warm."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpulab_hook import sampler
from gpulab_hook.probes import BaseProbe

IN_A_STEP = 5  # samples, at the least
ENOUGH_US = 100_000  # of steps, after which the usual interval has given enough of them


class Probe(BaseProbe):
    _taken_us = 0

    def prepare(self) -> None:
        sampler.start(sampler.STEPPING_INTERVAL_US)
        sampler.open_gate()

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Sample more often after a quick step."""
        began = time.perf_counter_ns()
        yield
        if self._taken_us < ENOUGH_US:
            step_us = (time.perf_counter_ns() - began) // 1000
            self._taken_us += step_us
            wanted = step_us // IN_A_STEP if self._taken_us < ENOUGH_US else ENOUGH_US
            sampler.start(min(sampler.STEPPING_INTERVAL_US, wanted))
