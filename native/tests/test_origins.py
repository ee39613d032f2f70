"""Work whose launch does not say what caused it: graphs, the backward pass, and slow calls."""

import pytest

from tests.support.forking import workload_python
from tests.support.sessions import stacks_by_kernel

pytestmark = pytest.mark.linux

TRAINING = """
import threading, torch, cuda

class Launching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name
        cuda.launch(name)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        cuda.launch(ctx.name + "_backward")
        return gradient, None

def encode(x): return Launching.apply(x, "encode")
def decode(x): return Launching.apply(x.view(2, 2).t(), "decode")
def learn(loss): loss.backward()

cuda.init()
x = torch.ones(4, requires_grad=True)
for _ in range(3):
    hidden = encode(x)
    with torch.no_grad():
        cuda.launch("unrelated")
    elsewhere = threading.Thread(target=learn, args=[decode(hidden).sum()])
    elsewhere.start(), elsewhere.join()
cuda.sync()
"""


def test_a_backward_kernel_gets_the_stack_of_its_forward_operator(trace):
    run = trace([workload_python(), "-c", TRAINING])

    stacks = stacks_by_kernel(run.session)
    for name in ("encode", "decode"):
        forward, backward = stacks[name], stacks[f"{name}_backward"]
        inside, (mark, *origin) = backward[: -len(forward) - 1], backward[-len(forward) - 1 :]
        assert origin == forward
        assert mark[1] == "(backward)"
        assert [function for _, function, _ in inside][:2] == ["launch", "Launching.backward"]
    assert "(backward)" not in str(stacks["unrelated"])


def test_a_graphs_kernels_get_the_stacks_that_captured_them(trace):
    run = trace("""
        def attend(): cuda.capture(0)
        def project(): cuda.capture(1)
        cuda.init(); attend(); project()
        cuda.graph("replayed", 3); cuda.sync()
    """)

    captured_in = run.column(
        "SELECT function FROM kernels LEFT JOIN frames ON frame = stack ORDER BY start_ns"
    )
    assert captured_in == ["attend", "project", None]


def test_a_call_that_frees_memory_is_recorded_with_its_stack(trace):
    run = trace("""
        def tidy(): cuda.free(2_000_000)
        cuda.init(); tidy(); cuda.launch("k"); cuda.sync()
    """)

    (call,) = run.session.query("FROM calls JOIN frames ON frame = stack WHERE kind = 'memory'")
    assert (call["api"], call["function"]) == ("cuMemFree_v2", "tidy")
    assert call["duration_ns"] >= 2_000_000
