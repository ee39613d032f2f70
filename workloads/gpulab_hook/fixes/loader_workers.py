# loader-workers: loaders prepare batches ahead, in a worker for each spare core. Workers are not
# made persistent, since they would then miss any change to the dataset between epochs.
import functools
import inspect
import os
from typing import Any

import torch

from gpulab_hook.fixes.base import note

MOST_WORKERS = 16
create_loader = torch.utils.data.DataLoader.__init__


@functools.wraps(create_loader)
def create_with_workers(*arguments: Any, **options: Any) -> None:
    given = inspect.signature(create_loader).bind(*arguments, **options)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    workers = min(MOST_WORKERS, max(2, share - 1))
    # Each worker would go through the whole of an iterable dataset.
    is_indexed = not isinstance(given.arguments["dataset"], torch.utils.data.IterableDataset)
    if is_indexed and given.arguments.get("num_workers", 0) < workers:
        note("loader-workers", id(arguments[0]))
        given.arguments["num_workers"] = workers
    create_loader(*given.args, **given.kwargs)


torch.utils.data.DataLoader.__init__ = create_with_workers
