# fused-optimizer: Adam, AdamW and SGD update the weights in one pass.
import functools
import inspect
from typing import Any

import torch

from gpulab_hook.fixes.base import note


def fuse(kind: Any) -> None:
    create = kind.__init__
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_fused(*arguments: Any, **options: Any) -> None:
        given = signature.bind(*arguments, **options)
        is_free = not (given.arguments.get("fused") or given.arguments.get("differentiable"))
        if type(arguments[0]) is kind and is_free:  # a subclass may step in its own way
            note("fused-optimizer", id(arguments[0]))
            given.arguments.update(fused=True, foreach=None)
        create(*given.args, **given.kwargs)

    if "fused" in signature.parameters:
        kind.__init__ = create_fused


for optimizer_class in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
    fuse(optimizer_class)
