"""Notes each time that a thread moves to another line or module.

A reader looks an operator's or an allocation's time up in the log, and so finds its stack. Unlike
a module hook or a dispatch mode, a trace function cannot change which kernels run.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import gzip
import json
import os
import re
import sys
import threading
import time
import weakref
from array import array
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gpulab_hook import call_stacks, module_names
from gpulab_hook.patching import hide_from_compiler

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
SKIP, PAUSE, CALLS, LINES, CONSTRUCTORS = range(5)
PAUSES = re.compile(r"^<frozen importlib|/torch/_dynamo/convert_frame\.py$")
# The parts of PyTorch that tell the phase of a step.
TELLING = re.compile(
    r"/torch/(optim/|amp/grad_scaler|autograd/graph|utils/data/data|nn/utils/clip_grad"
    r"|_dynamo/eval_frame|distributed/distributed_c10d|serialization)"
)
NOT_FOLLOWED = re.compile(r"/(torch|triton|gpulab_hook|gpulab/api)/|^<frozen")


class LineLog:
    """A stack is the number of its innermost frame. When the log is full, `on_full` is called."""

    def __init__(self, most_entries: int, on_full: Callable[[], object] = bool) -> None:
        self._most_entries, self._on_full = most_entries, on_full
        self._times, self._stacks = array("q", [0]), array("i", [0])
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._frames: list[tuple[int, Any, int]] = []  # caller, code or module, and line
        self._kinds: dict[str, int] = {}
        self._is_following = False

    def start(self, outermost: FrameType | None = None) -> None:
        if sys.gettrace():  # a debugger's, or that of a coverage tool
            return
        self._thread, self._is_following = threading.get_native_id(), True
        frames = list(call_stacks.outwards())
        for frame in reversed(frames[: frames.index(outermost) + 1] if outermost else frames):
            if _kind_of(frame.f_code.co_filename) != PAUSE:
                frame.f_trace = self._on_call(frame, "call", None)
        os.register_at_fork(after_in_child=self.stop)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
            self._times.append(time.time_ns())
            self._stacks.append(0)

    def stack_at(self, time_ns: int) -> call_stacks.Stack:
        number, stack = self._stacks[bisect.bisect(self._times, time_ns) - 1], []
        while number:
            number, code, line = self._frames[number - 1]
            if line >= 0:
                stack.append((code.co_filename, call_stacks.name_of(code), line))
        return stack[::-1]

    def places(self) -> set[tuple[str, int]]:
        return {(what.co_filename, line) for _, what, line in self._frames if line >= 0}

    def save(self, path: str, rename: Callable[[str], str] = str) -> None:
        if not self._frames:
            return
        names = module_names.of([what[0]() for _, what, line in self._frames if line < 0])
        frames = [
            (caller, rename(what.co_filename), call_stacks.name_of(what), line)
            if line >= 0
            else (caller, "", f"nn.Module: {names.get(id(what[0]()), what[1])} ({what[1]})", 0)
            for caller, what, line in self._frames
        ]
        log = {"thread": self._thread, "frames": frames}
        log |= {"times": self._times.tolist(), "stacks": self._stacks.tolist()}
        with gzip.open(path, "wt", compresslevel=1) as file:
            file.write(json.dumps(log))

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        """Enter a frame, and return what follows it from then on, if it is to be followed."""
        if not self._is_following:
            return None
        code, caller = frame.f_code, self._stacks[-1]
        if code is MODULE_CALL:
            kind, module = CALLS, frame.f_locals["self"]
            what: Any = weakref.ref(module), type(module).__name__
            self._move((caller, id(module), -id(type(module))), what)
        else:
            if (kind := self._kinds.get(code.co_filename, -1)) < 0:
                kind = self._kinds[code.co_filename] = _kind_of(code.co_filename)
            if kind == SKIP or (kind == CONSTRUCTORS and code.co_name != "__init__"):
                return None
            self._is_following = kind != PAUSE
            if self._is_following:
                self._move((caller, id(code), frame.f_lineno or 0), code)
        frame.f_trace_lines = kind == LINES
        return functools.partial(self._on_event, caller)

    def _on_event(self, caller: int, frame: FrameType, event: str, _argument: Any) -> None:
        if event == "line":
            self._move((caller, id(frame.f_code), frame.f_lineno or 0), frame.f_code)
        elif event == "return":
            self._is_following = True
            self._stacks.append(caller)
            self._times.append(time.time_ns())

    def _move(self, key: tuple[int, int, int], what: Any) -> None:
        if not (number := self._numbers.get(key)):
            self._frames.append((key[0], what, key[2]))
            number = self._numbers[key] = len(self._frames)
        self._stacks.append(number)
        self._times.append(time.time_ns())
        if len(self._times) > self._most_entries:
            self.stop()
            with contextlib.suppress(Exception):  # it would be raised at the program's own line
                self._on_full()


def _kind_of(file: str) -> int:
    if PAUSES.search(file):
        return PAUSE
    if TELLING.search(file):
        return CALLS
    if "/torch/nn/modules/" in file:  # which make parameters
        return CONSTRUCTORS
    is_standard = file.startswith(call_stacks.STANDARD_LIBRARY) and "-packages" not in file
    is_installed = not call_stacks.is_users(file)
    return SKIP if is_standard or (is_installed and NOT_FOLLOWED.search(file)) else LINES


hide_from_compiler(LineLog._on_call, LineLog._on_event, LineLog._move, LineLog.stop, _kind_of)
