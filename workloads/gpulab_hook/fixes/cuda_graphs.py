# cuda-graphs: models run under torch.compile, which replays their kernels as CUDA graphs.
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, map_tensors, note, on_models


def capture_model(model: Any, call: Call) -> Call:
    note("cuda-graphs")
    inner = getattr(model, "_orig_mod", model)  # if the program has compiled it without graphs
    replay = torch.compile(inner._call_impl, mode="reduce-overhead")

    def replay_and_copy(*arguments: Any, **options: Any) -> Any:
        """Copy the outputs, since the next replay writes over them."""
        return map_tensors(torch.clone, replay(*arguments, **options))

    return replay_and_copy


on_models(capture_model)
