"""What the threads of a PyTorch trace were doing, and the forward line of its backward kernels."""

import pytest

from gpulab.readers import pytorch_trace
from gpulab.session.tables import BACKWARD
from tests.support.kineto import MS, event, launch, loop, rank, write
from tests.support.sessions import column, count, read, sampled_ms, stacks_by_kernel

ENGINE = "autograd::engine::evaluate_function: "
ACCUMULATE = "torch::autograd::AccumulateGrad"


@pytest.fixture
def session_of(tmp_path):
    return lambda *events: read(write(tmp_path / "trace.json", list(events)))


def python(function, start, duration, tid=1):
    return event("python_function", f"a.py(1): {function}", start, duration, tid=tid)


def operator(name, start, duration, number, forward_thread=0, tid=1, **args):
    args |= {"Sequence number": number, "Fwd thread id": forward_thread}
    return event("cpu_op", name, start, duration, tid=tid, **args)


def forward(function, start, number, tid=1):
    return [python(function, start, 10, tid), operator("mm", start + 1, 8, number, tid=tid)]


def backward(kernel, start, number, forward_thread=1, tid=2):
    return [
        operator(f"{ENGINE}MmBackward0", start, 500, number, forward_thread, tid),
        operator("MmBackward0", start + 1, 498, number, forward_thread, tid),
        *launch(kernel, start + 2, start + 10, 5, start, tid=tid),
    ]


def paths(session):
    """Each kernel's functions, outermost first."""
    stacks = stacks_by_kernel(session)
    return {name: [frame[1] for frame in reversed(stack)] for name, stack in stacks.items()}


def test_a_thread_with_steps_is_sampled_throughout_and_another_only_while_it_works(session_of):
    session = session_of(
        event("user_annotation", "ProfilerStep#1", 0, 10_000),
        python("load", 1000, 4000),
        event("cpu_op", "aten::stack", 2000, 1000),
        *(python("pin", start, 1000, tid=2) for start in (0, 8000)),
    )

    assert sampled_ms(session) == {
        (1, None, ""): 6,
        (1, None, "load"): 3,
        (1, None, "load > aten::stack"): 1,
        (2, None, "pin"): 2,
    }


def test_a_thread_that_only_launches_is_sampled_in_nothing(session_of):
    events = [*launch("k", 0, 10, 5, 1), *launch("k", 3000, 3010, 5, 2)]

    assert sampled_ms(session_of(*events)) == {(1, None, ""): 3}


def test_a_long_recording_gets_wider_samples_and_waiting_threads_get_the_widest(session_of):
    waiting = [python("wait", 0, 10**9, tid) for tid in range(2, 30)]
    session = session_of(event("user_annotation", "step", 0, 10**9), *waiting)

    assert count(session, "samples") == pytest.approx(100_000, rel=0.01)
    assert count(session, "samples WHERE thread = 1") == pytest.approx(80_000, rel=0.01)
    assert sampled_ms(session)[1, None, "step"] == pytest.approx(10**6, rel=0.001)


def test_the_ranks_of_a_merged_file_share_its_samples(session_of, monkeypatch):
    monkeypatch.setattr(pytorch_trace, "MOST_SAMPLES", 100)
    ranks = [e | {"pid": f"[TP0{n}] {e['pid']}"} for n in (0, 1) for e in rank(n)]

    assert column(session_of(*ranks), "SELECT count(*) FROM samples GROUP BY process") == [50, 50]


def test_collections_and_compiles_are_events_with_the_stack_around_them(session_of):
    session = session_of(
        python("train", 0, 9000),
        event("python_function", "Python GC", 1000, 2000),
        event("user_annotation", "_compile.compile_inner (dynamo_timed)", 4000, 3000),
        event("cpu_op", "bytecode_tracing (dynamo_timed)", 4100, 100),
    )
    rows = "SELECT (kind, duration_ns, function) FROM events JOIN frames ON frame = stack"

    assert sorted(column(session, rows)) == [("compile", 3 * MS, "train"), ("gc", 2 * MS, "train")]


def test_backward_work_follows_the_last_forward_operator_with_its_number(session_of):
    session = session_of(
        *forward("no_grad", 0, 7), *forward("layer", 20, 7), *backward("k", 1000, 7)
    )
    path = ["layer", "mm", BACKWARD, f"{ENGINE}MmBackward0", "MmBackward0"]

    assert paths(session) == {"k": path}
    assert sampled_ms(session)[2, None, " > ".join(path)] == 0.25


def test_a_number_is_looked_up_on_the_thread_that_counted_it(session_of):
    main = [*forward("first", 0, 1), *forward("second", 20, 2)]
    again = [*forward("recomputed", 900, 1, tid=2), *backward("inner", 1000, 1, forward_thread=2)]
    found = paths(session_of(*main, *again, *backward("b", 2000, 2), *backward("a", 3000, 1)))

    outermost = {kernel: path[0] for kernel, path in found.items()}
    assert outermost == {"a": "first", "b": "second", "inner": "recomputed"}


def test_the_caller_of_backward_does_not_hide_the_forward_line(session_of):
    events = [*forward("layer", 0, 7), python("train", 900, 900), *backward("k", 1000, 7, tid=1)]

    assert "train" not in paths(session_of(*events))["k"]


def test_accumulating_a_gradient_follows_the_backward_operator_before_it(session_of):
    accumulate = [
        event("cpu_op", ENGINE + ACCUMULATE, 2000, 50, tid=2),
        event("cpu_op", ACCUMULATE, 2001, 40, tid=2),
        *launch("add", 2002, 2010, 5, 1, tid=2),
    ]
    session = session_of(*forward("layer", 0, 7), *backward("k", 1000, 7), *accumulate)

    assert paths(session)["add"] == ["layer", "mm", BACKWARD, ENGINE + ACCUMULATE, ACCUMULATE]


def test_an_early_release_is_linked_by_its_call_stacks(session_of):
    session = session_of(
        operator("mm", 0, 8, 7, **{"Call stack": "a.py(1): layer"}),
        *backward("k", 1000, 7)[1:],
    )

    assert paths(session) == {"k": ["layer", "mm", BACKWARD, "MmBackward0"]}


@pytest.mark.parametrize(
    "before",
    [
        [python("elsewhere", 0, 5), operator("mm", 10, 8, 7)],
        forward("another", 0, 6),
        forward("later", 5000, 7),
        *(forward("spoilt", 0, number) for number in ("x", [7], 2**64)),
    ],
)
def test_a_backward_stack_stays_without_a_forward_one_that_has_a_source(session_of, before):
    found = paths(session_of(*before, *backward("k", 1000, 7), *loop(steps=1, first=1)))

    assert found["k"] == [f"{ENGINE}MmBackward0", "MmBackward0"]
