# sdpa: Hugging Face models use PyTorch's fused attention.
from typing import Any

from gpulab_hook.fixes.base import Call, note, on_models


def fuse_attention(model: Any, call: Call) -> Call:
    for part in model.modules():
        is_eager = getattr(getattr(part, "config", None), "_attn_implementation", "") == "eager"
        if is_eager and getattr(part, "_supports_sdpa", False):
            note("sdpa", id(model))
            part.set_attn_implementation("sdpa")
    return call


on_models(fuse_attention)
