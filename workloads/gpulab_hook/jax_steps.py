"""Tells the finder of a JAX program's calls. One that takes gradients is a training step."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

from gpulab_hook.step_finder import GRADIENTS, JIT, Finder

# What a jitted function has besides its __dict__.
METHODS = ("lower", "trace", "eval_shape", "clear_cache", "_cache_size")

called: set[str] = set()  # the names of the functions that the program has called


def attach(finder: Finder) -> None:
    jax, calls = sys.modules["jax"], Calls(finder)
    for name in ("jit", "pmap", "grad", "value_and_grad"):
        setattr(jax, name, calls.transforming(getattr(jax, name), is_gradient="grad" in name))


class Calls:
    """A cached call runs in C++, so what each transformation returns is wrapped."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._running = threading.local()
        self._training: set[object] = set()

    def transforming(self, transform: Any, is_gradient: bool) -> Any:
        @functools.wraps(transform)
        def transforming(*arguments: Any, **options: Any) -> Any:
            if not (arguments or "fun" in options):  # as a decorator with options
                return functools.partial(transforming, **options)
            function = arguments[0] if arguments else options["fun"]
            return self._watched(transform(*arguments, **options), function, is_gradient)

        return transforming

    def _watched(self, transformed: Any, function: Any, is_gradient: bool) -> Any:
        """Wrap a function, and know it by its code, since a loop may make it anew each time."""
        name = getattr(transformed, "__name__", "")
        key = name, getattr(function, "__code__", None)

        @functools.wraps(transformed)
        def watched(*arguments: Any, **options: Any) -> Any:
            outermost = getattr(self._running, "key", None)
            if is_gradient:
                self._training.add(outermost or key)
            if outermost:
                return transformed(*arguments, **options)
            called.add(name)
            if key in self._training:
                self._finder.on_step(GRADIENTS, key)
            else:
                self._finder.on_call(JIT, key)
            self._running.key = key
            try:
                return transformed(*arguments, **options)
            finally:
                self._running.key = None

        vars(watched).update(
            {n: getattr(transformed, n) for n in METHODS if hasattr(transformed, n)}
        )
        return watched
