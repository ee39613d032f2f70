"""Letting go of CUPTI between windows, where that is safe."""

import pytest

pytestmark = pytest.mark.linux

HELPERS = """
        def until(condition):
            while not condition():
                cuda.launch("waiting"); cuda.sync(); time.sleep(0.002)
        def in_a_thread(call, *arguments):
            thread = threading.Thread(target=call, args=arguments); thread.start(); thread.join()
        def to_the_windows_end():
            while cuda.is_tracing():
                cuda.launch("inside"); time.sleep(0.002)
            time.sleep(0.1)
        def finalisations():
            return cuda.calls_of("cuptiFinalize")
        cuda.init()
"""


def test_cupti_is_let_go_after_a_window_in_which_the_program_was_idle(trace):
    program = f"""{HELPERS}
        while cuda.is_tracing():
            time.sleep(0.01)
        until(finalisations)
    """

    assert trace(program, GPULAB_DURATION="200ms").count("kernels") == 0


@pytest.mark.parametrize(
    ("deed", "variables", "lets_go"),
    [
        ("in_a_thread(cuda.launch, 'backward')", {}, True),
        ("in_a_thread(cuda.poll, 0); in_a_thread(cuda.sync)", {}, True),
        ("cuda.launch_on(cuda.LEGACY_STREAM)", {}, True),
        ("pass", {"WORLD_SIZE": 1}, True),
        ("cuda.graph('node', 2)", {}, False),
        ("cuda.capture(0)", {}, False),
        ("cuda.launch_on(77)", {}, False),
        ("to_the_windows_end(); cuda.launch_on(77)", {}, False),
        ("pass", {"WORLD_SIZE": 2}, False),
        ("pass", {"STANDIN_VERSION": 22}, False),
        ("pass", {"GPULAB_DETACH": "never"}, False),
    ],
)
def test_cupti_is_finalised_only_where_that_is_safe(trace, deed, variables, lets_go):
    program = f"""{HELPERS}
        cuda.launch("first"); {deed}
        to_the_windows_end(); cuda.sync()
        print(finalisations())
    """

    assert int(trace(program, GPULAB_DURATION="500ms", **variables).stdout) == lets_go


@pytest.mark.parametrize("threads", [1, 2])
def test_each_thread_has_a_per_thread_stream_of_its_own(trace, threads):
    program = f"""{HELPERS}
        cuda.launch_on(cuda.PER_THREAD_STREAM)
        if {threads} == 2:
            in_a_thread(cuda.launch_on, cuda.PER_THREAD_STREAM)
        while cuda.is_tracing():
            time.sleep(0.01)
        time.sleep(0.1); cuda.sync()
        print(finalisations())
    """

    assert int(trace(program, GPULAB_DURATION="300ms").stdout) == (threads == 1)


def test_a_graph_that_comes_during_the_last_flush_keeps_cupti_attached(trace):
    program = f"""{HELPERS}
        to_the_windows_end()
        threading.Timer(0.2, cuda.graph, ["node", 2]).start()
        cuda.sync()
        print(finalisations())
    """

    assert trace(program, GPULAB_DURATION="300ms", STANDIN_FORCED_FLUSH_US=900_000).stdout == "0\n"


def test_a_thread_whose_unhooked_call_ends_meanwhile_joins_in(trace):
    program = f"""{HELPERS}
        to_the_windows_end()
        poller = threading.Thread(target=cuda.poll, args=[400_000_000]); poller.start()
        cuda.sync(); poller.join()
        print(finalisations())
    """

    assert trace(program, GPULAB_DURATION="300ms", STANDIN_FINALIZE_US=900_000).stdout == "2\n"


def test_the_next_window_waits_for_the_last_thread_that_is_finalising(trace):
    run = trace(
        f"""{HELPERS}
        to_the_windows_end()
        threading.Thread(target=cuda.poll, args=[700_000_000]).start()
        cuda.sync()
        until(lambda: finalisations() == 2)
        until(cuda.is_tracing); time.sleep(0.05)
        cuda.launch("in the next window"); cuda.sync()
    """,
        GPULAB_DURATION="1s",
        GPULAB_EVERY="2.4s",
        STANDIN_FINALIZE_US=1_000_000,
    )

    assert run.count("kernels WHERE name = 'in the next window'") == 1


def test_a_failure_to_finalise_ends_the_trace_and_says_so(trace):
    program = f"""{HELPERS}
        until(finalisations)
        print(cuda.calls_of("cuptiUnsubscribe"))
    """

    run = trace(program, GPULAB_DURATION="200ms", STANDIN_FAIL="cuptiFinalize:999")

    assert run.stdout == "1\n" and "cuptiFinalize failed" in run.stderr
