"""Records what the first steps compute, so that two versions of a program can be compared.

After each step the weights are put back and scaled a little, alike in every run. So rounding does
not build up from step to step, and yet a stale copy of the weights shows.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils._pytree import tree_flatten

from gpulab_hook import held_randomness
from gpulab_hook.patching import hide_from_compiler, hooked, is_compiling, on_import
from gpulab_hook.probes import BaseProbe

STEPS, RECORDS_IN_A_STEP, MOST_TOKENS = 5, 8, 16
SCALE = 0.9
BUCKETS, CHUNK = 32, 1 << 20


class Probe(BaseProbe):
    def __post_init__(self) -> None:
        # A run can be made to show what errors of this size, in every weight, would change.
        self._rounding = float(os.environ.get("GPULAB_ROUNDING", "0"))
        self._records: dict[str, list[list[float]]] = {}
        self._counts, self._step = Counter[str](), 0
        self._optimizers: list[Any] = []
        self._before: dict[int, tuple[int, list[Any]]] = {}  # by optimizer: its depth, and weights
        self._rounded: set[int] = set()
        self._inside = threading.local()
        held_randomness.hold()
        torch.nn.Module.__call__ = self._watching(torch.nn.Module.__call__)
        torch.Tensor.backward = hooked(self._after_backward, torch.Tensor.backward)
        create = torch.optim.Optimizer.__init__
        torch.optim.Optimizer.__init__ = hooked(
            lambda new, *_, **__: self._optimizers.append(new), create
        )
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        on_import("transformers.generation.utils", self._watch_generation)

    def stop(self) -> None:
        found = {"rank": os.environ.get("RANK", "0"), "records": self._records}
        Path(self.path("proof", ".json")).write_text(json.dumps(found))

    def _record(self, quantity: str, values: Any) -> None:
        number = self._counts[quantity]
        self._counts[quantity] += 1
        if self._step < STEPS and number < RECORDS_IN_A_STEP and not is_compiling():
            tensors = filter(torch.is_tensor, tree_flatten(values)[0])
            self._records[f"{quantity} {self._step} {number}"] = list(map(sketch, tensors))

    def _next_step(self) -> None:
        self._step += 1
        self._counts.clear()
        held_randomness.seed(self._step)

    def _watching(self, call: Any) -> Any:
        @functools.wraps(call)
        def watched(module: Any, *arguments: Any, **options: Any) -> Any:
            if is_compiling() or getattr(self._inside, "module", False):
                return call(module, *arguments, **options)
            is_recomputed = torch._C._current_graph_task_id() != -1
            if is_recomputed or not any(True for _ in module.parameters()):
                return call(module, *arguments, **options)
            self._round(p for p in module.parameters() if id(p) not in self._rounded)
            held_randomness.seed(1000 * self._step + self._counts["outputs"])
            self._record("inputs", (arguments, options))
            self._inside.module = True
            try:
                outputs = call(module, *arguments, **options)
            finally:
                self._inside.module = False
            self._record("outputs", outputs)
            return outputs

        hide_from_compiler(watched)
        return watched

    def _after_backward(self, tensor: Any, *_: Any, **_options: Any) -> None:
        self._record("loss", tensor)
        self._record("gradients", [p.grad for each in self._optimizers for p in _weights(each)])

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        depth, before = self._before.get(id(optimizer), (0, []))
        if not depth and self._step < STEPS:
            self._round(p for p in _weights(optimizer) if id(p) not in self._rounded)
            before = [p.detach().to("cpu", copy=True) for p in _weights(optimizer)]
        self._before[id(optimizer)] = depth + 1, before

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """Take a step once, though a subclass's calls its parent's."""
        depth, before = self._before.pop(id(optimizer))
        if depth > 1:
            self._before[id(optimizer)] = depth - 1, before
        elif before:
            weights = _weights(optimizer)
            changes = (p.detach().float() - old.to(p.device) for p, old in zip(weights, before))
            self._records[f"updates {self._step} 0"] = list(map(sketch, changes))
            with torch.no_grad():
                for weight, old in zip(weights, before):
                    weight.copy_(old).mul_(1 / SCALE if self._step % 2 else SCALE)
            self._next_step()

    def _round(self, weights: Iterable[Any]) -> None:
        for weight in weights if self._rounding else ():
            self._rounded.add(id(weight))
            if weight.is_floating_point() and not torch.nn.parameter.is_lazy(weight):
                size = max(self._rounding, torch.finfo(weight.dtype).eps)
                chance = torch.Generator(weight.device)
                noise = torch.rand(weight.shape, generator=chance, device=weight.device) * 2 - 1
                weight.data.copy_(weight.data * (1 + size * noise))

    def _watch_generation(self, module: Any) -> None:
        """Record each token's scores, and dictate the token: a near tie would part two runs."""
        mixin = module.GenerationMixin
        generate, make_processors = mixin.generate, mixin._get_logits_processor
        make_criteria = mixin._get_stopping_criteria

        def record(tokens: Any, scores: Any) -> Any:
            self._record("outputs", scores)
            return scores

        def dictate(tokens: Any, scores: Any) -> Any:
            only = torch.full_like(scores, -torch.inf)
            only[:, (7919 * tokens.shape[1] + 101) % scores.shape[1]] = 0
            return only

        @functools.wraps(make_processors)
        def with_ours(*arguments: Any, **options: Any) -> Any:
            processors = make_processors(*arguments, **options)
            return type(processors)([record, *processors, dictate])

        @functools.wraps(make_criteria)
        def ending_early(*arguments: Any, **options: Any) -> Any:
            criteria, asked = make_criteria(*arguments, **options), itertools.count(1)

            def has_enough(tokens: Any, *_: Any, **_options: Any) -> Any:
                return tokens.new_full(tokens.shape[:1], next(asked) > MOST_TOKENS).bool()

            return type(criteria)([*criteria, has_enough])

        @functools.wraps(generate)
        def watched(model: Any, *arguments: Any, **options: Any) -> Any:
            self._round(p for p in model.parameters() if id(p) not in self._rounded)
            was_inside, self._inside.module = getattr(self._inside, "module", False), True
            try:
                return generate(model, *arguments, **options)
            finally:
                self._inside.module = was_inside
                if not self._optimizers:
                    self._next_step()

        mixin.generate, mixin._get_logits_processor = watched, with_ours
        mixin._get_stopping_criteria = ending_early


def sketch(tensor: Any) -> list[float]:
    """Return a tensor's size and norm, then sums of its elements with fixed random signs.

    The distance between two sketches is about that between the tensors, whatever their layouts.
    """
    tensor = tensor.detach()
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1)
    sums, squares = torch.zeros(BUCKETS, dtype=torch.float64, device=flat.device), 0
    for chunk in flat.split(CHUNK):
        values = chunk.double().nan_to_num(nan=1e30, posinf=1e30, neginf=-1e30)
        values = torch.nn.functional.pad(values, (0, -len(values) % BUCKETS))
        signed = values * _signs(flat.device)[: len(values)]
        sums, squares = sums.roll(1) + signed.view(-1, BUCKETS).sum(0), squares + values @ values
    return [len(flat), float(squares) ** 0.5, *sums.tolist()]


@functools.cache
def _signs(device: Any) -> Any:
    return (torch.randint(2, (CHUNK,), generator=torch.Generator(), device="cpu") * 2 - 1).to(
        device
    )


def _weights(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


hide_from_compiler(sketch, Probe._record, Probe._round, Probe._before_step, Probe._after_step)
