# What a loader's batches depend on, and whether that has changed.
import collections
import contextlib
import dis
import functools
import inspect
import io
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

import torch

MOST_PARTS, ITEMS_FOLLOWED = 300, 8
# Workers would each draw the same numbers from these, or get in each other's way.
STATEFUL = ("Random", "RandomState", "Generator", "Connection", "Cursor")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
LOADING = ("__getitem__", "__getitems__", "__call__")
BINDINGS = ("__self__", "__func__", "func", "args", "keywords")  # of methods and partials
OPEN_LIBRARIES = ("torch", "argparse", "datasets.arrow_dataset")
CONTAINERS = (list, tuple, set, dict, collections.deque)
SCALARS = (int, float, str, bytes, type(None))
Part = tuple[str, Any, Any]  # a name, and the container and key by which to look its value up


def may_be_copied(value: Any) -> bool:
    is_trained = isinstance(value, torch.nn.Parameter) and value.requires_grad
    return not (is_trained or isinstance(value, io.IOBase) or type(value).__name__ in STATEFUL)


def parts_of(loader: Any) -> list[Part]:
    """List what loading a batch may depend on, the nearest first."""
    parts: list[Part] = [(name, vars(loader), name) for name in ("dataset", "collate_fn")]
    seen = set()
    for name, holder, key in parts:
        if id(value := holder[key]) not in seen and len(parts) < MOST_PARTS:
            seen.add(id(value))
            parts += itertools.islice(inner_parts(name, value), MOST_PARTS)
    return parts


def inner_parts(name: str, value: Any) -> Iterator[Part]:
    if isinstance(value, (list, tuple, dict)):
        keys = itertools.islice(
            value if isinstance(value, dict) else range(len(value)), ITEMS_FOLLOWED
        )
        yield from ((f"{name}[{key!r}]", value, key) for key in keys)
    elif inspect.isfunction(value) and is_own(value.__module__):
        used = globals_in(value.__code__)
        yield from ((key, value.__globals__, key) for key in used if key in value.__globals__)
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is not yet set
                yield key, [cell.cell_contents], 0
    elif inspect.ismethod(value) or isinstance(value, functools.partial):
        bound = {key: getattr(value, key) for key in BINDINGS if hasattr(value, key)}
        yield from ((f"{name}.{key}", bound, key) for key in bound)
    elif has_settings(value.__class__):
        for owner in (value, *(kind for kind in type(value).__mro__ if is_own(kind.__module__))):
            attributes = getattr(owner, "__dict__", {})
            used = (key for key in attributes if key in LOADING or not key.startswith("__"))
            yield from ((f"{name}.{key}", attributes, key) for key in used)


def globals_in(code: Any) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from globals_in(inner)


def is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_pythons = module in sys.builtin_module_names or file.startswith(STANDARD_LIBRARY)
    return not (is_pythons or "-packages" in file)


@functools.cache
def has_settings(kind: Any) -> bool:
    """A library's own state, such as a tokenizer's cache, does not count."""
    is_open = is_own(kind.__module__) or kind.__module__.startswith(OPEN_LIBRARIES)
    return is_open and not issubclass(kind, torch.Tensor)


def fingerprint(part: Part, items: int) -> object:
    """Return something that changes when the part does, as far as its first items show."""
    try:
        value = part[1][part[2]]
    except LookupError:
        return LookupError
    if isinstance(value, SCALARS):
        return [value]  # in a list, NaN equals itself
    if isinstance(value, CONTAINERS):
        inner = value.values() if isinstance(value, dict) else value
        return len(value), *map(id, itertools.islice(inner, items))
    if has_settings(value.__class__):
        return id(value), len(getattr(value, "__dict__", ()))
    if torch.is_tensor(value):
        return id(value), value.is_inference() or value._version
    if type(value).__name__ == "ndarray":
        return id(value), value.flat[:items].tobytes()
    return value.cache_info() if hasattr(type(value), "cache_info") else id(value)
