"""Tells the finder of a PyTorch program's marks, optimizer steps and calls."""

from __future__ import annotations

import functools
import re
import sys
import threading
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpulab_hook import call_stacks, head_start
from gpulab_hook.call_stacks import outwards
from gpulab_hook.gpu_clock import is_capturing
from gpulab_hook.patching import harmless, hooked, is_compiling
from gpulab_hook.step_finder import COMPILED, GRAPH, MARKS, MODULE, OPTIMIZER, Finder

# Module.__call__ runs this attribute if it is set. A hook on the module itself would
# turn off fused paths, such as that of TransformerEncoderLayer.
CALL = "_compiled_call_impl"
MODULE_CALL = torch.nn.Module._call_impl.__code__
OUR_PROFILERS = ("gpulab_hook/probes/torch_profiler.py", "gpulab_hook/live_tensors.py")


class NotCopied(functools.partial[Any]):
    """Is None in a copy or a pickle of the module, also if its class has its own `__getstate__`."""

    def __reduce__(self) -> Any:
        return type(None), ()


def attach(finder: Finder) -> None:
    Marks(finder)
    Optimizers(finder)
    Calls(finder)
    head_start.watch(torch)
    note_own_profiler(Path(finder.settings["folder"], "own-profiler.txt"))


def note_own_profiler(path: Path) -> None:
    def note(*_: Any, **_options: Any) -> None:
        stack = call_stacks.current()
        own = [(file, line) for file, _, line in stack if call_stacks.is_users(file)]
        if own and not any(file.endswith(OUR_PROFILERS) for file, _, _ in stack):
            path.write_text(f"{Path(own[-1][0]).name}:{own[-1][1]}")

    profile = torch.autograd.profiler.profile
    profile._prepare_trace = hooked(harmless(note), profile._prepare_trace, first=True)


class Marks:
    def __init__(self, finder: Finder) -> None:
        self._finder, self._pushed = finder, threading.local()
        nvtx = torch.cuda.nvtx
        nvtx.range_push = hooked(self._on_push, nvtx.range_push, first=True)
        nvtx.range_pop = hooked(self._on_pop, nvtx.range_pop)

    def _is_named(self, pattern: Literal["step_name", "warmup_name"], msg: object) -> bool:
        wanted = self._finder.settings[pattern]
        return bool(re.fullmatch(wanted, str(msg), re.IGNORECASE | re.ASCII))

    def _on_push(self, msg: Any) -> None:
        stack = vars(self._pushed).setdefault("stack", [])
        is_step = self._is_named("step_name", msg) and not any(stack)
        stack.append(is_step)
        if is_step or self._is_named("warmup_name", msg):
            self._finder.trust(MARKS)
            self._finder.steps.begin() if is_step else self._finder.steps.skip_warmup()

    def _on_pop(self) -> None:
        stack = vars(self._pushed).get("stack")
        if stack and stack.pop():
            self._finder.steps.end()


