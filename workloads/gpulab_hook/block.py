"""Profiles a block of code in a process that goes on afterwards, such as a notebook's kernel.

It fills the folders of two passes. torch.profiler covers the first steps, or all of a block that
has none. The later steps are only timed, and are the baseline. It leaves nothing patched.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from torch.optim import optimizer as optimizers

from gpulab_hook import call_stacks, torch_recording
from gpulab_hook.gpu_clock import synchronize
from gpulab_hook.line_log import LineLog
from gpulab_hook.live_tensors import Tensors
from gpulab_hook.patching import is_compiling
from gpulab_hook.step_counter import STEP_MARK, WARMUP_MARK, Settings, Steps

WARMUP, PROFILED = 2, 3
MOST_LINES = 1_000_000


class Block:
    def __init__(self, folder: Path, caller: FrameType, rename: Callable[[str], str]) -> None:
        self._folder, self._rename = folder, rename
        self.ranges: list[dict[str, object]] = []  # the profiled steps
        self.is_cut_short = False
        self._optimizer: Any = None
        self._is_marked = False
        self._steps: Steps | None = None
        self._tensors, self._caller = Tensors(follows_start_up=False), caller
        self._hook = optimizers.register_optimizer_step_post_hook(self._after_update)
        self._start()

    def mark_step(self) -> bool:
        """End a step, and ignore optimizers from now on. Say whether that came in time."""
        is_in_time = self._is_marked or len(self.ranges) < WARMUP
        self._is_marked = True
        self._next_step()
        return is_in_time

    def stop(self) -> set[tuple[str, int]]:
        """Return the user's own lines that ran."""
        self._hook.remove()
        self._save()
        if self._steps:
            self._steps.time_the_last_steps()
        return {p for p in self._lines.places() if call_stacks.is_users(p[0])}

    def _start(self) -> None:
        self.is_cut_short = False
        self._tensors.note_first()
        self._profiler = torch_recording.start()
        self._lines = LineLog(MOST_LINES, on_full=self._cut_short)
        is_inside = self._caller in call_stacks.outwards()
        self._lines.start(self._caller if is_inside else None)
        self._began_ns = time.time_ns()

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        """Of several optimizers the first counts, and a subclass's step once."""
        if is_compiling() or self._is_marked:
            return
        self._optimizer, stepping = self._optimizer or optimizer, sys._getframe(1).f_code
        depth = sum(frame.f_code is stepping for frame in call_stacks.outwards())
        if optimizer is self._optimizer and depth == 1:
            self._next_step()

    def _next_step(self) -> None:
        if self._steps:
            self._steps.end()
            self._steps.begin()
            return
        if self.is_cut_short and not self.ranges:  # by set-up, which the steps can do without
            self._start()
        if self._profiler:
            name = WARMUP_MARK if len(self.ranges) < WARMUP else STEP_MARK
            began_ns, self._began_ns = self._began_ns, time.time_ns()
            times = {"start_ns": began_ns, "duration_ns": self._began_ns - began_ns}
            self.ranges.append({"name": name, "thread": threading.get_native_id(), **times})
            if len(self.ranges) < WARMUP + PROFILED:
                return
        self._save()
        folder = str(self._folder / "baseline")
        settings = Settings(folder=folder, control=str(self._folder), probes=[], marks_steps=False)
        settings |= {"steps": None, "duration_seconds": None, "warmup": 1}
        self._steps = Steps(settings, bool, self._rename)
        name = "calls of step()" if self._is_marked else "optimizer steps"
        self._steps.start_over(name, is_found=True, warmup=1, name=name)
        self._steps.begin()

    def _cut_short(self) -> None:
        self.is_cut_short = True
        self._save()

    def _save(self) -> None:
        profiler, self._profiler = self._profiler, None
        if not profiler:
            return
        self._lines.stop()
        folder, pid = self._folder / "torch", os.getpid()
        try:
            synchronize()
            self._lines.save(str(folder / f"lines-{pid}.json.gz"), self._rename)
            listed: dict[str, Any] = self._tensors.listed() | {"later": []}
            (folder / f"tensors-{pid}.json").write_text(json.dumps(listed))
        finally:
            torch_recording.save(profiler, folder / f"torch-trace-{pid}.json")
