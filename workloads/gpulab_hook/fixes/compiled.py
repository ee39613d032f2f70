# compile: models run under torch.compile.
from typing import Any

from gpulab_hook.fixes.base import Call, note, on_models
from gpulab_hook.fixes.compiling import compile_call


def compile_model(model: Any, call: Call) -> Call:
    if hasattr(model, "_orig_mod") or model._compiled_call_impl:  # the program has compiled it
        return call
    note("compile", id(model))
    return compile_call(model)


on_models(compile_model)
