# channels-last: a model gets its images in the layout that the tensor cores want, and convolutions
# pass that layout on. Its weights and outputs keep theirs, which optimizers' states, checkpoints
# and calls of `view` rely on.
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, map_tensors, note, on_models


def lay_out_images(model: Any, call: Call) -> Call:
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    if not any(isinstance(layer, kinds) for layer in model.modules()):
        return call

    def with_channels_last(*arguments: Any, **options: Any) -> Any:
        if not any(map(is_usual_image, [*arguments, *options.values()])):
            return call(*arguments, **options)
        note("channels-last", id(model))
        laid_out = {name: channels_last(value) for name, value in options.items()}
        return map_tensors(channels_first, call(*map(channels_last, arguments), **laid_out))

    return with_channels_last


def is_usual_image(value: Any) -> bool:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
    return bool(is_dense and value.ndim == 4 and value.is_contiguous())


def channels_last(value: Any) -> Any:
    return value.to(memory_format=torch.channels_last) if is_usual_image(value) else value


def channels_first(output: Any) -> Any:
    return output.contiguous() if output.ndim == 4 else output


on_models(lay_out_images)
