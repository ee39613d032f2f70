"""The product on a real GPU. CONTRIBUTING.md says how to run this.

It needs nvcc, and an interpreter with torch, transformers, JAX and CuPy: GPULAB_TEST_PYTHON.
GPULAB_TEST_CUPTIS may list the libraries of more versions of CUPTI.
"""

import gzip
import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from gpulab.analysis.summary import summarise
from tests.support.sessions import column, count, invoke, read, result_of, stacks_by_kernel

PYTHON = os.environ.get("GPULAB_TEST_PYTHON", "python3")
PROGRAMS = Path(__file__).parent / "programs"
OTHER_CUPTIS = os.environ.get("GPULAB_TEST_CUPTIS", "").split()
DUTY_CYCLE = {"GPULAB_DURATION": "100ms", "GPULAB_EVERY": "400ms"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    program = tmp_path_factory.mktemp("plain") / "plain"
    subprocess.run(["nvcc", "-arch=native", PROGRAMS / "plain.cu", "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def tracer():
    return result_of(invoke("build", "--json"))["library"]


@pytest.fixture
def env(tracer, tmp_path):
    return os.environ | {
        "CUDA_INJECTION64_PATH": tracer,
        "NVTX_INJECTION64_PATH": tracer,
        "GPULAB_TRACE_DIR": str(tmp_path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


@pytest.fixture
def trace(env, tmp_path):
    def run(*argv, prints="", **variables):
        done = subprocess.run(
            argv, env=env | variables, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stdout) == (0, prints), done.stderr
        assert "gpulab tracer" not in done.stderr
        session = read(tmp_path)
        assert column(session, "SELECT losses FROM losses") == []
        return session

    return run


def test_flan_t5_has_as_many_kernels_in_a_step_as_torch_profiler_sees(tmp_path):
    def profile(passes):
        flags = ["--model=flan-t5", "--weights=random", "--host=local", f"--python={PYTHON}"]
        return result_of(
            invoke("profile", *flags, passes, f"--out={tmp_path / passes[2:]}", "--json")
        )

    ours, theirs = profile("--passes=baseline,trace"), profile("--passes=torch")

    print(ours["steps"], ours["tracing"], theirs["steps"])
    assert ours["steps"]["kernels"] == theirs["steps"]["kernels"]
    assert ours["findings"][0]["id"] == "launch-bound"
    assert "/transformers/" in ours["top_lines"][0]["file"]


@pytest.mark.parametrize(
    ("program", "kernels_in_a_step"),
    [
        ("eager", 10),
        ("autograd", 20),
        ("compiled", 10),
        ("graphs", 50),
        ("streams", 40),
        ("loader", 10),
        ("children", 10),
        ("with_cupy", 10),
    ],
)
def test_each_kernel_is_counted_once_and_has_its_launch(trace, program, kernels_in_a_step):
    session = trace(PYTHON, PROGRAMS / "frameworks.py", program)

    summary = summarise(session)
    assert summary["steps"]["kernels"] == kernels_in_a_step
    assert summary["steps"]["count"] == (6 if program == "children" else 3)
    assert count(session, "kernels ANTI JOIN calls USING (process, correlation)") == 0
    places = {line["thread"] or Path(line["file"]).name for line in summary["top_lines"]}
    assert places == {"frameworks.py"}


def test_jax(trace):
    session = trace(PYTHON, PROGRAMS / "frameworks.py", "with_jax")

    top = summarise(session)["top_kernels"][0]
    print(top, summarise(session)["top_lines"][0])
    assert top["count"] == 40
    assert count(session, "kernels ANTI JOIN calls USING (process, correlation)") == 0


def test_a_trace_of_jaxs_own_profiler(tmp_path):
    step_ns = int(subprocess.check_output([PYTHON, PROGRAMS / "jax_profile.py", tmp_path / "log"]))
    (path,) = tmp_path.glob("log/plugins/profile/*/*.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    kernels = [e["dur"] for e in events if "kernel_details" in e.get("args", {})]

    summary = result_of(invoke("analyze", tmp_path / "log", "--out", tmp_path / "out", "--json"))

    print(summary["steps"], summary["warnings"], summary["top_lines"][:3])
    assert summary["kernels"]["count"] == len(kernels) > 0
    assert summary["kernels"]["total_ns"] == pytest.approx(1000 * sum(kernels), rel=0.001)
    assert summary["copies"]["bytes"] >= 8 * 2048 * 2048 * 4
    assert summary["steps"]["time_ns"] == pytest.approx(step_ns, rel=0.05)
    assert len(summary["warnings"]) == 1  # that the folder holds the trace twice


def test_xlas_graphs_survive_the_tracer(trace):
    program = Path(os.environ.get("GPULAB_TEST_CASES", "../shared/cases"), "programs/jax_mlp.py")
    if not program.exists():
        pytest.skip("the program that CUPTI made fault is not in ../shared/cases")

    session = trace(PYTHON, program.absolute())

    assert count(session, "calls WHERE api LIKE 'cuGraphLaunch%'") >= 59
    assert count(session, "kernels WHERE in_graph") > 1000


def test_plain_cuda_with_native_stacks(trace, plain):
    session = trace(plain, "copies", GPULAB_STACKS="native")

    assert column(
        session, "SELECT (direction, host_memory, bytes) FROM copies ORDER BY start_ns"
    ) == [
        ("HtoD", "pageable", 256),
        ("DtoH", "pinned", 512),
    ]
    assert column(session, "SELECT bytes FROM memsets") == [64]
    assert count(session, "kernels") == 3
    assert column(session, "SELECT kind FROM calls ORDER BY start_ns")[-1] == "sync"
    functions = [function for _, function, _ in stacks_by_kernel(session)["spin(long long)"]]
    print(functions, summarise(session)["top_lines"])
    assert "launch_several(int, CUstream_st*)" in functions
    assert "main" in functions


@pytest.mark.parametrize(("capture", "kernels"), [("all", 300), ("profiler-api", 100)])
def test_the_profiler_api_matters_only_on_request(trace, plain, capture, kernels):
    assert count(trace(plain, "profiler", GPULAB_CAPTURE=capture), "kernels") == kernels


def test_cuda_12s_cupti(trace, plain):
    where = "import triton; print(triton.__path__[0])"
    triton = Path(subprocess.check_output([PYTHON, "-c", where], text=True).strip())
    session = trace(plain, "copies", GPULAB_CUPTI=str(next(triton.rglob("libcupti.so.12"))))

    assert column(session, "SELECT name FROM kernels") == ["spin(long long)"] * 3
    assert column(session, "SELECT bytes FROM copies ORDER BY start_ns") == [256, 512]


@pytest.mark.parametrize("milliseconds", ["0.005", "1", "20", "200"])
def test_sigkill_on_a_busy_gpu_loses_less_than_a_second(env, plain, tmp_path, milliseconds):
    with subprocess.Popen([plain, "busy", milliseconds], env=env, stdout=subprocess.PIPE) as busy:
        busy.stdout.readline()
        time.sleep(4.1)
        killed = time.time_ns()
        busy.kill()

    session = read(tmp_path)
    (last, kernels) = column(
        session, "SELECT (max(start_ns + duration_ns), count(*)) FROM kernels"
    )[0]
    print(f"{milliseconds} ms kernels: {kernels} kept, last {(killed - last) / 1e6:.0f} ms lost")
    assert killed - last < 1e9
    assert count(session, "losses") == 0


def attachments(session):
    """Correlation IDs jump by 2**33 each time CUPTI is attached again."""
    assert column(session, "SELECT correlation FROM calls GROUP BY 1 HAVING count(*) > 8") == []
    return column(session, "SELECT count(DISTINCT correlation >> 33) FROM kernels")[0]


def assert_launches_match_kernels(session, may_be_held_up):
    """Attaching may hold up a launch of each thread, whose kernel then begins the first window."""
    without_kernel = "calls ANTI JOIN kernels USING (process, correlation) WHERE kind = 'launch'"
    assert column(session, f"SELECT (thread, count(*)) FROM {without_kernel} GROUP BY thread") == []
    numbered = (
        "SELECT *, rank() OVER (PARTITION BY process ORDER BY correlation) AS place FROM kernels"
    )
    places = column(
        session, f"SELECT place FROM ({numbered}) ANTI JOIN calls USING (process, correlation)"
    )
    print("places of kernels without a launch:", places)
    assert len(places) <= may_be_held_up and all(place < 200 for place in places)
    launches = count(session, "calls WHERE kind = 'launch'")
    assert count(session, "kernels") == launches + len(places)


def test_a_duty_cycle_lets_go_of_cupti_in_a_program_with_one_thread(trace, plain):
    assert attachments(trace(plain, "threads", "1", **DUTY_CYCLE)) > 10


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
def test_a_duty_cycle_lets_go_of_cupti_under_threads_that_take_turns(trace, plain, cupti):
    quick = {"GPULAB_DURATION": "15ms", "GPULAB_EVERY": "200ms"}
    session = trace(plain, "training", "15", **quick, GPULAB_CUPTI=cupti)

    (library,) = column(session, "SELECT cupti FROM processes")
    is_older_than_12_6 = int(library.rpartition("(")[2].rstrip(")")) < 24
    assert attachments(session) == 1 if is_older_than_12_6 else attachments(session) > 10
    assert count(session, "calls ANTI JOIN kernels USING (correlation) WHERE kind = 'launch'") == 0
    # On a crowded GPU, attaching can hold one launch up for so long that a window has its kernel.
    held_up = column(
        session, "SELECT correlation >> 33 FROM kernels ANTI JOIN calls USING (correlation)"
    )
    assert len(held_up) == len(set(held_up))
    # Each attachment gives CUPTI our clock again, after which others have seen it use its own.
    timely = "JOIN calls c USING (correlation) WHERE k.start_ns - c.start_ns BETWEEN -1e6 AND 5e9"
    assert count(session, f"kernels k {timely}") == count(session, "kernels") - len(held_up)


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
def test_windows_do_not_hang_a_kernel_that_waits_for_a_later_one(trace, plain, cupti):
    one_of_two = {"WORLD_SIZE": "2", "GPULAB_DELAY": "1500ms", "GPULAB_CUPTI": cupti}

    assert count(trace(plain, "peer", **DUTY_CYCLE, **one_of_two), "kernels") > 0


def test_a_graph_that_no_window_saw_outlives_detaching(trace, plain):
    session = trace(plain, "rare-graph", **DUTY_CYCLE, GPULAB_DELAY="2s")

    assert attachments(session) > 1
    assert count(session, "kernels WHERE in_graph") > 0


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
@pytest.mark.parametrize(("delay", "attach"), [("", "late"), ("2s", "late"), ("2s", "start")])
def test_a_duty_cycle_under_eight_launching_threads(trace, plain, delay, attach, cupti):
    settings = {"GPULAB_DELAY": delay, "GPULAB_ATTACH": attach, "GPULAB_CUPTI": cupti}
    session = trace(plain, "threads", "8", **DUTY_CYCLE, **settings)

    assert attachments(session) == 1
    assert_launches_match_kernels(session, may_be_held_up=8 if delay and attach == "late" else 0)


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
@pytest.mark.parametrize("delay", ["", "3s"])
def test_threads_that_are_launching_at_the_first_windows_edges_keep_their_kernels(
    trace, plain, delay, cupti
):
    """On a crowded GPU launches take long, and so most of these processes are caught in one."""
    eight_at_once = ["sh", "-c", 'seq 8 | xargs -P8 -I{} "$0" threads 8', plain]

    session = trace(*eight_at_once, **DUTY_CYCLE, GPULAB_DELAY=delay, GPULAB_CUPTI=cupti)

    assert (
        count(session, "(SELECT DISTINCT process, thread FROM calls WHERE kind = 'launch')") == 64
    )
    assert_launches_match_kernels(session, may_be_held_up=64 if delay else 0)


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
def test_a_first_window_may_open_while_the_program_creates_its_context(trace, plain, cupti):
    """Only the last hundredths of a second are dangerous, so each process tries another moment."""
    one_by_one = ["sh", "-c", 'seq 5 5 60 | xargs -n1 "$0" starting', plain]

    session = trace(*one_by_one, GPULAB_CAPTURE="nvtx:window", GPULAB_CUPTI=cupti)

    assert count(session, "kernels") == 12 * 10


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
@pytest.mark.parametrize("windows", [{}, {"GPULAB_DURATION": "20ms", "GPULAB_EVERY": "100ms"}])
def test_a_traced_server_does_not_grow(trace, plain, windows, cupti):
    assert count(trace(plain, "serving", **windows, GPULAB_CUPTI=cupti), "kernels") > 100_000


@pytest.mark.parametrize("cupti", ["", *OTHER_CUPTIS])
@pytest.mark.parametrize("threads", ["1", "3"])
def test_windows_do_not_hang_a_program_that_is_loading_kernels(trace, plain, threads, cupti):
    quick = {"GPULAB_DURATION": "30ms", "GPULAB_EVERY": "150ms"}

    session = trace(plain, "loading", threads, **quick, GPULAB_CUPTI=cupti)

    assert count(session, "kernels") == count(session, "calls WHERE kind = 'launch'") > 0
    assert column(session, "SELECT DISTINCT name FROM kernels") == ["fresh"]


def test_a_duty_cycle_under_threads_and_graphs(trace):
    program = PROGRAMS / "frameworks.py"
    session = trace(PYTHON, program, "long_running", prints="correct\n", **DUTY_CYCLE)

    assert attachments(session) == 1
    assert count(session, "kernels WHERE in_graph") > 0
    of_replays = "calls LEFT JOIN kernels USING (correlation) WHERE api LIKE 'cuGraphLaunch%'"
    each = column(session, f"SELECT count(in_graph) FROM {of_replays} GROUP BY correlation")
    assert set(each) == {1}  # in every window, and not only in the first
    stacks = "SELECT DISTINCT function FROM kernels JOIN frames ON frame = stack WHERE in_graph"
    assert column(session, stacks) == ["long_running"]
    assert column(session, "SELECT max(duration_ns) FROM kernels")[0] < 50e6
