# static-cache: Hugging Face's `generate` uses a cache of fixed size. On a GPU it then compiles its
# decoding step, and replays that as a CUDA graph.
import functools
import sys
import threading
import weakref
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, note

ROOM_TO_GROW, CACHE_BLOCK = 1.25, 128
ASSISTED = ("prompt_lookup_num_tokens", "assistant_early_exit")
generating = threading.local()


def default_to_static_cache(*_: Any) -> None:
    """Run as modules are built, until the first model that can generate is among them."""
    mixin: Any = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if not mixin or hasattr(generate := mixin.generate, "has_static_cache"):
        return

    @functools.wraps(generate)
    def generate_statically(model: Any, *arguments: Any, **options: Any) -> Any:
        building_hook.remove()  # or it is compiled with any module that is built in a call
        configs = [model.generation_config, options.get("generation_config"), *arguments[1:2]]

        def is_set(name: str) -> bool:
            return bool(options.get(name) or any(getattr(each, name, None) for each in configs))

        if hasattr(generating, "may_reuse"):  # inside another call, as an assistant is
            generating.may_reuse = False
            return generate(model, *arguments, **options)
        has_its_own = "past_key_values" in options or options.get("use_cache") is False
        is_assisted = options.get("assistant_model") is not None or any(map(is_set, ASSISTED))
        mixes_types = torch.is_autocast_enabled(model.device.type)  # which such a cache cannot hold
        if not (has_its_own or is_assisted or mixes_types or is_set("cache_implementation")):
            note("static-cache", id(model))
            options["cache_implementation"] = "static"
        generating.may_reuse = not is_set("return_dict_in_generate")  # which has the cache
        try:
            return generate(model, *arguments, **options)
        finally:
            del generating.may_reuse

    vars(generate_statically)["has_static_cache"] = True
    mixin.generate = generate_statically
    if hasattr(mixin, "_prepare_static_cache"):
        mixin._prepare_static_cache = reusing(mixin._prepare_static_cache)


def reusing(prepare: Call) -> Call:
    """Keep a roomy cache. A longer one is compiled again, and a new one is captured again."""

    def prepare_or_reuse(model: Any, *, max_cache_len: int, **options: Any) -> Any:
        if not getattr(generating, "may_reuse", False) or model.config.is_encoder_decoder:
            return prepare(model, max_cache_len=max_cache_len, **options)
        caches = vars(generating).setdefault("caches", weakref.WeakKeyDictionary())
        use = options["batch_size"], model.dtype, model.device, torch.is_inference_mode_enabled()
        used_for, length, cache = caches.get(model, (None, 0, None))
        if used_for == use and max_cache_len <= length:
            cache.reset()
            return cache
        roomy = (int(max_cache_len * ROOM_TO_GROW) // CACHE_BLOCK + 1) * CACHE_BLOCK
        longest = getattr(model.config, "max_position_embeddings", None) or roomy
        length = max(max_cache_len, min(roomy, longest))
        cache = prepare(model, max_cache_len=length, **options)
        caches[model] = use, length, cache
        return cache

    return prepare_or_reuse


building_hook = torch.nn.modules.module.register_module_module_registration_hook(
    default_to_static_cache
)
