"""Records operators and memory from the start, in a program that dies before it has any steps."""

from __future__ import annotations

import atexit
import os

import torch

from gpulab_hook.patching import harmless
from gpulab_hook.probes import BaseProbe, live_tensors, torch_profiler


class Operators(torch_profiler.Probe):
    # Tracing the GPU would start CUDA, before the program has chosen its devices or forked.
    activities = (torch.profiler.ProfilerActivity.CPU,)


class Tensors(live_tensors.Probe):
    follows_start_up = False


class Probe(BaseProbe):
    def __post_init__(self) -> None:
        self._pid = os.getpid()
        self._parts = [kind(self.folder, self.outputs) for kind in (Operators, Tensors)]
        self._parts[0].prepare()
        atexit.register(self.stop)

    @harmless
    def stop(self) -> None:
        while self._parts and os.getpid() == self._pid:
            self._parts.pop(0).stop()
