"""Starts torch.profiler as gpulab needs it, and saves its trace."""

from __future__ import annotations

import gzip
import shutil
from pathlib import Path
from typing import Any

import torch


def start(activities: Any = None) -> Any:
    profiler = torch.profiler.profile(
        activities=activities, record_shapes=True, profile_memory=True
    )
    profiler.start()
    return profiler


def save(profiler: Any, plain: Path) -> None:
    """Stop it, and write its trace to this path with .gz added."""
    profiler.stop()
    profiler.export_chrome_trace(str(plain))
    # Given a .gz name, PyTorch compresses at a level that takes eight times as long.
    with plain.open("rb") as source, gzip.open(f"{plain}.gz", "wb", compresslevel=2) as packed:
        shutil.copyfileobj(source, packed)
    plain.unlink()
