"""One small program for each way of using CUDA. Each does its work in three steps of ten calls."""

import multiprocessing
import sys
import threading
import time


def in_steps(work, synchronise, push, pop):
    for name in ("warmup", "step", "step", "step"):
        push(name)
        for _ in range(10):
            work()
        synchronise()
        pop()


def in_torch_steps(work):
    import torch

    in_steps(work, torch.cuda.synchronize, torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop)


def ones():
    import torch

    return torch.ones(1024, device="cuda")


def eager():
    x = ones()
    in_torch_steps(lambda: x.add_(1))


def autograd():
    x, gradient = ones().requires_grad_(), ones()
    import torch

    in_torch_steps(lambda: torch.autograd.grad(x.exp(), x, gradient))
    time.sleep(0.5)  # PyTorch aborts if Python ends while its backward thread still wants the GIL


def compiled():
    import torch

    fused, x = torch.compile(lambda x: (x.sin() + 1).relu()), ones()
    in_torch_steps(lambda: fused(x))


def captured_graph(x):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5):
            x.add_(1)
    return graph


def graphs():
    x = ones()
    graph = captured_graph(x)
    in_torch_steps(lambda: graph.replay())


def streams():
    import torch

    def on_own_stream(stream, x):
        with torch.cuda.stream(stream):
            x.add_(1)

    lanes = [(torch.cuda.Stream(), ones()) for _ in range(4)]

    def work():
        threads = [threading.Thread(target=on_own_stream, args=lane) for lane in lanes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    in_torch_steps(work)


def loader():
    import torch

    ones()  # the workers are forked from a process that already has CUDA
    data = torch.utils.data.DataLoader(
        torch.ones(40, 256), num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = iter(data)
    in_torch_steps(lambda: next(batches).cuda(non_blocking=True).add_(1).cpu())


def children():
    workers = [multiprocessing.get_context("spawn").Process(target=eager) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def with_cupy():
    import cupy

    x, nvtx = cupy.ones(1024), cupy.cuda.nvtx
    in_steps(lambda: cupy.sin(x), cupy.cuda.Device().synchronize, nvtx.RangePush, nvtx.RangePop)


def with_jax():
    import jax

    fused, x = jax.jit(lambda x: jax.numpy.sin(x) + 1), jax.numpy.ones(1024)
    for _ in range(40):
        fused(x).block_until_ready()


def long_running():
    """Threads, graph replays and new captures, while tracing comes and goes. The sums must hold."""
    import torch

    until, wrong = time.monotonic() + 12, []

    def serve():
        with torch.cuda.stream(torch.cuda.Stream()):
            x, expected = ones(), 1
            while time.monotonic() < until:
                for _ in range(50):
                    x.add_(1)
                expected += 50
                if x[0].item() != expected:
                    wrong.append(expected)

    y, replays = ones(), 0
    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        while time.monotonic() < until:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            y.add_(1)
            time.sleep(0.02)
            graph.capture_end()
            for _ in range(300):
                graph.replay()
                replays += 1
                side.synchronize()
    for thread in threads:
        thread.join()
    print("correct" if not wrong and y[0].item() == 1 + replays else "wrong")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
