import functools
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Call = Callable[..., Any]

# For each fix, the first things that it changed, and where.
applied: dict[str, dict[object, traceback.StackSummary]] = {}
MOST_NOTES = 8
withdrawn: dict[str, str] = {}  # why a fix has left something alone after all
# Each is given a model and the function that calls it, and returns a function to use instead.
model_fixes: list[Callable[[Any, Call], Call]] = []


def note(fix: str, changed: object = None, where: Any = None) -> None:
    notes = applied.setdefault(fix, {})
    if changed not in notes and len(notes) < MOST_NOTES:
        notes[changed] = where or traceback.extract_stack()


def withdraw(fix: str, changed: object, reason: str) -> None:
    applied.get(fix, {}).pop(changed, None)
    withdrawn[fix] = reason
    warnings.warn(f"{fix}: {reason}", stacklevel=2)


def map_tensors(change: Call, values: Any) -> Any:
    return tree_map_only(torch.Tensor, change, values)


def seldom(fix: str, function: Call, instead: Call, seconds: float = 30) -> Call:
    """Let a line call a function once, and after that only now and then."""
    latest: dict[tuple[str, int], float] = {}

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        line = caller.f_code.co_filename, caller.f_lineno
        if line in latest and time.monotonic() < latest[line] + seconds:
            note(fix, line)
            return instead()
        latest[line] = time.monotonic()
        return function(*arguments, **options)

    return call


def compile_or_not(call: Call, **settings: Any) -> Call:
    """Compile a model's call, but for inputs that want a gradient of their own.

    Those are for a gradient penalty, and compiled code cannot be differentiated twice.
    """
    compiled = torch.compile(call, **settings)
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or hooks that come later are ignored

    def compiled_or_not(*arguments: Any, **options: Any) -> Any:
        tensors = filter(torch.is_tensor, [*arguments, *options.values()])
        is_penalised = any(
            each.requires_grad and each.is_leaf and not isinstance(each, torch.nn.Parameter)
            for each in tensors
        )
        return (call if is_penalised else compiled)(*arguments, **options)

    return compiled_or_not


def on_models(fix: Callable[[Any, Call], Call]) -> None:
    """Apply a fix to each module with weights that the program calls from outside any other."""
    if not model_fixes:
        _look_for_models()
    model_fixes.append(fix)


def _look_for_models() -> None:
    usual, thread = torch.nn.Module.__call__, threading.local()
    seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call(module: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(thread, "is_inside", False):
            return usual(module, *arguments, **options)
        if id(module) not in seen and any(True for _ in module.parameters()):
            seen.update({id(part): part for part in module.modules()})
            _fix(module)
        thread.is_inside = True
        try:
            return usual(module, *arguments, **options)
        finally:
            thread.is_inside = False

    torch.nn.Module.__call__ = call


def _fix(model: Any) -> None:
    if isinstance(model, torch.nn.DataParallel):
        if len(model.device_ids) > 1:  # it calls copies of its module
            return
        model = model.module
    call = plain = model._compiled_call_impl or model._call_impl
    for fix in model_fixes:
        call = fix(model, call)

    def fixed(*arguments: Any, **options: Any) -> Any:
        is_exported = torch.jit.is_tracing() or torch.compiler.is_compiling()
        return (plain if is_exported else call)(*arguments, **options)

    if call is not plain:
        # Module.__call__ runs this if it is set. Copies and saved models leave it out.
        model._compiled_call_impl = fixed
