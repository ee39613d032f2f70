"""Whatever goes wrong, the program's output and exit code stay as they were."""

import shutil
import signal

import pytest

from gpulab.analysis.summary import summarise
from gpulab.report.wording import cautions

pytestmark = pytest.mark.linux

ORDINARY = """
    cuda.init()
    cuda.push("step"); cuda.launch("k"); cuda.sync(); cuda.pop()
    print("result")
    sys.exit(3)
"""


def assert_only_one_line(run, naming):
    assert run.stdout == "result\n"
    (line,) = run.stderr.splitlines()
    assert line.startswith("gpulab tracer: ")
    assert naming in line


@pytest.mark.parametrize(
    ("variables", "naming"),
    [
        ({"STANDIN_FAIL": "cuptiGetVersion:999"}, "cuptiGetVersion"),
        ({"STANDIN_FAIL": "cuptiSubscribe:15"}, "cuptiSubscribe"),
        ({"STANDIN_FAIL": "cuptiSubscribe:39"}, "another profiler"),
        ({"STANDIN_FAIL": "cuptiEnableCallback:1"}, "cuptiEnableCallback"),
        ({"STANDIN_FAIL": "cuptiActivityRegisterCallbacks:1"}, "RegisterCallbacks"),
        ({"STANDIN_FAIL": "cuptiActivityEnable:999"}, "cuptiActivityEnable"),
        ({"STANDIN_VERSION": "17"}, "CUDA 12 or 13"),
        ({"GPULAB_CUPTI": "/no/such/libcupti.so"}, "/no/such/libcupti.so"),
        ({"GPULAB_CUPTI": "libm.so.6"}, "has no cupti"),
    ],
)
def test_a_cupti_that_fails_costs_one_line_and_the_trace_says_why(trace, variables, naming):
    run = trace(ORDINARY, status=3, **variables)

    assert_only_one_line(run, naming)
    assert naming in run.column("FROM warnings")[0]


@pytest.mark.parametrize(
    "variables",
    [
        {"GPULAB_STACKS": "pyhton"},
        {"GPULAB_ATTACH": "early"},
        {"GPULAB_CAPTURE": "nvtx:"},
        {"GPULAB_DELAY": "1,5s"},
        {"GPULAB_DURATION": "-1"},
        {"GPULAB_DURATION": "9" * 400},
        {"GPULAB_EVERY": "10s"},
        {"GPULAB_MAX_DISK": "500"},
        {"GPULAB_CAPTURE": "profiler-api", "GPULAB_DELAY": "1s"},
    ],
)
def test_a_bad_setting_costs_one_line(trace, variables):
    run = trace(ORDINARY, status=3, **variables)

    assert_only_one_line(run, next(iter(variables)))
    assert not run.folder.exists()


def test_an_unwritable_folder_costs_one_line(trace):
    run = trace(ORDINARY, status=3, GPULAB_TRACE_DIR="/dev/null/trace")

    assert_only_one_line(run, "cannot write /dev/null/trace")


def test_a_full_disk_costs_one_line_stops_cupti_and_keeps_what_was_written(trace):
    run = trace("""
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        cuda.init()
        while cuda.is_tracing():
            for _ in range(100): cuda.launch("k")
            time.sleep(0.01)
        print("result")
    """)

    assert_only_one_line(run, "cannot write")
    assert run.count("kernels") > 1000
    assert any("read only in part" in message for message in run.column("FROM warnings"))


