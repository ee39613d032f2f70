# cuda-graphs: models run under torch.compile, which replays their kernels as CUDA graphs.
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from gpulab_hook.fixes.base import Call, map_tensors, note, on_models
from gpulab_hook.fixes.compiling import compile_call


def capture_model(model: Any, call: Call) -> Call:
    inner = getattr(model, "_orig_mod", model)  # if the program has compiled it without graphs
    replay, latest = compile_call(inner, mode="reduce-overhead"), None

    def replay_if_repeated(*arguments: Any, **options: Any) -> Any:
        """Run a call plainly if it differs from the one before.

        So a rare shape is never compiled, and what a model keeps for a shape, such as a mask, is
        not made inside a graph. Outputs are copied, since the next replay writes over them.
        """
        nonlocal latest
        if torch.is_grad_enabled():
            # Plain and compiled calls would share cuDNN's plan for attention's backward pass,
            # though they lay its gradient out differently. That gives wrong gradients.
            torch.backends.cuda.enable_cudnn_sdp(False)
        tensors = filter(torch.is_tensor, tree_flatten((arguments, options))[0])
        kind = [model.training, torch.is_grad_enabled(), *(tensor.shape for tensor in tensors)]
        is_repeated, latest = kind == latest, kind
        if not is_repeated:
            return inner._call_impl(*arguments, **options)
        note("cuda-graphs", id(model))
        return map_tensors(torch.clone, replay(*arguments, **options))

    return replay_if_repeated


on_models(capture_model)
