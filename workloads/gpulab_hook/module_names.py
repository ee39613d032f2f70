"""Names modules by their paths in the model, as in `encoder.block.3.attention`."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def instances(kind: type) -> list[Any]:
    gc.unfreeze()  # or what the program froze would not be listed
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def of(called: list[Any]) -> dict[int, str]:
    """Name these modules, by ID. Where there are several models, a path begins with its class."""
    wanted = {id(module) for module in called if module is not None}
    modules = [module for module in instances(torch.nn.Module) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    roots = [root for root in modules if id(root) not in children]
    trees = [
        {id(module): (module, path) for module, path in _paths(root) if id(module) in wanted}
        for root in roots
    ]
    models = []
    for root, tree in sorted(zip(roots, trees), key=lambda pair: -len(pair[1])):
        if own := {key: found for key, found in tree.items() if key in wanted}:
            models.append((_unwrapped(root), own))
            wanted -= own.keys()
    is_one = sum(any(path for _, path in own.values()) for _, own in models) <= 1
    names, seen = {}, Counter[str]()
    for root, own in models:
        seen[kind := type(root).__name__] += 1
        model = kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"
        for key, (module, path) in own.items():
            if path:
                names[key] = ".".join(path if is_one else (model, *path))
            elif module is root:
                names[key] = model
    return names


def _paths(root: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Yield a module and all below it. One that is shared keeps the first of its paths."""
    waiting, seen = [(root, tuple[str, ...]())], set()
    while waiting:
        module, path = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module, path
            for name, child in reversed(list(module.named_children())):
                waiting.append((child, path if _wraps(module, name) else (*path, name)))


def _wraps(module: Any, child: str) -> bool:
    return child in WRAPPED or isinstance(module, WRAPPERS)


def _unwrapped(module: Any) -> Any:
    inner = (child for name, child in module.named_children() if _wraps(module, name))
    return next(map(_unwrapped, inner), module)