def test_a_diagnostic_into_a_closed_pipe_does_not_kill_the_program(trace):
    program = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2)
        cuda.init(); print("result")
    """

    assert trace(program, GPULAB_STACKS="wrong").stdout == "result\n"


def test_a_program_that_reuses_our_descriptors_never_gets_our_bytes(trace, tmp_path):
    run = trace(
        """
        cuda.init(); cuda.launch("before"); time.sleep(0.3)
        os.closerange(3, 100)
        files = [os.open("mine", os.O_WRONLY | os.O_CREAT) for _ in range(20)]
        os.chdir("/")
        cuda.launch("after"); cuda.sync()
    """,
        GPULAB_TRACE_DIR="trace",
    )

    assert (tmp_path / "mine").read_bytes() == b""
    assert run.column("SELECT name FROM kernels ORDER BY start_ns") == ["before", "after"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("os._exit(5)", 5),
        ("os.abort()", -signal.SIGABRT),
    ],
)
def test_finished_work_reaches_the_disk_while_the_gpu_is_still_busy(trace, ending, status):
    """The queue holds a minute of work, so a tracer that waits for it to drain writes nothing."""
    run = trace(
        f"""
        import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        cuda.init()
        for _ in range(3000): cuda.launch("slow", 20_000_000)
        time.sleep(2.5)
        {ending}
    """,
        status=status,
    )

    assert run.count("calls") == 3000
    assert run.count("kernels") > 0
    assert "last second may be missing" in run.column("FROM warnings")[0]


def test_memory_is_bounded_and_every_dropped_record_is_counted_and_shown(trace):
    run = trace("""
        def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        before = peak()
        cuda.init()
        cuda.launch("blocks the queue", 10**12)
        for _ in range(100): cuda.graph("stuck", 10_000)
        print(peak() - before)
    """)

    assert int(run.stdout) < 64e6
    summary = summarise(run.session)
    assert summary["kernels"]["count"] + summary["tracing"]["lost_records"] == 1_000_001
    assert any("records were lost: CUPTI had no buffer" in line for line in cautions(summary))


def test_endless_distinct_names_start_new_segments_instead_of_growing(trace):
    run = trace("""
        for request in range(150_000):
            cuda.push(f"request {request}"); cuda.pop()
    """)

    assert len(list(run.folder.iterdir())) > 2
    (lost,) = run.column("SELECT coalesce(sum(count), 0) FROM losses")
    (names,) = run.column("SELECT count(DISTINCT name) FROM ranges")
    assert 150_000 - lost <= names <= 150_000


def test_profiler_start_and_stop_in_a_loop_cause_no_flush(trace):
    run = trace("""
        cuda.init()
        for _ in range(5000):
            cuda.profiler(1); cuda.launch("k"); cuda.profiler(0)
        cuda.sync()
        for function in ("flush in main thread", "cuptiActivityDisable", "cuptiActivityFlushAll"):
            print(cuda.calls_of(function))
    """)

    flushes_in_loop, disables, all_flushes = map(int, run.stdout.split())
    assert (flushes_in_loop, disables) == (0, 0)
    assert all_flushes < 1000  # the writer has its own, five a second
    assert run.count("kernels") == 5000


def test_the_processs_own_cupti_wins_over_the_one_on_the_library_path(trace, plain_build, tmp_path):
    own = shutil.copy(plain_build.standins / "libcupti.so.13", tmp_path / "libcupti.so.12")
    run = trace(f"import ctypes; ctypes.CDLL('{own}'); cuda.init(); cuda.launch('k'); cuda.sync()")

    assert run.column("SELECT cupti FROM processes")[0].startswith(str(own))
    assert run.count("kernels") == 1


def test_a_cuda_12_program_gets_the_cupti_12_from_its_own_wheels(trace, plain_build, tmp_path):
    runtime, cupti = tmp_path / "nvidia/cuda_runtime/lib", tmp_path / "nvidia/cuda_cupti/lib"
    for folder, name in ((runtime, "libcudart.so.12"), (cupti, "libcupti.so.12")):
        folder.mkdir(parents=True)
        shutil.copy(plain_build.standins / "libcupti.so.13", folder / name)
    run = trace(f"import ctypes; ctypes.CDLL('{runtime}/libcudart.so.12'); cuda.init()")

    assert "cuda_cupti/lib/libcupti.so.12" in run.column("SELECT cupti FROM processes")[0]


def test_the_writer_does_not_keep_a_finished_program_alive(trace):
    run = trace("import ctypes; cuda.push('r'); cuda.pop(); ctypes.CDLL(None).pthread_exit(None)")

    assert run.count("ranges") == 1


@pytest.mark.parametrize(("gpus", "at_first"), [(1, False), (2, True)])
def test_peer_copies_are_traced_only_with_several_gpus_and_until_a_graph(trace, gpus, at_first):
    program = """
        def work_for_two_flushes():
            done = cuda.calls_of("cuptiActivityFlushAll") + 3
            while cuda.calls_of("cuptiActivityFlushAll") < done:
                cuda.launch("plain"); cuda.launch("plain"); time.sleep(0.01)
            print(cuda.traces_peer_copies())
        cuda.init()
        work_for_two_flushes()
        cuda.graph("in a graph", 5)
        work_for_two_flushes()
    """

    run = trace(program, STANDIN_GPUS=gpus)

    assert run.stdout == f"{at_first}\nFalse\n"
    assert run.count("kernels WHERE name = 'in a graph'") == 5


def test_a_cupti_that_is_newer_than_the_driver_still_traces(trace):
    run = trace("cuda.init(); cuda.launch('a'); cuda.sync()", STANDIN_UNKNOWN_CALL="cuMemcpyAsync")

    assert (run.stderr, run.count("kernels")) == ("", 1)
