# pinned-memory: loaders hand out batches in pinned memory, which uploads faster.
import functools
from typing import Any

import torch

from gpulab_hook.fixes.base import note

create_unpinned, pin = torch.utils.data.DataLoader.__init__, torch.Tensor.pin_memory


@functools.wraps(create_unpinned)
def create_pinned(loader: Any, *arguments: Any, **options: Any) -> None:
    create_unpinned(loader, *arguments, **options)
    if not loader.pin_memory and torch.cuda.is_available():
        note("pinned-memory", id(loader))
        loader.pin_memory = True


def pin_if_possible(tensor: Any, *arguments: Any, **options: Any) -> Any:
    """Some loaders' batches are on the GPU already."""
    return pin(tensor, *arguments, **options) if tensor.is_cpu else tensor


torch.utils.data.DataLoader.__init__ = create_pinned
torch.Tensor.pin_memory = pin_if_possible
