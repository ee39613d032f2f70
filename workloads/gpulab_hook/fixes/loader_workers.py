# loader-workers: loaders prepare batches ahead, in a worker for each spare core. A worker has only
# a copy of the dataset, so a loader that had none does without them once its dataset changes. They
# are not made persistent, since they would then miss any change between epochs.
import copy
import functools
import itertools
import multiprocessing
import operator
import os
import time
import traceback
import weakref
from typing import Any

import torch

from gpulab_hook.fixes.base import chosen, map_tensors, note, withdraw
from gpulab_hook.fixes.dataset_state import Part, fingerprint, may_be_copied, parts_of

MOST_WORKERS = 16
# What starting workers costs, and how long they may be silent beyond a hundred batches' time.
STARTING_SECONDS, SILENT_SECONDS = 0.1, 30
SMALL_BYTES = 1 << 20
# How much of a container is compared: before each batch, and around an epoch's first.
FEW_ITEMS, MANY_ITEMS = 8, 100_000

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
    workers = chosen["workers"] = min(MOST_WORKERS, max(2, share - 1))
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
        self._batch_seconds = 0.0

    def __iter__(self) -> "Prefetcher":
        return self

    def __len__(self) -> int:
        return len(self._here)

    def __next__(self) -> Any:
        if self._loader not in made_at:
            return next(self._here)
        if not self._parts:
            return self._first_batch()
        pays = self._batch_seconds * operator.length_hint(self._here, 1000) > STARTING_SECONDS
        if pays and not self._has_changed(self._state, FEW_ITEMS):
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
            if not may_be_copied(holder[key]):
                self._do_without(f"workers cannot share {name}")
        before = [fingerprint(part, MANY_ITEMS) for part in self._parts]
        began = time.monotonic()
        batch = next(self._here)
        self._batch_seconds = time.monotonic() - began
        self._has_changed(before, MANY_ITEMS)
        self._state = [fingerprint(part, FEW_ITEMS) for part in self._parts]
        return batch

    def _batch_from_a_worker(self) -> Any:
        if self._ahead is None:
            self._here._sampler_iter, indices = itertools.tee(self._here._sampler_iter)
            twin = copy.copy(self._loader)
            vars(twin)["sampler" if twin.batch_sampler is None else "batch_sampler"] = indices
            twin.num_workers, twin.prefetch_factor = self._workers, 2
            twin.timeout = SILENT_SECONDS + 100 * self._batch_seconds
            twin.generator = torch.Generator().manual_seed(self._here._base_seed)
            self._ahead = usual_batches(twin)
            note("loader-workers", id(self._loader), made_at[self._loader])
        batch = next(self._ahead)
        next(self._here._sampler_iter)
        return map_tensors(unshared_if_small, batch)

    def _has_changed(self, before: list[object], items: int) -> bool:
        for part, old in zip(self._parts, before):
            if fingerprint(part, items) != old:
                self._do_without(f"{part[0]} changes during an epoch, and each would have a copy")
                return True
        return False

    def _do_without(self, why: str) -> None:
        self._ahead = None
        if made_at.pop(self._loader, None):
            withdraw("loader-workers", id(self._loader), f"The loader gets no workers: {why}.")


def unshared_if_small(tensor: Any) -> Any:
    """Programs keep labels, and each tensor in shared memory holds a file open."""
    is_small = tensor.layout == torch.strided and tensor.nbytes < SMALL_BYTES
    return tensor.clone() if is_small and tensor.is_shared() else tensor


torch.utils.data.DataLoader.__init__ = create_and_remember
torch.utils.data.DataLoader._get_iterator = batches_from_workers
