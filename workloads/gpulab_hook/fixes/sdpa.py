# sdpa: Hugging Face models use PyTorch's fused attention.
import weakref
from typing import Any

from gpulab_hook.fixes.base import Call, note, on_models, withdraw


def fuse_attention(model: Any, call: Call) -> Call:
    key, fused = id(model), weakref.WeakSet[Any]()
    for part in model.modules():
        is_eager = getattr(getattr(part, "config", None), "_attn_implementation", "") == "eager"
        if is_eager and getattr(part, "_supports_sdpa", False):
            note("sdpa", key)
            part.set_attn_implementation("sdpa")
            fused.add(part)

    def unless_weights_are_wanted(*arguments: Any, **options: Any) -> Any:
        if options.get("output_attentions") and fused:
            withdraw("sdpa", key, "The program asks for attention weights, which SDPA lacks.")
            while fused:
                fused.pop().set_attn_implementation("eager")
        return call(*arguments, **options)

    return unless_weights_are_wanted if fused else call


on_models(fuse_attention)
