"""Runs torch.profiler over the measured steps, with a log that gives each operator its stack."""

from __future__ import annotations

import gzip
import shutil
from pathlib import Path
from typing import Any

import torch

from gpulab_hook.line_log import LineLog
from gpulab_hook.probes import BaseProbe

MOST_LINES = 5_000_000


class Probe(BaseProbe):
    activities: Any = None  # all

    def prepare(self) -> None:  # the profiler needs warming up too
        self._profiler = torch.profiler.profile(
            activities=self.activities, record_shapes=True, profile_memory=True
        )
        self._profiler.start()
        self._lines = LineLog(MOST_LINES)
        self._lines.start()

    def step(self, name: str) -> Any:
        # A built-in workload, which has `outputs`, marks its own.
        return super().step(name) if self.outputs else torch.profiler.record_function(name)

    def stop(self) -> None:
        self._lines.stop()
        self._profiler.stop()
        plain = Path(self.path("torch-trace", ".json"))
        self._profiler.export_chrome_trace(str(plain))
        # PyTorch's own compression is the slowest, and takes most of the pass.
        with plain.open("rb") as source, gzip.open(f"{plain}.gz", "wb", compresslevel=2) as packed:
            shutil.copyfileobj(source, packed)
        plain.unlink()
        self._lines.save(self.path("lines", ".json.gz"))
