"""Counts the samples and tokens of a step: in a loader's batches, or else in a model's inputs."""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from gpulab_hook.call_stacks import outwards
from gpulab_hook.patching import harmless, hide_from_compiler
from gpulab_hook.probes import BaseProbe, Results

USUAL_KEYS = ("input_ids", "pixel_values", "input_features", "inputs_embeds")
TOKEN_TYPES = ("torch.int64", "torch.int32")


class Probe(BaseProbe):
    def prepare(self) -> None:
        self._loaded: list[Counter[str]] = [Counter()]  # by step
        self._inputs: dict[int, list[Counter[str]]] = {}  # by outermost module, in one step
        self._generations, self._has_generated = 0, False
        self._may_be_sequence_first = False
        self._call: Counter[str] = Counter()  # the one under way
        if torch := sys.modules.get("torch"):
            self._module_call = torch.nn.Module._wrapped_call_impl.__code__
            loading = torch.utils.data.dataloader._BaseDataLoaderIter
            loading.__next__ = self._counting(loading.__next__)

    def start(self) -> None:
        del self._loaded[:-1]

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Watch the modules in the warm-up alone, since that takes time."""
        is_watched = name.endswith("warmup") and "torch" in sys.modules and not sys.gettrace()
        if is_watched:
            self._watch()
        yield
        if is_watched:
            sys.settrace(None)
        self._loaded.append(Counter())

    def stop(self) -> Results | None:
        """Take the median step's batches, which passes over an evaluation or an epoch's end."""
        steps = self._loaded[:-1] or [Counter()]
        usual = {n: statistics.median_low(step[n] for step in steps) for n in ("samples", "tokens")}
        if usual["samples"] and not self._has_generated:
            batches = statistics.median_low(step["batches"] for step in steps)
            counts = +Counter(**usual, each_call=usual["samples"] // batches)
            return {"batch": {"read_from": "the loader's batches", **counts}}
        if not self._inputs:
            return None
        if self._has_generated:  # each call gives a token for each sequence
            calls = max(self._inputs.values(), key=len)
            sequences = calls[-1]["samples"]
            counts = +Counter(tokens=sequences * len(calls), samples=sequences * self._generations)
        else:  # a model that is called more often than the others sees the same samples again
            trained = ([call for call in each if call["trains"]] for each in self._inputs.values())
            calls = min([*filter(None, trained)] or self._inputs.values(), key=len)
            counts = sum(calls, Counter[str]())
        counts["each_call"] = calls[-1]["samples"]
        del counts["trains"]
        positions = counts.pop("positions", 0)
        if positions and self._may_be_sequence_first:  # which is the same in either layout
            counts = Counter(tokens=positions)
        return {"batch": {"read_from": "the model's inputs", **counts}}

    def _counting(self, next_batch: Any) -> Any:
        @functools.wraps(next_batch)
        def counting(loading: Any) -> Any:
            if counts := _count(batch := next_batch(loading)):
                size = getattr(loading._index_sampler, "batch_size", None)
                if size and counts["positions"] == size * counts["samples"]:  # sequence first
                    counts["samples"] = size
                self._loaded[-1].update(counts, batches=1)
            return batch

        return counting

    def _watch(self) -> None:
        """Begin anew. A step may begin inside a module's call, or inside `generate`."""
        self._inputs, self._generations, frames = {}, 0, list(outwards())
        modules = [frame for frame in frames if frame.f_code is self._module_call]
        generating = [frame for frame in frames if frame.f_code.co_name == "generate"]
        self._is_in_module, self._is_generating = bool(modules), bool(generating)
        self._has_generated = self._is_generating
        for frame in (*modules[-1:], *generating[-1:]):
            frame.f_trace, frame.f_trace_lines = self._on_event, False
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if frame.f_code.co_name == "generate" and not self._is_generating:
            self._generations += 1
            self._is_generating = self._has_generated = True
        elif frame.f_code is self._module_call and not self._is_in_module:
            given, self._is_in_module = frame.f_locals, True
            has_weights = any(True for _ in given["self"].parameters())
            if has_weights and (counts := _count([given["args"], given["kwargs"]])):
                self._inputs.setdefault(id(given["self"]), []).append(counts)
                self._call = counts
                layouts = (vars(part).get("batch_first") for part in given["self"].modules())
                self._may_be_sequence_first |= any(layout is False for layout in layouts)
        else:
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code is self._module_call:
            call, self._call, self._is_in_module = self._call, Counter(), False
            _note_gradient(result, call)
        elif event == "return":
            self._is_generating = False


@harmless
def _note_gradient(outputs: Any, call: Counter[str]) -> None:
    """Mark a call once its outputs get a gradient. One that only computes a metric never does."""
    torch = sys.modules["torch"]
    for output in torch.utils._pytree.tree_flatten(outputs)[0][:16]:
        if torch.is_tensor(output) and output.grad_fn:
            output.grad_fn.register_prehook(lambda _: call.update(trains=1))


def _count(batch: Any) -> Counter[str]:
    """Go by the first tensor. It holds tokens if it is a matrix of whole numbers.

    If it may be a batch of sequences, `positions` counts their elements.
    """
    if isinstance(batch, sys.modules["torch"].Tensor):
        if batch.is_nested or not batch.ndim:
            return Counter()
        has_tokens = batch.ndim == 2 and str(batch.dtype) in TOKEN_TYPES
        positions = batch.shape[:2].numel() if has_tokens or batch.ndim == 3 else 0
        return +Counter(samples=batch.shape[0], tokens=positions * has_tokens, positions=positions)
    if isinstance(batch, Mapping):
        batch = [*(batch[key] for key in USUAL_KEYS if key in batch), *batch.values()]
    parts = batch[:16] if isinstance(batch, (list, tuple)) else ()
    shapes: list[Any] = [getattr(part, "shape", ()) for part in parts]
    if shapes[2:] and all(len(shape) == 3 and shape[0] in (1, 3) for shape in shapes):
        return Counter(samples=len(batch))  # single images, as detection models take them
    return next(filter(None, map(_count, parts)), Counter())


hide_from_compiler(Probe._on_call, Probe._on_event, _count, _note_gradient)
