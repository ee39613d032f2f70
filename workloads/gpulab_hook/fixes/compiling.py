# A model is compiled as one graph, where torch.nn's own code would prevent that.
import itertools
from typing import Any

import torch

from gpulab_hook.fixes.base import Call, chosen

_model_numbers = itertools.count()
_transformer: Any = torch.nn.modules.transformer
_own_layers: set[type] = set()  # which may go by the causal hint alone, and pass over the mask
_detect_causal_mask: Any = getattr(_transformer, "_detect_is_causal_mask", None)


def compile_call(model: Any, **settings: Any) -> Call:
    """Dynamo starts in no frame of torch.nn, so a Sequential gets one, with a cache of its own."""

    def frame(*arguments: Any, **options: Any) -> Any:
        return model._call_impl(*arguments, **options)

    frame.__code__ = frame.__code__.replace(co_name=f"model_{next(_model_numbers)}")
    is_stock = str(getattr(model.forward, "__module__", "")).startswith("torch.nn.modules")
    chosen["has_stock_model"] = is_stock or chosen.get("has_stock_model", False)
    for stack in model.modules():
        if isinstance(stack, (torch.nn.TransformerEncoder, torch.nn.TransformerDecoder)):
            kinds = (type(part) for part in stack.layers.modules())
            _own_layers.update(k for k in kinds if not k.__module__.startswith("torch.nn."))
    compiled: Call = torch.compile(frame if is_stock else model._call_impl, **settings)
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or hooks that come later are ignored
    return compiled


def is_known_as_causal(mask: Any, is_causal: Any = None, size: Any = None) -> Any:
    """Reading the mask would end the graph, and leave the whole nn.Transformer uncompiled.

    The answer is only a hint, and without it PyTorch's own layers apply the mask itself.
    """
    if is_causal is None and mask is not None and torch.compiler.is_compiling() and not _own_layers:
        _note_unknown_mask()
        return False
    return _detect_causal_mask(mask, is_causal, size)


def _note_unknown_mask() -> None:
    chosen["has_unknown_mask"] = True


torch.compiler.assume_constant_result(_note_unknown_mask)  # it runs once, while compiling
_transformer._detect_is_causal_mask = is_known_as_causal
