"""Ways to get between a program and its framework, without importing anything for it."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class ImportWatcher:
    """An import hook that lets the usual finders do the work."""

    is_looking = False

    def __init__(self, name: str, after: Callable[[Any], None], before: Callable[[], Any]) -> None:
        self.name, self.after, self.before = name, after, before

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.is_looking:
            return None
        self.is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_looking = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_tell(module: Any) -> None:
                self.before()
                load(module)
                vars(spec.loader).pop("exec_module", None)
                self.after(module)

            spec.loader.exec_module = load_and_tell
        return spec


def on_import(name: str, after: Callable[[Any], None], before: Callable[[], Any] = bool) -> None:
    """Give a module to `after` once the program has imported it."""
    if name in sys.modules:
        harmless(after)(sys.modules[name])
    else:
        sys.meta_path.insert(0, ImportWatcher(name, harmless(after), before))


def harmless(function: Callable[..., None]) -> Callable[..., None]:
    """Keep a function's failure from the program, which matters more than its profile."""

    def tried(*arguments: Any, **options: Any) -> None:
        try:
            function(*arguments, **options)
        except Exception as error:
            print(f"gpulab: {function.__qualname__} failed: {error!r}", file=sys.stderr)

    return tried


def is_compiling() -> bool:
    """Say whether PyTorch is tracing the caller, which must then do nothing of its own."""
    return bool(_compiler and _compiler.is_compiling())


def hooked(
    hook: Callable[..., None], function: Any, first: bool = False, always: bool = False
) -> Any:
    """Wrap `function`, so that `hook` is called with its arguments after it, or else first.

    Only a part of the compiler itself is hooked `always`.
    """

    @functools.wraps(function)
    def hooked(*arguments: Any, **options: Any) -> Any:
        if not always and is_compiling():
            return function(*arguments, **options)
        if first:
            hook(*arguments, **options)
        result = function(*arguments, **options)
        if not first:
            hook(*arguments, **options)
        return result

    return hooked


def hide_from_compiler(*functions: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling these as frames of their own. It can still inline them.

    Python calls trace functions inside compiled code too. And a wrapper of every module's call
    would give all compiled modules one cache, with one limit and one guess at dynamic shapes.
    """

    def hide(eval_frame: Any) -> None:
        for function in functions:
            eval_frame.skip_code(function.__code__)

    on_import("torch._dynamo.eval_frame", hide)


def _note_compiler(compiler: Any) -> None:
    global _compiler
    _compiler = compiler if hasattr(compiler, "is_compiling") else None


_compiler: Any = None
on_import("torch.compiler", _note_compiler)