class Optimizers:
    """Of several optimizers, the first to step counts."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        torch.optim.Optimizer.__init__ = hooked(self._on_new, torch.optim.Optimizer.__init__)
        register_optimizer_step_post_hook(self._on_step)
        # A scaler skips the optimizer's step if the gradients overflowed.
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        self._scaled_step = scaler.step.__code__
        scaler.step = hooked(self._on_scaled_step, scaler.step)

    def _on_new(self, *_arguments: Any, **_options: Any) -> None:
        self._finder.has_optimizer = True

    def _on_scaled_step(self, _scaler: Any, optimizer: Any, *_: Any, **_options: Any) -> None:
        self._finder.on_step(OPTIMIZER, id(optimizer))

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        """Count a step, unless another made it, as through `super().step()`, or a scaler did."""
        if is_compiling() or is_capturing():
            return
        wrapper, *callers = [frame.f_code for frame in outwards(sys._getframe(1))]
        if not any(code is wrapper or code is self._scaled_step for code in callers):
            self._finder.on_step(OPTIMIZER, id(optimizer))


class Calls:
    """Watches compiled functions, graph replays and, while the finder searches, modules."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._search: Any = None  # the handle of a global hook
        self._modules: dict[int, Any] = {}
        self._generator: type | None = None
        self._watching = self._watched(bool, MODULE, None).__code__
        finder.on_settling = self._follow_search
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        torch.compile = self._compiling(torch.compile)
        graph, module = torch.cuda.CUDAGraph, torch.nn.Module
        graph.replay = hooked(self._on_replay, graph.replay, first=True)
        for owner, copier in (
            (torch.jit._recursive, "create_script_module"),
            (module, "_replicate_for_data_parallel"),
        ):
            setattr(owner, copier, hooked(self._let_go, getattr(owner, copier), first=True))
        self._follow_search()

    def _follow_search(self, is_paused: bool = False) -> None:
        is_wanted = self._finder.is_searching and not is_paused
        if is_wanted and not self._search:
            self._search = register_module_forward_pre_hook(self._on_module)
        elif self._search and not is_wanted:
            self._search.remove()
            self._search = None

    def _watched(self, function: Any, source: str, key: Hashable, own_modules: int = 0) -> Any:
        """Wrap a function. The search pauses inside it, so that Dynamo never sees our hook."""

        @functools.wraps(function)
        def watched(*arguments: Any, **options: Any) -> Any:
            if is_compiling():
                return function(*arguments, **options)
            self._on_call(source, key, own_modules + 1)
            if not self._search:
                return function(*arguments, **options)
            self._follow_search(is_paused=True)
            try:
                return function(*arguments, **options)
            finally:
                self._follow_search()

        return watched

    def _on_call(self, source: str, key: Hashable, own_frames: int) -> bool:
        """Report a call that matters and is inside no other, and say whether this one was."""
        finder = self._finder
        if not (finder.is_chosen(key) or self._search) or is_capturing():
            return False
        codes = (frame.f_code for frame in outwards())
        if sum(code is MODULE_CALL or code is self._watching for code in codes) > own_frames:
            return False
        if not self._generator and (generator := _generating()):
            self._generator = kind = type(generator)
            kind.generate = hooked(lambda *_, **__: finder.on_generate(), kind.generate, first=True)
            finder.on_generate()
        finder.on_call(source, key)
        return True

    def _on_module(self, module: Any, _inputs: Any) -> None:
        if is_compiling() or torch.jit.is_tracing() or id(module) in self._modules:
            return
        is_candidate = "_orig_mod" not in module._modules and any(True for _ in module.parameters())
        if is_candidate and self._on_call(MODULE, id(module), own_frames=1):
            own = vars(module).get(CALL)  # as a fix sets it
            watched = NotCopied(self._watched(own or module._call_impl, MODULE, id(module)))
            self._modules[id(module)] = module, own, watched
            vars(module)[CALL] = watched

    def _on_replay(self, graph: Any) -> None:
        self._on_call(GRAPH, id(graph), own_frames=0)

    def _let_go(self, *_arguments: Any, **_options: Any) -> None:
        """Leave the modules as they were, before they are compiled or copied."""
        while self._modules:
            module, own, watched = self._modules.popitem()[1]
            if vars(module).get(CALL) is watched:
                del vars(module)[CALL]
                vars(module).update({CALL: own} if own else {})

    def _compiling(self, compile_: Any) -> Any:
        @functools.wraps(compile_)
        def compiling(model: Any = None, **options: Any) -> Any:
            compiled = compile_(model, **options)
            if model is None or compiled is model or isinstance(compiled, type) or is_compiling():
                return compiled  # as a decorator with options, it comes back here
            self._let_go()
            if isinstance(compiled, torch.nn.Module):
                compiled.forward = self._watched(compiled.forward, COMPILED, id(model), 1)
                return compiled
            owner = getattr(model, "__self__", None)
            key = id(getattr(model, "__code__", model) if owner is None else owner)
            return self._watched(compiled, COMPILED, key)

        return compiling


def _generating() -> Any:
    """Return the outermost module whose `generate` is running on this thread."""
    owners = (f.f_locals.get("self") for f in outwards() if f.f_code.co_name == "generate")
    return [None, *(owner for owner in owners if isinstance(owner, torch.nn.Module))][-1]
