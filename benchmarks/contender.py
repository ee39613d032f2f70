"""A contender that runs a PyTorch workload. turns.py describes the protocol."""

import argparse
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flan_t5
import torch
from gpulab_hook import sampler

Step = Callable[[], None]


def generation(core: int) -> Step:
    return flan_t5.make_step(*flan_t5.load("large", "random", "cuda"))


def training(core: int) -> Step:
    """Build a step of six transformer layers of width 512: 16 sequences of 128, AdamW, fp32."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(16, 128, 512, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()

    step()
    loss = model(batch).sum()
    loss.register_hook(lambda _: os.sched_setaffinity(0, {core}))  # autograd's thread launches too
    loss.backward()
    return step


def profiler(name: str | None) -> Any:
    if name == "cuda":
        return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    return torch.profiler.profile(with_stack=True) if name else contextlib.nullcontext()


def main() -> None:
    workloads = {"generation": generation, "training": training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("steps", type=int)
    parser.add_argument("--torch-profiler", choices=["cuda", "stacks"])
    parser.add_argument("core", type=int)
    parser.add_argument("requests", type=Path)
    parser.add_argument("answers", type=Path)
    options = parser.parse_args()

    step = workloads[options.workload](options.core)

    def turn() -> int:
        # Starting and stopping torch.profiler is not held against it.
        with profiler(options.torch_profiler):
            began = time.perf_counter_ns()
            for _ in range(options.steps):
                with torch.cuda.nvtx.range("step"):
                    step()
            return time.perf_counter_ns() - began

    with options.requests.open() as requests, options.answers.open("w") as answers:
        step()
        sampler.start(sampler.STEPPING_INTERVAL_US)  # if GPULAB_SAMPLER asks for it
        warm_up = turn()
        os.sched_setaffinity(0, {options.core})
        print(warm_up, file=answers, flush=True)
        while requests.readline() == "go\n":
            print(turn(), file=answers, flush=True)


if __name__ == "__main__":
    main()
