"""What a call stack shows that its thread is doing: the phase of the step, and any known cause."""

import functools
import re
from typing import NamedTuple

from gpulab.analysis import causes
from gpulab.analysis.sources import HOOK, Sources

# These match "FILE FUNCTION". A range or an operator has no file. PyTorch's traces have no folders
# before a package's.
IN = r"^(.*/((site|dist)-packages|lib/python3[.\d]*)/)?"
LOADS = (
    rf"{IN}(torch/utils/data|torchdata|datasets|webdataset|grain|tensorflow/python/data)/"
    r"|^ enumerate\(DataLoader\)|^ (data|data.?load(er|ing)|get.?batch)$"
    r"| (\S*\.)?_?((get|next|load|make|sample|fetch|read|random)_batch(es)?|batches)$"
)
STEPS_OPTIMIZER = (
    rf"{IN}(torch/(optim/|amp/grad_scaler|nn/utils/clip_grad)|optax/(?!losses))"
    r"|^ (## )?(?i:optimizer)\b"
)
RUNS_BACKWARD = r" (_engine_run_backward|\(backward\))$|^ (autograd::engine|(## )?(?i:backward)\b)"
RUNS_FORWARD = r" (\S*\.)?(_call_impl|forward)$|^ (nn\.Module: |(## )?(?i:forward)\b)"
# The first that matches a frame replaces the phases in its second place, and no other.
REPLACEABLE = {causes.OTHER, causes.FORWARD, causes.OPTIMIZER}
PHASES = [
    (RUNS_BACKWARD, causes.BACKWARD, set(causes.PHASES)),
    (LOADS, causes.DATA, {causes.OTHER}),
    (r" (\S*\.)?_?prefill$", causes.PREFILL, {*REPLACEABLE, causes.GENERATION}),
    (r" (\S*\.)?generate$", causes.GENERATION, REPLACEABLE),
    (r" (\S*\.)?(_wrap_)?closure$", causes.OTHER, {causes.OPTIMIZER}),  # as Lightning's steps are
    (STEPS_OPTIMIZER, causes.OPTIMIZER, REPLACEABLE),
    (RUNS_FORWARD, causes.FORWARD, REPLACEABLE),
]
# An earlier one is not replaced by a later one further in.
CAUSES = {
    causes.PROFILER: r"gpulab_hook/step_counter\.py ",
    causes.COMPILE: (
        # compile_fx's `run` replays a CUDA graph, in every step.
        rf"{IN}(torch/(_dynamo/convert_frame|_inductor/compile_fx(?!\S* (\S*\.)?run$))"
        r"|triton/compiler/"
        r"|jax/_src/(compiler|interpreters/(partial_eval|mlir))\.py)"
        r"|^ .*\(dynamo_timed\)| (\S*\.)?(_cached_compilation|lower_sharding_computation)$"
    ),
    causes.CHECKPOINT: (
        rf"{IN}(torch/(serialization\.py _?(legacy_)?save|distributed/checkpoint/)|orbax/"
        r"|safetensors/\S* save|\S* (\S*\.)?(_?save_checkpoint|save_pretrained|save_state)$)"
    ),
    causes.ALLOCATION: r"torch/cuda/memory\.py empty_cache$",
    causes.LOGGING: (
        rf"{IN}(logging|tqdm|rich|wandb|mlflow|tensorboardX?|torch/utils/tensorboard|torchmetrics"
        r"|sklearn/metrics|matplotlib|(pytorch_)?lightning/\S*(loggers|logger_connector))/"
        r"|torch/_tensor_str\.py "
    ),
}
WAITS = (
    rf"{IN}(threading|queue|selectors|subprocess|multiprocessing/\w+|concurrent/futures/\w+)\.py "
)
COMPUTES = rf"{IN}(torch|jax|jaxlib)/|/c[a-z2-7]{{51}}\.py |gpulab_hook/\w+_steps\.py |^ aten::"
LOOKS_AT_STACK = rf"{IN}(torch/fx/)?traceback\.py "


class Meaning(NamedTuple):
    phase: str = causes.OTHER
    cause: str | None = None
    began_at: int | None = None  # the frame at which the cause begins
    # Of the innermost frame that is known:
    is_users: bool = False
    waits_for_another: bool = False  # thread or process, if it is not running
    computes: bool = False
    looks_at_stack: bool = False  # any frame since the user's: anomaly mode does, for each operator


class Meanings:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._known: dict[int | None, Meaning] = {}

    def of(self, stack: int | None) -> Meaning:
        unknown = []
        for frame in self._sources.outwards(stack):
            if frame["frame"] in self._known:
                break
            unknown.append(frame)
        for frame in reversed(unknown):
            caller = self._known.get(frame["caller"], Meaning())
            text = f"{frame['file'] or ''} {frame['function']}"
            self._known[frame["frame"]] = _enter(
                caller, frame["frame"], text, self._sources.is_users(frame)
            )
        return self._known.get(stack, Meaning())


def _enter(caller: Meaning, frame: int, text: str, is_users: bool) -> Meaning:
    if text.startswith(" <built-in"):
        return caller
    phase, replaced, cause, waits, computes, looks = _read(text)
    phase = phase if caller.phase in replaced else caller.phase
    # A progress bar, say, is not the cause of what it calls back.
    kept = None if is_users and caller.cause == causes.LOGGING else caller.cause
    order = [*CAUSES, None]
    if order.index(kept) <= order.index(cause):
        cause, began_at = kept, caller.began_at
    else:
        began_at = frame
    if phase == causes.DATA and cause != causes.COMPILE:
        cause = None
    looks = looks or (caller.looks_at_stack and not is_users)
    computes = computes or (caller.computes and text.startswith(" "))
    return Meaning(phase, cause, began_at, is_users, waits, computes, looks)


@functools.lru_cache(maxsize=1 << 14)
def _read(text: str) -> tuple[str, set[str], str | None, bool, bool, bool]:
    text = text[-500:]
    phases = ((phase, replaced) for sign, phase, replaced in PHASES if re.search(sign, text))
    is_hooks = HOOK.search(text.partition(" ")[0])
    phase, replaced = next(iter(()) if is_hooks else phases, (causes.OTHER, set()))
    cause = next((cause for cause, sign in CAUSES.items() if re.search(sign, text)), None)
    waits, computes, looks = (bool(re.search(s, text)) for s in (WAITS, COMPUTES, LOOKS_AT_STACK))
    return phase, replaced, cause, waits, computes, looks
