"""Keeps the machine quiet while gpulab's hook measures steps."""

import os
from typing import Any

import bench_quiet


def follow_steps(step_counter: Any) -> None:
    steps = step_counter.Steps

    def before_step(self: Any) -> None:
        probes = self.settings["probes"]
        # Starting torch.profiler is slow, and is done in the last step of the warm-up.
        steps_early = 0 if "torch_profiler" in probes else 1
        is_due = self._warmup <= steps_early and not self.is_measuring
        if is_due and "proof" not in probes:
            bench_quiet.begin()
        elif not bench_quiet.lasts():
            step_counter.synchronize()  # so that little is queued when another job's turn comes

    steps.begin = hooked(before_step, steps.begin, first=True)
    for name in ("start_over", "_finish"):
        setattr(steps, name, hooked(let_others_run, getattr(steps, name), first=True))


def follow_profiler(probe: Any) -> None:
    probe.Probe._save = hooked(let_others_run, probe.Probe._save, first=True)


def let_others_run(*_: Any, **_options: Any) -> None:
    bench_quiet.end()


if "GPULAB_HOOK" in os.environ:
    from gpulab_hook.patching import hooked, on_import

    on_import("gpulab_hook.step_counter", follow_steps)
    on_import("gpulab_hook.probes.torch_profiler", follow_profiler)
