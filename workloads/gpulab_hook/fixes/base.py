import copy
import dataclasses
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
from torch.utils._pytree import tree_map

Call = Callable[..., Any]

# For each fix, the first things that it changed, and where.
applied: dict[str, dict[object, traceback.StackSummary]] = {}
MOST_NOTES = 8
withdrawn: dict[str, str] = {}  # why a fix has left something alone after all
chosen: dict[str, object] = {}  # settings that depend on the machine or the program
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
    def changed(leaf: Any) -> Any:
        if dataclasses.is_dataclass(type(leaf)) and hasattr(leaf, "__dict__"):
            vars(leaf := copy.copy(leaf)).update(map_tensors(change, vars(leaf)))
        return change(leaf) if torch.is_tensor(leaf) else leaf

    return tree_map(changed, values)


def seldom(fix: str, function: Call, instead: Call, seconds: float = 30) -> Call:
    """Let a line call a function once, and after that only now and then, or for a new model."""
    latest: dict[tuple[str, int], float] = {}
    torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: latest.clear())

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


def on_models(fix: Callable[[Any, Call], Call]) -> None:
    """Apply a fix to each module with weights that the program calls from outside any other."""
    if not model_fixes:
        _look_for_models()
    model_fixes.append(fix)


def _look_for_models() -> None:
    from torch._dynamo.eval_frame import skip_code  # slow to import, and only these fixes need it

    usual, thread = torch.nn.Module.__call__, threading.local()
    seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call(module: Any, *arguments: Any, **options: Any) -> Any:
        is_inside = torch.compiler.is_compiling() or getattr(thread, "is_inside", False)
        return (usual if is_inside else call_outermost)(module, *arguments, **options)

    def call_outermost(module: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return usual(module, *arguments, **options)
        if id(module) not in seen and any(True for _ in module.parameters()):
            seen.update({id(part): part for part in module.modules()})
            _fix(module)
        thread.is_inside = True
        try:
            return usual(module, *arguments, **options)
        finally:
            thread.is_inside = False

    skip_code(call.__code__)  # or all compiled modules share one cache, and its limit
    torch.nn.Module.__call__ = functools.wraps(usual)(call)  # torch.compile knows it by its name


def _fix(model: Any) -> None:
    if isinstance(model, torch.nn.DataParallel):
        if len(model.device_ids) > 1:  # it calls copies of its module
            return
        model = model.module
    call = plain = model._compiled_call_impl or _weakly(model._call_impl)
    for fix in model_fixes:
        call = fix(model, call)

    def fixed(*arguments: Any, **options: Any) -> Any:
        is_special = _is_transformed() or any(map(_wants_gradient, [*arguments, *options.values()]))
        return (plain if is_special else call)(*arguments, **options)

    if call is not plain:
        model._compiled_call_impl = _NotCopied(fixed)  # Module.__call__ runs this if it is set


class _NotCopied(functools.partial[Any]):
    """Is None in a copy of the model, which would otherwise run the original's weights."""

    def __reduce__(self) -> Any:
        return type(None), ()


def _weakly(method: Call) -> Call:
    """So that `del model` frees the model at once."""
    reference: Call = weakref.WeakMethod(method)
    return lambda *arguments, **options: reference()(*arguments, **options)


def _is_transformed() -> bool:
    is_exported = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return bool(is_exported or torch._C._are_functorch_transforms_active())


def _wants_gradient(value: Any) -> bool:
    """Such an input is for a gradient penalty, and compiled code has no second derivative."""
    is_input = torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter)
    return bool(is_input and value.requires_grad and value.is_leaf)
