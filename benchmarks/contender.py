"""A contender that runs a PyTorch workload. turns.py describes the protocol."""

import argparse
import contextlib
import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gpulab_hook import sampler

Step = Callable[[], None]
UNPINNED_TURNS = 3  # after a tracer is loaded, or the threads that it starts would share the core


def generation(core: int, on_token: Callable[[], None] | None = None) -> Step:
    import flan_t5  # which takes seconds

    model, tokens = flan_t5.load("large", "random", "cuda")
    if on_token:
        model.lm_head.register_forward_hook(lambda *_: on_token())
    return flan_t5.make_step(model, tokens)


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


def serving(core: int) -> Step:
    """Build a request to a server: eight tokens in, a graph of twelve bf16 layers, eight out."""
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    layers = torch.nn.TransformerEncoder(layer, 12)
    model = torch.nn.Sequential(torch.nn.Embedding(1024, 1024), layers)
    model = model.to("cuda", torch.bfloat16).eval().requires_grad_(False)
    request = torch.randint(1024, (8, 1)).pin_memory()
    tokens, graph, stream = request.cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(tokens)  # cuBLAS sets itself up for a stream, which it cannot do in a capture
    with torch.cuda.graph(graph, stream=stream):
        answer = model(tokens).argmax(-1)

    def step() -> None:
        tokens.copy_(request, non_blocking=True)
        graph.replay()
        answer.tolist()

    return step


def profiler(name: str | None) -> Any:
    if name == "cuda":
        return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    return torch.profiler.profile(with_stack=True) if name else contextlib.nullcontext()


class Turn:
    """The contender's side of the protocol."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._requests, self._answers = options.requests.open(), options.answers.open("w")
        self.is_warm, self._began = False, 0
        self.marks_steps = "GPULAB_BENCH_LOADS_LATER" not in os.environ
        self._cores, self._core, self._pins_in = os.sched_getaffinity(0), options.core, 0

    def hand_over(self, time_ns: int | None = None) -> None:
        """End this turn, and wait for the next."""
        if self.is_warm:
            print(time_ns or time.perf_counter_ns() - self._began, file=self._answers, flush=True)
            while (request := self._requests.readline()).startswith("load "):
                self._load(json.loads(request.removeprefix("load ")))
            if request != "go\n":
                sys.exit()
            if self._pins_in == 0:
                os.sched_setaffinity(0, {self._core})
            self._pins_in -= 1
            self._began = time.perf_counter_ns()

    def _load(self, variables: dict[str, str]) -> None:
        """Do as the driver does when CUDA starts. NVTX reads its variable at the first mark."""
        os.environ.update(variables)
        os.sched_setaffinity(0, self._cores)
        self._pins_in, self.marks_steps = UNPINNED_TURNS, True
        if library := variables.get("CUDA_INJECTION64_PATH"):
            ctypes.CDLL(library).InitializeInjection()
        sampler.SETTINGS = json.loads(variables.get("GPULAB_SAMPLER", "{}"))
        sampler.start(sampler.STEPPING_INTERVAL_US)


def main() -> None:
    workloads = {"generation": generation, "training": training, "serving": serving}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*workloads, "tokens"])
    parser.add_argument("steps", type=int)
    parser.add_argument("--torch-profiler", choices=["cuda", "stacks"])
    parser.add_argument("core", type=int)
    parser.add_argument("requests", type=Path)
    parser.add_argument("answers", type=Path)
    options = parser.parse_args()

    turn, by_token = Turn(options), options.workload == "tokens"
    if by_token:
        step = generation(options.core, turn.hand_over)
    else:
        step = workloads[options.workload](options.core)

    def take_steps() -> int:
        # Starting and stopping torch.profiler is not held against it.
        with profiler(options.torch_profiler):
            began = time.perf_counter_ns()
            for _ in range(options.steps):
                with (
                    torch.cuda.nvtx.range("step") if turn.marks_steps else contextlib.nullcontext()
                ):
                    step()
            return time.perf_counter_ns() - began

    step()
    time_ns = take_steps()
    turn.is_warm = True
    turn.hand_over(time_ns)
    while True:
        time_ns = take_steps()
        if not by_token:
            turn.hand_over(time_ns)


if __name__ == "__main__":
    main()
