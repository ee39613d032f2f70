"""When CUPTI is attached and let go: never where that could harm the program."""

import pytest

from tests.support.native import STARTED

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    ("variables", "at_start"),
    [
        ({}, False),
        ({"WORLD_SIZE": 1, "CUDA_VISIBLE_DEVICES": "3"}, False),
        ({"WORLD_SIZE": 16}, True),
        ({"SLURM_STEP_NUM_TASKS": 2}, True),
        ({"OMPI_COMM_WORLD_SIZE": 2}, True),
        ({"PMI_SIZE": 2}, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, True),
        ({"GPULAB_ATTACH": " Start"}, True),
        ({"GPULAB_ATTACH": "late", "WORLD_SIZE": 2}, False),
    ],
)
def test_a_sleeping_tracer_attaches_at_the_start_where_gpus_may_wait_for_each_other(
    trace, variables, at_start
):
    program = """
        cuda.init()
        print(cuda.calls_of("cuptiSubscribe"), cuda.calls_of("cuptiUnsubscribe"), cuda.is_tracing())
    """

    run = trace(program, GPULAB_CAPTURE="request", **variables)

    assert run.stdout.split() == [str(int(at_start))] * 2 + ["False"]


def test_a_rank_is_known_as_one_though_its_parent_loaded_the_tracer(trace):
    program = """
        cuda.push("in the parent")
        if not os.fork():
            os.environ["WORLD_SIZE"] = "2"
            cuda.init()
            print(cuda.calls_of("cuptiSubscribe")); sys.exit()
        os.wait()
    """

    assert trace(program, GPULAB_CAPTURE="request").stdout == "1\n"


def test_cupti_is_let_go_after_a_window_in_which_the_program_was_idle(trace):
    program = f"""{STARTED}
        time.sleep(0.7)
        assert cuda.calls_of("cuptiActivityDisable") == 0
        until(finalisations)
    """

    assert trace(program, GPULAB_DURATION="200ms").count("kernels") == 0


@pytest.mark.parametrize(
    "variables", [{"GPULAB_DELAY": "300ms"}, {"GPULAB_CAPTURE": "nvtx:window"}]
)
def test_cupti_is_not_attached_while_a_context_is_being_created(trace, variables):
    program = f"""{STARTED}
        threading.Timer(0.3, cuda.push, ["window"]).start()
        cuda.create_context(); time.sleep(0.3)
        until(cuda.is_tracing); cuda.launch("inside"); cuda.sync()
    """

    assert trace(program, **variables).count("kernels WHERE name = 'inside'") == 1


@pytest.mark.parametrize(
    ("deed", "variables", "lets_go"),
    [
        ("in_a_thread(cuda.launch, 'backward')", {}, True),
        ("in_a_thread(cuda.poll, 0); in_a_thread(cuda.sync)", {}, True),
        ("cuda.launch_on(cuda.LEGACY_STREAM)", {}, True),
        ("cuda.launch_on(0, is_extended=True)", {}, True),
        ("pass", {"WORLD_SIZE": 1}, True),
        ("cuda.graph('held up by attaching', 2)", {"STANDIN_UNKNOWN_CALL": "cuGraphLaunch"}, False),
        ("cuda.begin_capture()", {}, False),
        ("cuda.launch_on(77, is_extended=True)", {}, False),
        ("cuda.launch_on(0, context=1)", {}, False),
        ("pass", {"STANDIN_GPUS": 2}, False),
        ("cuda.graph('node', 2)", {}, False),
        ("cuda.capture(0)", {}, False),
        ("cuda.launch_on(77)", {}, False),
        ("threading.Timer(0.1, cuda.sync).start(); cuda.launch('held up')", {}, False),
        ("to_the_windows_end(); cuda.launch_on(77)", {}, False),
        ("pass", {"WORLD_SIZE": 2}, False),
        ("pass", {"GPULAB_DETACH": "never"}, False),
    ],
)
def test_cupti_is_finalised_only_where_that_is_safe(trace, deed, variables, lets_go):
    program = f"""{STARTED}
        cuda.launch("first"); {deed}
        to_the_windows_end(); cuda.sync()
        print(finalisations())
    """

    assert int(trace(program, GPULAB_DURATION="500ms", **variables).stdout) == lets_go


@pytest.mark.parametrize(("version", "lets_go"), [(23, False), (24, True)])
def test_cuda_12s_cupti_is_finalised_from_12_6_on(trace, version, lets_go):
    program = f"""{STARTED}
        until(lambda: not cuda.is_tracing()); cuda.sync()
        print(finalisations())
    """

    assert int(trace(program, GPULAB_DURATION="300ms", STANDIN_VERSION=version).stdout) == lets_go


@pytest.mark.parametrize("threads", [1, 2])
def test_each_thread_has_a_per_thread_stream_of_its_own(trace, threads):
    program = f"""{STARTED}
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
    program = f"""{STARTED}
        to_the_windows_end()
        threading.Timer(0.2, cuda.graph, ["node", 2]).start()
        cuda.sync()
        print(finalisations())
    """

    assert trace(program, GPULAB_DURATION="300ms", STANDIN_FORCED_FLUSH_US=900_000).stdout == "0\n"


def test_a_thread_whose_unhooked_call_ends_meanwhile_joins_in(trace):
    program = f"""{STARTED}
        to_the_windows_end()
        poller = threading.Thread(target=cuda.poll, args=[400_000_000]); poller.start()
        cuda.sync(); poller.join()
        print(finalisations())
    """

    assert trace(program, GPULAB_DURATION="300ms", STANDIN_FINALIZE_US=900_000).stdout == "2\n"


def test_the_next_window_waits_for_the_last_thread_that_is_finalising(trace):
    run = trace(
        f"""{STARTED}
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
    program = f"""{STARTED}
        until(finalisations)
        print(cuda.calls_of("cuptiUnsubscribe"))
    """

    run = trace(program, GPULAB_DURATION="200ms", STANDIN_FAIL="cuptiFinalize:999")

    assert run.stdout == "1\n" and "cuptiFinalize failed" in run.stderr


def test_cupti_stays_attached_once_its_leak_would_add_up(trace):
    program = f"""{STARTED}
        until(lambda: finalisations() == 500)
        windows = cuda.calls_of("cuptiActivityDisable")
        until(lambda: cuda.calls_of("cuptiActivityDisable") > windows + 30)
        print(finalisations())
    """

    assert trace(program, GPULAB_DURATION="1ms", GPULAB_EVERY="50ms").stdout == "500\n"
