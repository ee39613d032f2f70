"""Counts, times and marks steps, runs the probes over them, and says when there are enough."""

from __future__ import annotations

import atexit
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypedDict

from gpulab_hook import call_stacks, head_start
from gpulab_hook.gpu_clock import GpuClock, synchronize, torch_cuda, wait_for_jax
from gpulab_hook.probes import Probes
from gpulab_hook.wall_clock import now_ns

FOUND_WARMUP, OWN_WARMUP = 3, 1
STEP_MARK, WARMUP_MARK = "auto step", "auto warmup"
PROGRESS_SECONDS = 0.5
MOST_REPEATS = 10
OF_JAX = ("gradient steps", "jit calls")


class Settings(TypedDict, total=False):
    """What a pass puts in GPULAB_HOOK. A server has at most `window`."""

    folder: str
    control: str
    warmup: int | None
    outlasts_loaders: bool  # steps that live on a loader's head start do not count
    steps: int | None
    duration_seconds: int | None
    source: str | None
    best: str | None  # the best source that another session of the program has found
    probes: list[str]
    marks_steps: bool  # with NVTX, for a profiler that does not read our files
    step_name: str
    warmup_name: str
    window: str


class Steps:
    """`patience` says how long to wait for better steps, once there are enough of these."""

    def __init__(
        self, settings: Settings, patience: Callable[[], float], rename: Callable[[str], str] = str
    ) -> None:
        self.settings, self._patience, self._rename = settings, patience, rename
        self._pid = os.getpid()
        self._probes = Probes(settings["probes"], settings["folder"])
        self._open = ExitStack()
        self._told = -float("inf")
        self._attempt = -1
        self._waiting: threading.Timer | None = None
        self.start_over("", is_found=False, warmup=None, name="")
        atexit.register(self.time_the_last_steps)

    def start_over(self, source: str, is_found: bool, warmup: int | None, name: str) -> None:
        """Take steps from another source. The earlier ones serve if none of these is measured."""
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None
            self._probes = Probes(self.settings["probes"], self.settings["folder"])
        self._source, self._is_found = source, is_found
        self._attempt += 1
        users = [frame for frame in call_stacks.current() if call_stacks.is_users(frame[0])]
        place = users and f"{Path(self._rename(users[-1][0])).name}:{users[-1][2]}"
        self._name = f"{name}, at {place}" if place else name
        usual = FOUND_WARMUP if is_found else OWN_WARMUP
        self._warmup = next(n for n in (warmup, self.settings["warmup"], usual) if n is not None)
        self._measured, self._repeats = 0, 0
        self._counts_marks = False  # which of the program's own are measured is then our choice
        self._thread: int | None = None
        self._began: tuple[int, int] | None = None
        self._measuring_since: float | None = None
        self._clock: GpuClock | None = None
        self._gpu_began_ns: int | None = None

    @property
    def is_measuring(self) -> bool:
        return self._measuring_since is not None

    def skip_warmup(self) -> None:
        """Leave the warm-up to a program that marks its own."""
        self._warmup = 0

    def begin(self) -> None:
        if not self._is_ours():
            return
        if self._outlasts_loaders and not self.is_measuring:
            self._warm_up_past_loaders()
        if self._warmup <= 1 and not self._clock:
            synchronize()  # a step early, so that the queue has filled again when we measure
            self._clock = GpuClock()
            self._probes.prepare()
            atexit.register(self._stop_probes)
        if not (self._warmup or self.is_measuring):
            if self._source in OF_JAX:
                wait_for_jax()
            self._probes.start()
            self._measuring_since = time.monotonic()
        self._tell_progress()
        self._open_range(WARMUP_MARK if self._warmup else STEP_MARK)
        self._began = now_ns(), time.perf_counter_ns()
        if self._clock and torch_cuda():
            self._clock.stamp(self._note_gpu_began)

    def end(self) -> None:
        if not self._is_ours():
            return
        is_measured = self.is_measuring
        self._measured += is_measured
        if is_measured and self._outlasts_loaders:
            self._look_at_loaders()
        is_last = is_measured and self._has_enough()
        if is_last:
            wait_for_jax() if self._source in OF_JAX else synchronize()
        if self._began:
            self._record(*self._began, is_measured)
        self._open.close()
        self._warmup = max(0, self._warmup - 1)
        may_repeat = is_last and self._follows_loaders and self._repeats < MOST_REPEATS
        if may_repeat and head_start.was_used():
            self._measure_again()
        elif is_last:
            self._finish()

    @property
    def _outlasts_loaders(self) -> bool:
        return self.settings.get("outlasts_loaders", False)

    @property
    def _follows_loaders(self) -> bool:
        """Ranks must all decide alike, so they warm up for a fixed count instead."""
        return self._outlasts_loaders and _rank() is None

    def _look_at_loaders(self, is_first: bool = False) -> None:
        head_start.look(is_first)
        if not (self._is_found or self._counts_marks) and head_start.has_loaders():
            self._counts_marks = True
            self._mark("counting")  # or the tracer would end the run by its own count

    def _warm_up_past_loaders(self) -> None:
        self._look_at_loaders(is_first=not self._warmup and self._follows_loaders)
        if not (self._warmup or self._follows_loaders) and head_start.may_last():
            self._warmup = 1
            self._mark("delayed")

    def _measure_again(self) -> None:
        """Take the steps so far for a warm-up."""
        self.time_the_last_steps()
        self._repeats += 1
        self._warmup, self._measured, self._measuring_since = 1, 0, None

    def _is_ours(self) -> bool:
        """Say whether this thread's steps count. Only one's do, and never a forked worker's."""
        if self._thread is None and os.getpid() == self._pid:
            self._thread = threading.get_ident()
            self._mark("began")
            self._mark("timing")
        return self._thread == threading.get_ident() and os.getpid() == self._pid

    def _tell_progress(self) -> None:
        if time.monotonic() > self._told + PROGRESS_SECONDS:
            self._told = time.monotonic()
            total = f" of {self.settings['steps']}" if self.settings["steps"] else ""
            self._tell("warming up" if self._warmup else f"step {self._measured + 1}{total}")

    def _tell(self, line: str) -> None:
        Path(self.settings["control"], "progress").write_text(line)

    def _has_enough(self) -> bool:
        steps, seconds = self.settings["steps"], self.settings["duration_seconds"]
        elapsed = time.monotonic() - (self._measuring_since or 0)
        has_steps = steps and self._measured >= steps
        if has_steps and self._follows_loaders:
            has_steps = not self._measured % head_start.burst()
        return bool(has_steps or (seconds and elapsed >= seconds))

    def _stop_probes(self) -> None:
        try:
            if os.getpid() == self._pid and (results := self._probes.stop()):
                Path(self._path("probes", ".json")).write_text(json.dumps(results))
        except Exception as error:  # the program matters more than its probes
            print(f"gpulab: a probe failed: {error!r}", file=sys.stderr)

    def _open_range(self, name: str) -> None:
        # Start and end, not push and pop: a step does not nest with the program's own ranges.
        if self._is_found and self.settings["marks_steps"] and (cuda := torch_cuda()):
            self._open.callback(cuda.nvtx.range_end, cuda.nvtx.range_start(name))
        self._open.enter_context(self._probes.step(name))

    def _record(self, start_ns: int, counter_ns: int, is_measured: bool) -> None:
        step: dict[str, object] = {
            "name": STEP_MARK if is_measured else WARMUP_MARK,
            "start_ns": start_ns,
            "duration_ns": time.perf_counter_ns() - counter_ns,
            "source": self._source,
            "found_by": self._name,
            "attempt": self._attempt,
            "repeat": self._repeats,
            "counts_marks": self._counts_marks,
            "rank": _rank(),
            "pid": self._pid,
            "thread": threading.get_native_id(),
        }
        if self._clock and is_measured and torch_cuda():
            self._clock.stamp(lambda ended_ns: self._record_gpu_time(step, ended_ns))
            self._clock.collect()
        self._append("steps", step)

    def _note_gpu_began(self, time_ns: int) -> None:
        self._gpu_began_ns = time_ns

    def _record_gpu_time(self, step: dict[str, object], ended_ns: int) -> None:
        began_ns = self._gpu_began_ns  # None if CUDA started within this step
        time_ns = step["duration_ns"] if began_ns is None else ended_ns - began_ns
        timed = {"is_found": self._is_found, "time_ns": time_ns}
        self._append("gpu-steps", step | timed)

    def time_the_last_steps(self) -> None:
        """Wait for the steps that are still queued. A GPU that has failed is the program's news."""
        with suppress(RuntimeError):
            if self._clock and os.getpid() == self._pid:
                synchronize()
                self._clock.collect()

    def _append(self, stem: str, row: dict[str, object]) -> None:
        with Path(self._path(stem, ".jsonl")).open("a") as file:
            file.write(f"{json.dumps(row)}\n")

    def _finish(self) -> None:
        """Have the runner end the program, which must not take that for its cue to save a model."""
        self.time_the_last_steps()
        self._stop_probes()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._thread = -1
        if seconds := self._patience():
            self._tell(f"waiting up to {seconds} s, to see whether better steps follow")
            self._waiting = threading.Timer(seconds, self._mark, ["enough"])
            self._waiting.daemon = True
            self._waiting.start()
            return
        self._mark("enough")
        # Another rank may need more steps with us: by the clock, or if its loader delayed it.
        if self.settings["steps"] and not any(Path(self.settings["control"]).glob("delayed-*")):
            threading.Event().wait()

    def _path(self, stem: str, suffix: str) -> str:
        return f"{self.settings['folder']}/{stem}-{self._pid}{suffix}"

    def _mark(self, kind: str) -> None:
        Path(self.settings["control"], f"{kind}-{self._pid}").touch()


def _rank() -> object:
    distributed = sys.modules.get("torch.distributed")
    has_ranks = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if distributed and has_ranks else os.environ.get("RANK")
