# static-cache: Hugging Face's `generate` uses a cache of fixed size. On a GPU it then compiles its
# decoding step, and replays that as a CUDA graph.
import functools
import sys
from typing import Any

import torch

from gpulab_hook.fixes.base import note


def default_to_static_cache(*_: Any) -> None:
    """Run as modules are built, until the first model that can generate is among them."""
    mixin: Any = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if not mixin or hasattr(generate := mixin.generate, "has_static_cache"):
        return

    @functools.wraps(generate)
    def generate_statically(model: Any, *arguments: Any, **options: Any) -> Any:
        has_its_own = options.keys() & {"past_key_values", "cache_implementation", "use_cache"}
        if not (has_its_own or model.generation_config.cache_implementation):
            note("static-cache")
            options["cache_implementation"] = "static"
        return generate(model, *arguments, **options)

    vars(generate_statically)["has_static_cache"] = True
    mixin.generate = generate_statically


torch.nn.modules.module.register_module_module_registration_hook(default_to_static_cache)
