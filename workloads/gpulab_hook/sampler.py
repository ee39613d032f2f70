"""Runs the native sampler of Python stacks in this process, and in each one that it forks.

A pass asks for it with GPULAB_SAMPLER: its library, the folder for its files, and the file whose
appearance begins the sampling.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import json
import os
from pathlib import Path
from typing import Any

from gpulab_hook.patching import harmless

# There may be dozens of workers, and what holds them up lasts longer.
STEPPING_INTERVAL_US, WORKER_INTERVAL_US = 1000, 4000
SETTINGS = json.loads(os.environ.get("GPULAB_SAMPLER", "{}"))


@harmless
def start(interval_us: int = WORKER_INTERVAL_US) -> None:
    if SETTINGS:
        paths = (os.fsencode(SETTINGS[name]) for name in ("folder", "gate"))
        if problem := _library().gpulab_start_sampling(*paths, interval_us):
            Path(SETTINGS["folder"], "no-samples.txt").write_bytes(problem)


def open_gate() -> None:
    if SETTINGS:
        Path(SETTINGS["gate"]).touch()


@functools.cache
def _library() -> Any:
    library = ctypes.PyDLL(SETTINGS["library"])  # which keeps the GIL
    library.gpulab_start_sampling.restype = ctypes.c_char_p
    atexit.register(library.gpulab_stop_sampling)
    os.register_at_fork(after_in_child=start)
    return library
