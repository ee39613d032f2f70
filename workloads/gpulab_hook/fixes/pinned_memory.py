# pinned-memory: loaders hand out batches in pinned memory, which uploads faster.
import functools
from typing import Any

import torch

from gpulab_hook.fixes.base import note

create_unpinned = torch.utils.data.DataLoader.__init__


@functools.wraps(create_unpinned)
def create_pinned(loader: Any, *arguments: Any, **options: Any) -> None:
    create_unpinned(loader, *arguments, **options)
    if not loader.pin_memory and torch.cuda.is_available():
        note("pinned-memory", id(loader))
        loader.pin_memory = True


torch.utils.data.DataLoader.__init__ = create_pinned
