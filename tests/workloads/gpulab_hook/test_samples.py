"""How often a step is sampled."""

import importlib
import itertools
from types import SimpleNamespace

import pytest

from tests.support.forking import WORKLOADS


@pytest.mark.parametrize(
    ("step_ms", "intervals_us"), [(1, [200] * 99 + [1000]), (50, [1000, 1000])]
)
def test_quick_steps_are_sampled_more_often_at_first(monkeypatch, step_ms, intervals_us):
    monkeypatch.syspath_prepend(WORKLOADS)
    samples, intervals = importlib.import_module("gpulab_hook.probes.samples"), []
    clock = itertools.count(0, step_ms * 10**6)
    monkeypatch.setattr(samples, "time", SimpleNamespace(perf_counter_ns=lambda: next(clock)))
    monkeypatch.setattr(samples.sampler, "start", intervals.append)
    probe = samples.Probe("", None)

    for _ in range(200):
        with probe.step("auto step"):
            pass

    assert intervals == intervals_us
