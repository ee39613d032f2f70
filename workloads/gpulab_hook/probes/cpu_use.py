"""The share of the measured time that a busier host would have stretched."""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path

from gpulab_hook.probes import BaseProbe, Results


class Probe(BaseProbe):
    _began: tuple[float, float] | None = None

    def start(self) -> None:
        self._began = time.monotonic(), _on_or_awaiting_a_core()

    def stop(self) -> Results | None:
        if not self._began:
            return None
        share = (_on_or_awaiting_a_core() - self._began[1]) / (time.monotonic() - self._began[0])
        # A wait for workers or for other ranks is a wait for their CPU time.
        workers = sys.modules.get("multiprocessing")
        ranks = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)
        waits_for_others = (workers and workers.active_children()) or ranks()
        return {"cpu_share": 1 if waits_for_others else min(1, share)}


def _on_or_awaiting_a_core() -> float:
    waited_ns = 0
    with contextlib.suppress(OSError, IndexError):
        waited_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.process_time() + waited_ns / 1e9
