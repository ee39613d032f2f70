"""When CUPTI lets the tracer down, the trace says so, and the rest is not taken for an idle GPU."""

import time

import pytest

from gpulab.analysis.summary import summarise

pytestmark = pytest.mark.linux

STEPS = """
    cuda.init()
    for step in range(12):
        cuda.push("step")
        if step == 6:
            {}
        cuda.launch("work", 20_000_000); cuda.sync(); cuda.pop()
"""


@pytest.mark.parametrize(
    ("trouble", "warning"),
    [
        ("cuda.launch('fatal')", "CUPTI failed (as planned), so the trace ends there"),
        ("cuda.start_another_profiler()", "another profiler"),
    ],
    ids=["a fatal error", "another profiler"],
)
def test_only_the_steps_before_the_trouble_are_measured(trace, trouble, warning):
    summary = summarise(trace(STEPS.format(trouble)).session)

    assert (summary["steps"]["count"], summary["steps"]["gpu_busy_ns"]) == (5, 20e6)
    assert any(warning in message for message in summary["warnings"])


@pytest.mark.parametrize(
    ("deed", "is_lost"),
    [("cuda.launch('untraced')", True), ("cuda.launch('untraced'); cuda.graph('node', 1)", False)],
    ids=["lost", "captured into a graph"],
)
def test_a_launch_whose_kernel_is_missing_is_not_taken_for_an_idle_gpu(trace, deed, is_lost):
    summary = summarise(trace(STEPS.format(deed)).session)

    assert ("no kernel for 1 launch" in str(summary["warnings"])) == is_lost
    assert summary["steps"]["count"] == 11 - is_lost


def test_a_record_that_cannot_be_read_is_counted(trace):
    run = trace("cuda.init(); cuda.launch('first'); cuda.launch('incomplete'); cuda.sync()")

    assert (run.count("kernels"), run.column("SELECT count FROM losses")) == (1, [1])


def test_kernels_have_the_clock_of_their_launches_where_cuptis_own_is_another(trace):
    run = trace(
        "cuda.init(); cuda.launch('k'); cuda.sync()", STANDIN_CLOCK=time.CLOCK_MONOTONIC_RAW
    )

    (delay,) = run.column(
        "SELECT k.start_ns - c.start_ns FROM kernels k JOIN calls c USING (correlation)"
    )
    assert 0 <= delay < 60e9


def test_a_cupti_that_can_deadlock_is_never_switched_off(trace):
    run = trace(
        """
        cuda.init(); cuda.profiler(1); cuda.launch("inside"); cuda.sync(); cuda.profiler(0)
        time.sleep(0.6); cuda.launch("outside"); cuda.sync()
        print(cuda.calls_of("cuptiActivityDisable"))
        """,
        STANDIN_VERSION=130000,
        GPULAB_CAPTURE="profiler-api",
    )

    assert (run.stdout, run.column("SELECT name FROM kernels")) == ("0\n", ["inside"])


def test_that_cupti_is_not_left_on_in_continuous_mode(trace):
    program = "cuda.init(); print(cuda.calls_of('cuptiSubscribe'))"
    run = trace(program, STANDIN_VERSION=130000, GPULAB_DURATION="1s", GPULAB_EVERY="9s")

    assert run.stdout == "0\n" and "13.0.85 or newer" in run.stderr
