# channels-last: convolutions keep their images in the layout that the tensor cores want.
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, note, on_models


def lay_out_model(model: Any, call: Call) -> Call:
    """Lay out the weights. A convolution then gives its output in the same layout."""
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    for layer in (layer for layer in model.modules() if isinstance(layer, kinds)):
        if layer.weight.stride(1) != 1:
            note("channels-last", id(model))
            layer.to(memory_format=torch.channels_last)
    return call


on_models(lay_out_model)
