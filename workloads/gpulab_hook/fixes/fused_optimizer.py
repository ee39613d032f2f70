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
        optimizer = arguments[0]
        # A subclass may step in its own way. With dampening, a momentum cannot start from zero.
        if type(optimizer) is not kind or not is_free or given.arguments.get("dampening"):
            create(*arguments, **options)
            return
        given.arguments.update(fused=True, foreach=None)
        create(*given.args, **given.kwargs)
        note("fused-optimizer", id(optimizer))
        optimizer.register_load_state_dict_pre_hook(stay_fused)
        optimizer.register_load_state_dict_post_hook(lay_out_like_the_weights)
        if kind is torch.optim.SGD:
            optimizer.register_step_pre_hook(start_momentum)

    if "fused" in signature.parameters:
        kind.__init__ = create_fused


def stay_fused(_optimizer: Any, saved: dict[str, Any]) -> None:
    """A checkpoint brings the settings of the optimizer that wrote it."""
    groups = saved["param_groups"]
    saved["param_groups"] = [group | {"fused": True, "foreach": None} for group in groups]


def lay_out_like_the_weights(optimizer: Any) -> None:
    """A fused kernel pairs a weight's elements with its state's by their places in memory."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            is_alike = torch.is_tensor(value) and value.shape == weight.shape
            if is_alike and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def start_momentum(optimizer: Any, *_: Any) -> None:
    """Fused SGD fails if only some weights have momentum, as when a layer is unfrozen."""
    for group in (group for group in optimizer.param_groups if group["momentum"]):
        for weight in group["params"]:
            if weight.requires_grad and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


for optimizer_class in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
    fuse(optimizer_class)
