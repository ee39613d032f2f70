"""Notes what a stack alone does not explain: collections, compiles, graph breaks, anomaly mode."""

from __future__ import annotations

import gc
import json
import sys
import threading
from pathlib import Path
from typing import Any

from gpulab_hook import call_stacks
from gpulab_hook.patching import harmless, hooked, on_import
from gpulab_hook.probes import BaseProbe
from gpulab_hook.wall_clock import now_ns

SHORTEST_COLLECTION_NS = 100_000
MOST_EVENTS = 20_000
LONGEST_DETAIL = 400
JAX_COMPILED = "/jax/core/compile/backend_compile_duration"

events: list[dict[str, object]] = []
jax_arguments: dict[str, list[str]] = {}  # of each function's latest compile


class Probe(BaseProbe):
    def prepare(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        gc.callbacks.remove(self._on_collection)
        if utils := sys.modules.get("torch._dynamo.utils"):
            _note_dynamo(utils)
        rows = "".join(f"{json.dumps(event)}\n" for event in events)
        Path(self.path("events", ".jsonl")).write_text(rows)

    def _on_collection(self, phase: str, _info: Any) -> None:
        if phase == "start":
            self._is_due = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0] > 0
            self._began_ns = now_ns()
        elif (took_ns := now_ns() - self._began_ns) > SHORTEST_COLLECTION_NS:
            _note("gc", "automatic" if self._is_due else "explicit", self._began_ns, took_ns)


def _note(kind: str, detail: object, start_ns: int, duration_ns: int, stack: Any = None) -> None:
    if len(events) < MOST_EVENTS:
        event = {"kind": kind, "detail": str(detail)[:LONGEST_DETAIL], "start_ns": start_ns}
        event |= {"duration_ns": duration_ns, "thread": threading.get_native_id()}
        events.append(event | {"stack": stack or call_stacks.current()})


@harmless
def _note_dynamo(utils: Any) -> None:
    """Copy the compiles and graph breaks that Dynamo has kept, with their reasons."""
    for done in utils.get_compilation_metrics():
        if done.co_filename and getattr(done, "start_time_us", None):
            reason = getattr(done, "recompile_reason", None) or ""
            stack = [(done.co_filename, done.co_name, done.co_firstlineno)]
            _note("compile", reason, done.start_time_us * 1000, done.duration_us * 1000, stack)
    for cut in utils.graph_break_reasons:
        _note_break(cut.reason, cut.user_stack)


def _note_break(reason: str, frames: Any) -> None:
    if stack := [(frame.filename, frame.name, frame.lineno) for frame in frames]:
        _note("graph break", reason.strip().partition("\n")[0], now_ns(), 0, stack)


def _watch_unsupported(module: Any) -> None:
    """After a break in a loop Dynamo gives up the whole function, and keeps no reason."""
    note = harmless(lambda error, *_, **__: _note_break(error.msg, error.real_stack))
    module.Unsupported.__init__ = hooked(note, module.Unsupported.__init__, always=True)


@harmless
def _on_jax_event(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
    """Note a compile, and how the call differs from the last that compiled a function so named."""
    if event != JAX_COMPILED:
        return
    callers = (frame for frame in call_stacks.outwards() if frame.f_code.co_name == "cache_miss")
    given = next((frame.f_locals for frame in callers), {})
    leaves = sys.modules["jax"].tree_util.tree_leaves([given.get("args"), given.get("kwargs")])
    now, before = list(map(_signature, leaves)), jax_arguments.get(fun_name)
    jax_arguments[fun_name], reason = now, ""
    if before is not None:
        changes = (f"{a} became {b}" for a, b in zip(before, now) if a != b)
        alike = "the arguments are as before, so it may be a new function each time"
        reason = f"in {fun_name}, {next(changes, alike)}"
    _note("compile", reason, now_ns() - round(seconds * 1e9), round(seconds * 1e9))


def _signature(argument: Any) -> str:
    if hasattr(argument, "shape") and hasattr(argument, "dtype"):
        return f"{argument.dtype}{list(argument.shape)}"
    return repr(argument) if isinstance(argument, (int, float, str)) else type(argument).__name__


def _watch_anomaly_mode(module: Any) -> None:
    def note(*_arguments: Any, **_options: Any) -> None:
        if module.torch.is_anomaly_enabled():
            _note("anomaly mode", "", now_ns(), 0)

    for kind, method in (
        (module.set_detect_anomaly, "__init__"),
        (module.detect_anomaly, "__enter__"),
    ):
        setattr(kind, method, hooked(note, getattr(kind, method)))


on_import("torch._dynamo.exc", _watch_unsupported)
on_import("torch.autograd.anomaly_mode", _watch_anomaly_mode)
on_import("jax", lambda jax: jax.monitoring.register_event_duration_secs_listener(_on_jax_event))
