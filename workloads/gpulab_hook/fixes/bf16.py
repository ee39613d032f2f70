# bf16: a model's forward pass runs under autocast, and its outputs go back to float32.
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, chosen, map_tensors, note, on_models


def autocast_model(model: Any, call: Call) -> Call:
    weight = next(model.parameters())
    if weight.dtype != torch.float32:
        return call
    note("bf16", id(model))
    chosen["device"] = weight.device.type

    def restore(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def autocast(*arguments: Any, **options: Any) -> Any:
        if torch.is_autocast_enabled(weight.device.type):  # the program's own
            return call(*arguments, **options)
        with torch.autocast(weight.device.type, torch.bfloat16):
            outputs = call(*arguments, **options)
        return map_tensors(restore, outputs)

    return autocast


on_models(autocast_model)
