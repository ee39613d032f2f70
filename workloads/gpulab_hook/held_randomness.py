"""Makes two runs of a program draw the same numbers, though a fix changes the order of draws."""

from __future__ import annotations

import functools
import itertools
import random
import sys
import zlib
from typing import Any

import torch

from gpulab_hook.patching import hooked, on_import

DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


def hold() -> None:
    seed(0)
    on_import("numpy.random", _hold_numpy)
    on_import("torch._inductor.config", lambda config: setattr(config, "fallback_random", True))
    _turn_dropout_off()
    _hold_loaders()


def seed(number: int) -> None:
    _seed_the_cpu(number)
    torch.cuda.manual_seed_all(number)


def _seed_the_cpu(number: int) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(number)


def _hold_numpy(numpy: Any) -> None:
    create, numbers = numpy.default_rng, itertools.count()
    numpy.default_rng = lambda seed=None: create(next(numbers) if seed is None else seed)
    numpy.seed(0)


def _turn_dropout_off() -> None:
    """Its mask depends on a tensor's layout, and on which kernel draws it."""
    functional = torch.nn.functional
    attend = functional.scaled_dot_product_attention

    def keep_all(input: Any, *_: Any, **_options: Any) -> Any:
        return input

    def attend_to_all(*arguments: Any, **options: Any) -> Any:
        if arguments[4:]:
            return attend(*arguments[:4], 0.0, *arguments[5:], **options)
        return attend(*arguments, **options | {"dropout_p": 0.0})

    for name in DROPOUTS:
        setattr(functional, name, keep_all)
    functional.scaled_dot_product_attention = attend_to_all


def _hold_loaders() -> None:
    """Seed each batch by its indices, so that it is the same whichever process loads it."""
    fetcher, sampler = (
        torch.utils.data._utils.fetch._MapDatasetFetcher,
        torch.utils.data.RandomSampler,
    )
    fetch = fetcher.fetch

    @functools.wraps(fetch)
    def fetch_seeded(self: Any, indices: Any) -> Any:
        numpy = sys.modules.get("numpy.random")
        states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()
        _seed_the_cpu(zlib.crc32(repr(indices).encode()))
        try:
            return fetch(self, indices)
        finally:
            random.setstate(states[0])
            torch.set_rng_state(states[1])
            if numpy:
                numpy.set_state(states[2])

    def give_generator(self: Any, *_: Any, **_options: Any) -> None:
        self.generator = self.generator or torch.Generator().manual_seed(0)

    fetcher.fetch = fetch_seeded
    sampler.__init__ = hooked(give_generator, sampler.__init__)
