# cudnn-benchmark: cuDNN times its kernels for each new shape, and keeps the fastest.
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, note, on_models


def let_cudnn_search(_model: Any, call: Call) -> Call:
    """Run at a model's first call, which comes after the program's own settings."""
    if not (torch.backends.cudnn.benchmark or torch.backends.cudnn.deterministic):
        note("cudnn-benchmark")
        torch.backends.cudnn.benchmark = True
    return call


on_models(let_cudnn_search)
