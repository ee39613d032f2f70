# channels-last: a model gets its images in the layout that the tensor cores want, and convolutions
# pass that layout on. Its weights, gradients and outputs keep theirs, which optimizers, checkpoints
# and calls of `view` rely on.
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, map_tensors, note, on_models, withdraw


def lay_out_images(model: Any, call: Call) -> Call:
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    key, is_possible = id(model), True
    for weight in (weight for layer in layers for weight in layer.parameters()):
        if (
            weight.requires_grad
            and not torch.nn.parameter.is_lazy(weight)
            and is_usual_image(weight)
        ):
            weight.register_hook(torch.utils.hooks.unserializable_hook(lambda g: g.contiguous()))

    def with_channels_last(*arguments: Any, **options: Any) -> Any:
        nonlocal is_possible
        if is_possible and any(map(is_usual_image, [*arguments, *options.values()])):
            note("channels-last", key)
            laid_out = {name: channels_last(value) for name, value in options.items()}
            try:
                return map_tensors(channels_first, call(*map(channels_last, arguments), **laid_out))
            except RuntimeError as error:
                if "view" not in str(error):
                    raise
            is_possible = False
            withdraw("channels-last", key, "The model calls view() where it would need reshape().")
        return call(*arguments, **options)

    return with_channels_last if layers else call


def is_usual_image(value: Any) -> bool:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
    return bool(is_dense and value.ndim == 4 and value.is_contiguous())


def channels_last(value: Any) -> Any:
    return value.to(memory_format=torch.channels_last) if is_usual_image(value) else value


def channels_first(output: Any) -> Any:
    return output.contiguous() if output.ndim == 4 else output


on_models(lay_out_images)
