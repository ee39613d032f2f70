# loader-workers: loaders prepare batches ahead, in a worker for each spare core. A worker has only
# a copy of the dataset, so a loader that had none does without them once its dataset changes. They
# are not made persistent, since they would then miss any change between epochs.
import collections
import copy
import dis
import functools
import inspect
import io
import itertools
import multiprocessing
import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpulab_hook.fixes.base import note, withdraw

MOST_WORKERS = 16
MOST_PARTS, FEW_ITEMS, MANY_ITEMS = 300, 8, 100_000
# Workers would each draw the same numbers from these, or get in each other's way.
NOT_TO_BE_COPIED = ("Random", "RandomState", "Generator", "Connection", "Cursor")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
LOADING = ("__getitem__", "__getitems__", "__call__")
CONTAINERS = (list, tuple, set, dict, collections.deque)
SCALARS = (int, float, str, bytes, type(None))
Part = tuple[str, Any, Any]  # a name, and the container and key by which to look its value up

create_loader = torch.utils.data.DataLoader.__init__
usual_batches = torch.utils.data.DataLoader._get_iterator
# The loaders that may get workers, and where each was made.
made_at: weakref.WeakKeyDictionary[Any, traceback.StackSummary] = weakref.WeakKeyDictionary()


@functools.wraps(create_loader)
def create_and_remember(loader: Any, *arguments: Any, **options: Any) -> None:
    create_loader(loader, *arguments, **options)
    # Each worker would go through the whole of an iterable dataset.
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        made_at[loader] = traceback.extract_stack()


def batches_from_workers(loader: Any) -> Any:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    workers = min(MOST_WORKERS, max(2, share - 1))
    if loader in made_at and not loader.num_workers:
        return Prefetcher(loader, workers)
    if loader in made_at and loader.num_workers < workers:
        note("loader-workers", id(loader), made_at[loader])
        loader.num_workers = workers
    return usual_batches(loader)


class Prefetcher:
    """One epoch. Its first batch is loaded here, which shows whether loading changes anything."""

    def __init__(self, loader: Any, workers: int) -> None:
        self._loader, self._workers, self._here = loader, workers, usual_batches(loader)
        self._ahead: Any = None
        self._parts: list[Part] = []
        self._state: list[object] = []

    def __iter__(self) -> "Prefetcher":
        return self

    def __len__(self) -> int:
        return len(self._here)

    def __next__(self) -> Any:
        if self._loader not in made_at:
            return next(self._here)
        if not self._parts:
            return self._first_batch()
        if not self._has_changed(self._state, FEW_ITEMS):
            try:
                return self._batch_from_a_worker()
            except StopIteration:
                raise
            except Exception as error:  # if the dataset is at fault, it fails here too
                if getattr(multiprocessing.current_process(), "_inheriting", False):
                    raise  # this is a new worker, which runs a script that has no main guard
                self._do_without(f"a worker failed with {type(error).__name__}")
        return next(self._here)

    def _first_batch(self) -> Any:
        self._parts = parts_of(self._loader)
        for name, holder, key in self._parts:
            if isinstance(holder[key], io.IOBase) or type(holder[key]).__name__ in NOT_TO_BE_COPIED:
                self._do_without(f"workers cannot share {name}")
        before = [fingerprint(part, MANY_ITEMS) for part in self._parts]
        batch = next(self._here)
        self._has_changed(before, MANY_ITEMS)
        self._state = [fingerprint(part, FEW_ITEMS) for part in self._parts]
        return batch

    def _batch_from_a_worker(self) -> Any:
        if self._ahead is None:
            self._here._sampler_iter, indices = itertools.tee(self._here._sampler_iter)
            twin = copy.copy(self._loader)
            vars(twin)["sampler" if twin.batch_sampler is None else "batch_sampler"] = indices
            twin.num_workers, twin.prefetch_factor = self._workers, 2
            twin.generator = torch.Generator().manual_seed(self._here._base_seed)
            self._ahead = usual_batches(twin)
            note("loader-workers", id(self._loader), made_at[self._loader])
        batch = next(self._ahead)
        next(self._here._sampler_iter)
        return batch

    def _has_changed(self, before: list[object], items: int) -> bool:
        changed = [
            part[0] for part, old in zip(self._parts, before) if fingerprint(part, items) != old
        ]
        if changed:
            self._do_without(
                f"{changed[0]} changes during an epoch, and each would have only a copy"
            )
        return bool(changed)

    def _do_without(self, why: str) -> None:
        self._ahead = None
        if made_at.pop(self._loader, None):
            withdraw("loader-workers", id(self._loader), f"The loader gets no workers: {why}.")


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
        keys = itertools.islice(value if isinstance(value, dict) else range(len(value)), FEW_ITEMS)
        yield from ((f"{name}[{key!r}]", value, key) for key in keys)
    elif inspect.isfunction(value) and is_own(value.__module__):
        used = (op.argval for op in dis.get_instructions(value) if op.opname == "LOAD_GLOBAL")
        yield from ((key, value.__globals__, key) for key in used if key in value.__globals__)
    elif has_settings(value.__class__):
        for owner in (value, *(kind for kind in type(value).__mro__ if is_own(kind.__module__))):
            attributes = getattr(owner, "__dict__", {})
            used = (key for key in attributes if key in LOADING or not key.startswith("__"))
            yield from ((f"{name}.{key}", attributes, key) for key in used)


def is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_pythons = module in sys.builtin_module_names or file.startswith(STANDARD_LIBRARY)
    return not (is_pythons or "-packages" in file)


@functools.cache
def has_settings(kind: Any) -> bool:
    """A library's own state, such as a tokenizer's cache, does not count."""
    is_open = is_own(kind.__module__) or kind.__module__.startswith(("torch", "argparse"))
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


torch.utils.data.DataLoader.__init__ = create_and_remember
torch.utils.data.DataLoader._get_iterator = batches_from_workers
