# fused-optimizer: Adam, AdamW and SGD update the weights in one pass.
import functools
import inspect
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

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
        optimizer.register_load_state_dict_post_hook(lay_out_state)

    if "fused" in signature.parameters:
        kind.__init__ = create_fused


def stay_fused(_optimizer: Any, saved: dict[str, Any]) -> None:
    """A checkpoint brings the settings of the optimizer that wrote it."""
    groups = saved["param_groups"]
    saved["param_groups"] = [group | {"fused": True, "foreach": None} for group in groups]


def laid_out_like(weight: Any, tensor: Any) -> Any:
    """A fused kernel pairs the elements of its tensors by their places in memory."""
    return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)


def lay_out_state(optimizer: Any) -> None:
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            is_alike = torch.is_tensor(value) and value.shape == weight.shape
            if is_alike and value.stride() != weight.stride():
                state[name] = laid_out_like(weight, value)


def prepare_fused_step(optimizer: Any, *_: Any) -> None:
    for group in (group for group in optimizer.param_groups if group.get("fused")):
        for weight in group["params"]:
            if (gradient := weight.grad) is not None and gradient.is_sparse:
                group["fused"] = False
            elif gradient is not None and gradient.stride() != weight.stride():
                weight.grad = laid_out_like(weight, gradient)
        # Fused SGD fails if only some weights have momentum, as when a layer is unfrozen.
        if type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]:
            for weight in (weight for weight in group["params"] if weight.requires_grad):
                if optimizer.state[weight].get("momentum_buffer") is None:
                    optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


register_optimizer_step_pre_hook(prepare_fused_step)
for optimizer_class in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
    fuse(optimizer_class)
