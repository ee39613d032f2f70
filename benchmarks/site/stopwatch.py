"""Times a program without gpulab. The program calls `tick` once in each step.

GPULAB_STOPWATCH holds the steps to skip and those to time. The mean is printed, in nanoseconds.
"""

import itertools
import os
import time

import bench_quiet
import torch

COMPILING_STEPS = 6
SKIPPED, TIMED = map(int, os.environ["GPULAB_STOPWATCH"].split())
_steps, _times = itertools.count(-COMPILING_STEPS), list[int]()


def tick(*_: object, **_options: object) -> None:
    step = next(_steps)
    if (step <= 0 or step in (SKIPPED, SKIPPED + TIMED)) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if step == 0:
        bench_quiet.begin()
    if step in (SKIPPED, SKIPPED + TIMED):
        _times.append(time.perf_counter_ns())
    if step == SKIPPED + TIMED:
        bench_quiet.end()
        print(f"\nstopwatch: {(_times[1] - _times[0]) // TIMED}", flush=True)
        os._exit(0)
