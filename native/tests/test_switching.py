"""When an attached CUPTI is switched on, flushed and switched off."""

import pytest

from tests.support.native import STARTED

pytestmark = pytest.mark.linux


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
    program = f"""{STARTED}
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
    program = f"""{STARTED}
        cuda.launch("first"); {deed}
        time.sleep(1.5)
        assert cuda.is_tracing()
        cuda.sync()
        print(not cuda.is_tracing())
    """

    assert trace(program, GPULAB_DURATION="300ms", STANDIN_VERSION=26).stdout == f"{switched_off}\n"


@pytest.mark.parametrize("variables", [{}, {"GPULAB_DURATION": "200ms"}])
def test_no_buffer_is_asked_back_while_cuda_starts(trace, variables):
    program = f"""{STARTED}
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
    program = f"""{STARTED}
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
