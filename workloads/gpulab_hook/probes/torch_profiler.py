"""Runs torch.profiler over some steps, with a log of lines and a list of the live tensors.

GPULAB_MODEL holds its settings. With `steps`, it records only so many, and through the others just
follows the memory in use. With `from_start` it begins at once, for a program that dies early.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from gpulab_hook import live_tensors, torch_recording
from gpulab_hook.gpu_clock import synchronize
from gpulab_hook.line_log import LineLog
from gpulab_hook.patching import harmless
from gpulab_hook.probes import BaseProbe

MOST_LINES = 5_000_000
SETTINGS = json.loads(os.environ.get("GPULAB_MODEL", "{}"))


class Probe(BaseProbe):
    def __post_init__(self) -> None:
        self._pid, self._measured = os.getpid(), 0
        self._profiler: Any = None
        self._is_saved, self._later = False, list[dict[int, int]]()
        is_early = SETTINGS.get("from_start")
        self._tensors = live_tensors.Tensors(SETTINGS.get("on_cpu") and not is_early)
        self._tensors.watch_for_failure()
        if is_early:  # tracing the GPU would start CUDA, before the program has chosen its devices
            self._begin([torch.profiler.ProfilerActivity.CPU])
            atexit.register(harmless(self.stop))

    def prepare(self) -> None:  # the profiler needs warming up too
        if not self._profiler:
            self._tensors.note_first()
            self._begin(None)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        # A built-in workload, which has `outputs`, marks its own.
        with contextlib.nullcontext() if self.outputs else torch.profiler.record_function(name):
            yield
        self._measured += not name.endswith("warmup")
        if self._is_saved:
            self._later.append(live_tensors.in_use())
        elif self._measured == SETTINGS.get("steps"):
            self._lines.stop()
            synchronize()
            harmless(self._save)()

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._save()
            found = self._listed | {"later": self._later}
            Path(self.path("tensors", ".json")).write_text(json.dumps(found))

    def _begin(self, activities: Any) -> None:
        self._profiler = torch_recording.start(activities)
        self._lines = LineLog(MOST_LINES)
        self._lines.start()

    def _save(self) -> None:
        if self._is_saved:
            return
        self._is_saved = True
        self._lines.stop()
        self._lines.save(self.path("lines", ".json.gz"))
        self._listed = self._tensors.listed()
        # What a program held when it died is still held, and may leave the profiler no room.
        if [name for name in list(vars(sys)) if name.startswith("last_") and vars(sys).pop(name)]:
            gc.collect()
        torch_recording.save(self._profiler, Path(self.path("torch-trace", ".json")))
