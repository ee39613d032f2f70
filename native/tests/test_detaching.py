"""When CUPTI is attached, switched off and let go: never where that could harm the program."""

import pytest

from tests.support.native import UNTIL

pytestmark = pytest.mark.linux

HELPERS = f"""{UNTIL}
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


def test_a_cupti_that_stays_on_after_the_disk_has_failed_takes_no_more_memory(trace):
    program = """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        cuda.init()
        for _ in range(2):
            for _ in range(150_000): cuda.launch("k", 1)
            time.sleep(0.5)
            print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
    """

    run = trace(program, STANDIN_VERSION=26, WORLD_SIZE=2)

    first, second = map(int, run.stdout.split())
    assert "gpulab tracer" in run.stderr and second - first < 10e6


@pytest.mark.parametrize(
    ("version", "ranks", "switched_off"), [(26, 1, True), (26, 2, False), (130001, 2, True)]
)
def test_cuda_12s_cupti_stays_on_between_windows_where_gpus_may_wait_for_each_other(
    trace, version, ranks, switched_off
):
    program = f"""{HELPERS}
        cuda.launch("inside"); time.sleep(1.5)
        cuda.launch("outside"); cuda.sync()
        print(not cuda.is_tracing())
    """

    run = trace(program, GPULAB_DURATION="300ms", STANDIN_VERSION=version, WORLD_SIZE=ranks)

    assert run.stdout == f"{switched_off}\n"
    assert run.column("SELECT name FROM kernels") == ["inside"]


@pytest.mark.parametrize(
    ("deed", "switched_off"),
    [
        ("cuda.graph('node', 2); cuda.launch_on(77)", True),
        ("in_a_thread(cuda.launch, 'backward')", True),
        ("threading.Timer(1.1, cuda.slow_copy).start()", True),
        ("threading.Timer(0.1, cuda.sync).start(); cuda.launch('held up')", False),
        ("threading.Timer(1.1, cuda.load).start()", False),
    ],
)
def test_cuda_12s_cupti_is_switched_off_only_by_a_thread_that_has_the_gpu_to_itself(
    trace, deed, switched_off
):
    program = f"""{HELPERS}
        cuda.launch("first"); {deed}
        time.sleep(1.5)
        assert cuda.is_tracing()
        cuda.sync()
        print(not cuda.is_tracing())
    """

    assert trace(program, GPULAB_DURATION="300ms", STANDIN_VERSION=26).stdout == f"{switched_off}\n"


def test_cupti_is_let_go_after_a_window_in_which_the_program_was_idle(trace):
    program = f"""{HELPERS}
        time.sleep(0.7)
        assert cuda.calls_of("cuptiActivityDisable") == 0
        until(finalisations)
    """

    assert trace(program, GPULAB_DURATION="200ms").count("kernels") == 0


@pytest.mark.parametrize("variables", [{}, {"GPULAB_DURATION": "200ms"}])
def test_no_buffer_is_asked_back_while_cuda_starts(trace, variables):
    program = f"""{HELPERS}
        assert cuda.calls_of("cuptiActivityFlushAll") == 0
        until(lambda: cuda.calls_of("cuptiActivityFlushAll"))
    """

    run = trace(program, STANDIN_STARTING_US=700_000, **variables)

    assert run.column("SELECT name FROM devices") == ["Stand-in GPU"]


@pytest.mark.parametrize(
    ("meanwhile", "disabling_us"),
    [
        ("cuda.launch('held up')", 0),
        ("time.sleep(0.8); cuda.launch('held up')", 1_000_000),
    ],
    ids=["inside a launch", "about to launch"],
)
def test_a_thread_that_launches_as_cupti_is_switched_off_is_traced_in_the_next_window(
    trace, meanwhile, disabling_us
):
    program = f"""
        cuda.init(); cuda.profiler(1); cuda.launch("first", 300_000_000); cuda.profiler(0)
        {meanwhile}
        while cuda.is_tracing():
            time.sleep(0.01)
        cuda.profiler(1); cuda.launch("second"); cuda.sync()
    """

    run = trace(program, GPULAB_CAPTURE="profiler-api", STANDIN_DISABLE_US=disabling_us)

    assert run.column("SELECT name FROM kernels ORDER BY start_ns") == ["first", "second"]


@pytest.mark.parametrize(
    ("call", "version", "waits"),
    [("slow_copy", 130001, True), ("slow_memset", 130400, True), ("slow_copy", 130500, False)],
)
def test_a_cupti_that_would_leak_is_not_switched_off_inside_a_copy(trace, call, version, waits):
    program = f"""
        cuda.init(); cuda.profiler(1); cuda.launch("first", 300_000_000); cuda.profiler(0)
        cuda.{call}()
        while cuda.is_tracing():
            time.sleep(0.01)
        print(cuda.calls_of("switched inside a call") == 0)
    """

    run = trace(program, GPULAB_CAPTURE="profiler-api", STANDIN_VERSION=version)

    assert run.stdout == f"{waits}\n"


def test_a_copy_waits_while_a_cupti_that_would_leak_is_switched_on(trace):
    program = """
        cuda.init()
        copier = threading.Timer(0.2, cuda.slow_copy); copier.start()
        cuda.profiler(1); copier.join()
        print(cuda.calls_of("switched inside a call"))
    """

    assert trace(program, GPULAB_CAPTURE="profiler-api", STANDIN_ENABLE_US=700_000).stdout == "0\n"


def test_a_window_opens_though_another_thread_stays_inside_a_copy(trace):
    program = """
        cuda.init()
        copier = threading.Thread(target=cuda.slow_copy); copier.start()
        time.sleep(0.1); cuda.profiler(1); cuda.launch("inside")
        print(copier.is_alive()); cuda.sync()
    """

    run = trace(program, GPULAB_CAPTURE="profiler-api")

    assert (run.stdout, run.column("SELECT name FROM kernels")) == ("True\n", ["inside"])


@pytest.mark.parametrize(
    ("capture", "opening"), [("profiler-api", "profiler(1)"), ("nvtx:window", "push('window')")]
)
def test_what_is_launched_while_cupti_is_switched_on_is_not_in_the_window(trace, capture, opening):
    program = f"""
        cuda.init()
        threading.Timer(0.2, cuda.launch, ["too early"]).start()
        cuda.{opening}; cuda.launch("inside"); cuda.sync()
    """

    run = trace(program, GPULAB_CAPTURE=capture, STANDIN_ENABLE_US=900_000, STANDIN_VERSION=130500)

    assert run.count("calls WHERE kind = 'launch'") == run.count("kernels") == 1


@pytest.mark.parametrize(
    "variables", [{"GPULAB_DELAY": "300ms"}, {"GPULAB_CAPTURE": "nvtx:window"}]
)
def test_cupti_is_not_attached_while_a_context_is_being_created(trace, variables):
    program = f"""{HELPERS}
        threading.Timer(0.3, cuda.push, ["window"]).start()
        cuda.create_context(); time.sleep(0.3)
        until(cuda.is_tracing); cuda.launch("inside"); cuda.sync()
    """

    assert trace(program, **variables).count("kernels WHERE name = 'inside'") == 1


def test_cupti_is_switched_off_under_a_thread_that_is_always_inside_a_launch(trace):
    program = """
        cuda.init(); cuda.launch("first")
        for _ in range(50):
            cuda.launch("held up")
            if not cuda.is_tracing():
                print("off"); break
    """

    assert trace(program, GPULAB_DURATION="300ms").stdout == "off\n"


def test_a_launch_that_finalising_cut_short_does_not_keep_cupti_on(trace):
    program = f"""{HELPERS}
        to_the_windows_end()
        threading.Timer(0.1, cuda.launch, ["held up"]).start()
        cuda.sync()
        until(cuda.is_tracing); until(lambda: not cuda.is_tracing())
        print(finalisations())
    """

    run = trace(program, GPULAB_DURATION="300ms", GPULAB_EVERY="2s", STANDIN_FINALIZE_US=400_000)

    assert run.stdout == "1\n"


def test_an_exit_while_cuda_starts_asks_for_no_buffer(trace):
    program = """
        threading.Thread(target=cuda.init, daemon=True).start()
        while not cuda.is_tracing():
            time.sleep(0.01)
    """

    assert trace(program, STANDIN_STARTING_US=60_000_000).count("devices") == 0


@pytest.mark.parametrize("version", [26, 130001])
def test_a_launch_that_is_seen_long_after_its_window_has_its_kernel_or_is_left_out(trace, version):
    program = """
        cuda.init(); cuda.profiler(1); cuda.launch("first")
        late = threading.Thread(target=cuda.launch, args=["told late"]); late.start()
        time.sleep(0.1); cuda.launch("last"); cuda.profiler(0); late.join(); cuda.sync()
    """

    run = trace(program, GPULAB_CAPTURE="profiler-api", STANDIN_VERSION=version)

    assert run.count("calls WHERE kind = 'launch'") == run.count("kernels") >= 2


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
    program = f"""{HELPERS}
        cuda.launch("first"); {deed}
        to_the_windows_end(); cuda.sync()
        print(finalisations())
    """

    assert int(trace(program, GPULAB_DURATION="500ms", **variables).stdout) == lets_go


@pytest.mark.parametrize(("version", "lets_go"), [(23, False), (24, True)])
def test_cuda_12s_cupti_is_finalised_from_12_6_on(trace, version, lets_go):
    program = f"""{HELPERS}
        until(lambda: not cuda.is_tracing()); cuda.sync()
        print(finalisations())
    """

    assert int(trace(program, GPULAB_DURATION="300ms", STANDIN_VERSION=version).stdout) == lets_go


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


def test_cupti_stays_attached_once_its_leak_would_add_up(trace):
    program = f"""{HELPERS}
        until(lambda: finalisations() == 500)
        windows = cuda.calls_of("cuptiActivityDisable")
        until(lambda: cuda.calls_of("cuptiActivityDisable") > windows + 30)
        print(finalisations())
    """

    assert trace(program, GPULAB_DURATION="1ms", GPULAB_EVERY="50ms").stdout == "500\n"
