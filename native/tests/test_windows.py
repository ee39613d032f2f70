"""Capture windows and continuous mode."""

import re

import pytest

from gpulab.analysis.summary import summarise
from gpulab.report.wording import cautions
from gpulab.session import step_names
from tests.support.native import UNTIL

pytestmark = pytest.mark.linux

KERNELS = "SELECT name FROM kernels JOIN calls USING (correlation) ORDER BY correlation"


@pytest.mark.parametrize(
    ("capture", "start", "stop"),
    [
        ("profiler-api", "cuda.profiler(1)", "cuda.profiler(0)"),
        ("nvtx:Hot", "cuda.push('Hot')", "cuda.pop()"),
    ],
)
def test_only_work_launched_inside_a_window_is_kept_even_if_it_ends_later(
    trace, capture, start, stop
):
    run = trace(
        f"""{UNTIL}
        cuda.init()
        cuda.launch("before"); assert not cuda.is_tracing()
        {start}; cuda.launch("first", 300_000_000); {stop}
        cuda.launch("between")
        {start}; cuda.launch("second"); {stop}
        until(lambda: not cuda.is_tracing())
        {start}; cuda.launch("third"); cuda.sync(); {stop}
    """,
        GPULAB_CAPTURE=capture,
    )

    assert run.column(KERNELS) == ["first", "second", "third"]
    assert run.count("kernels") == 3
    assert run.count("losses") == 0


def test_a_range_that_opens_before_cuda_starts_is_a_window_too(trace):
    run = trace(
        "cuda.push('all'); cuda.init(); cuda.launch('k'); cuda.sync(); cuda.pop()",
        GPULAB_CAPTURE="nvtx:all",
    )

    assert run.column(KERNELS) == ["k"]
    assert run.count("ranges WHERE duration_ns > 0") == 1


def test_a_range_that_is_never_entered_is_named(trace):
    run = trace("cuda.init(); cuda.push('other'); cuda.launch('k')", GPULAB_CAPTURE="nvtx:typo")

    assert run.count("kernels") == 0
    assert "the NVTX range 'typo' was never entered" in run.column("FROM warnings")[0]


def test_delay_and_duration_attach_late_and_let_go_of_cupti_afterwards(trace):
    run = trace(
        f"""{UNTIL}
        began = time.time_ns()
        cuda.init()
        until(lambda: cuda.calls_of("cuptiFinalize"))
        cuda.launch("after")
        print(began)
    """,
        GPULAB_DELAY="0.3",
        GPULAB_DURATION="300 MS",
    )

    assert set(run.column(KERNELS)) == {"waiting"}
    assert run.column("SELECT min(start_ns) FROM calls")[0] >= int(run.stdout) + 300e6
    assert "Partial capture" in cautions(summarise(run.session))[0]


def test_graphs_keep_their_kernels_in_every_window(trace):
    run = trace(
        """
        def until(condition):
            while not condition():
                cuda.graph("node", 3); cuda.sync(); time.sleep(0.002)
        cuda.init()
        for _ in range(3):
            until(cuda.is_tracing)
            until(lambda: not cuda.is_tracing())
    """,
        GPULAB_DURATION="200ms",
        GPULAB_EVERY="700ms",
    )

    launches = run.count("calls WHERE kind = 'launch'")
    assert run.count("kernels JOIN calls USING (correlation)") == 3 * launches > 0


def test_a_launch_that_is_held_up_as_its_window_closes_keeps_its_kernel(trace):
    run = trace(
        f"""{UNTIL}
        cuda.init()
        cuda.launch("held up")
        until(lambda: not cuda.is_tracing())
    """,
        GPULAB_DURATION="400ms",
    )

    assert run.column(KERNELS) == ["held up"]


@pytest.mark.parametrize(
    ("edge", "kept"),
    [
        ("late.start(); wait(); cuda.launch('inside'); cuda.profiler(0)", ["told late"]),
        ("cuda.profiler(0); late.start(); wait(); cuda.launch('outside'); cuda.profiler(1)", []),
    ],
)
def test_threads_that_overtake_each_other_at_a_windows_edge_leave_no_kernel_without_its_launch(
    trace, edge, kept
):
    run = trace(
        f"""
        late = threading.Thread(target=cuda.launch, args=["told late"])
        wait = lambda: time.sleep(0.3)
        cuda.init(); cuda.profiler(1); cuda.launch("keeps CUPTI on", 2_000_000_000)
        {edge}
        late.join(); cuda.profiler(1); cuda.launch("inside"); cuda.sync()
    """,
        GPULAB_CAPTURE="profiler-api",
    )

    assert [name for name in run.column(KERNELS)[1:] if name != "inside"] == kept
    assert run.count("kernels") == run.count("calls WHERE kind = 'launch'")


def test_a_duty_cycle_is_labelled_sampled_and_its_ids_never_collide(trace):
    run = trace(
        f"""{UNTIL}
        cuda.init()
        until(lambda: cuda.calls_of("cuptiFinalize") >= 4)
    """,
        GPULAB_DURATION="100ms",
        GPULAB_EVERY="400ms",
    )

    assert run.count("kernels") == len(run.column(KERNELS)) > 4
    assert run.column("SELECT count(DISTINCT correlation) FROM calls") == [run.count("calls")]
    summary = summarise(run.session)
    assert summary["tracing"]["sampled"]
    assert 0 < summary["tracing"]["captured_share"] < 1
    assert cautions(summary)[0].startswith("Sampled")


def test_the_disk_cap_holds_across_runs_and_the_newest_segments_stand_alone(trace, tmp_path):
    (tmp_path / "trace").mkdir()
    (tmp_path / "trace/notes.txt").write_text("not ours")
    program = """
        cuda.init()
        for turn in range(130):
            for _ in range(1000): cuda.launch(f"turn {turn:03}")
            time.sleep(0.01)
        cuda.sync()
    """
    trace(program, GPULAB_MAX_DISK="1MB")
    run = trace(program, GPULAB_MAX_DISK="1MB")

    assert sum(path.stat().st_size for path in run.folder.glob("*.gpulab")) <= 1e6
    assert (run.folder / "notes.txt").exists()
    assert run.count("processes") == 1
    assert run.count("kernels WHERE name = 'turn 000'") == 0
    assert (
        run.count(
            "kernels JOIN calls USING (correlation) WHERE name = 'turn 129' AND calls.stack > 0"
        )
        == 1000
    )
    assert "earlier records are not here" in run.column("FROM warnings")[0]
    assert run.column("SELECT name FROM devices") == ["Stand-in GPU"]


def test_tracing_goes_on_when_a_collector_takes_the_files_away(trace):
    run = trace(f"""{UNTIL}
        import glob
        cuda.init()
        for path in glob.glob("trace/*"): os.remove(path)
        until(lambda: glob.glob("trace/*"))
        cuda.launch("later"); cuda.sync()
    """)

    assert run.column(KERNELS)[-1] == "later"


def test_a_baseline_keeps_its_ranges_whatever_window_is_asked_for(trace):
    program = "cuda.push('step'); cuda.pop()"
    run = trace(program, CUDA_INJECTION64_PATH=None, GPULAB_CAPTURE="profiler-api")

    assert run.count("ranges") == 1


def test_a_file_holds_the_window_open(trace):
    run = trace(
        f"""{UNTIL}
        cuda.init(); cuda.launch("before")
        open("open", "w").close(); until(cuda.is_tracing); time.sleep(0.05)
        cuda.launch("inside"); cuda.sync()
        os.remove("open"); until(lambda: not cuda.is_tracing())
        cuda.launch("after"); cuda.sync()
    """,
        GPULAB_CAPTURE="file:open",
        RANK="3",
    )

    assert set(run.column(KERNELS)) - {"waiting"} == {"inside"}
    assert run.column("SELECT (capture, rank) FROM processes") == [("file", 3)]
    assert run.column("SELECT name FROM devices") == ["Stand-in GPU"]


def keep_what_was_requested(run):
    for path in run.folder.iterdir():
        if "-requested-" not in path.name:
            path.unlink()


def test_a_request_waits_for_a_first_call_that_outlasts_it(trace):
    run = trace(
        """
        cuda.init()
        with open(f"trace/request-{os.uname().nodename}", "w") as request:
            print(int((time.time() + 3600) * 1000), file=request)
        while not cuda.is_tracing():
            time.sleep(0.01)
        time.sleep(0.2)
        threading.Timer(0.1, os.remove, [request.name]).start()
        cuda.launch("held up"); time.sleep(0.5)
    """,
        GPULAB_CAPTURE="request",
    )
    keep_what_was_requested(run)

    assert run.column(KERNELS) == ["held up"]


def test_a_request_gets_a_whole_trace_of_its_own_and_then_expires(trace):
    run = trace(
        f"""{UNTIL}
        def request(seconds):
            with open("draft", "w") as draft:
                print(int((time.time() + seconds) * 1000), file=draft)
            os.rename("draft", f"trace/request-{{os.uname().nodename}}")
        def traces():
            return sum(name.startswith("trace-job_7@") for name in os.listdir("trace"))
        cuda.init(); cuda.launch("before")
        request(3600); until(lambda: traces() == 2)
        cuda.launch("inside", 300_000_000)
        request(0)
        while traces() < 3:
            time.sleep(0.01)
        cuda.launch("after"); cuda.sync()
    """,
        GPULAB_DELAY="1h",
        GPULAB_RUN="job/7",
    )
    keep_what_was_requested(run)

    assert set(run.column(KERNELS)) - {"waiting"} == {"inside"}
    assert run.column("SELECT capture FROM processes") == ["request"]
    assert run.column("SELECT name FROM devices") == ["Stand-in GPU"]
    assert run.column("FROM warnings") == []


def test_the_supervisor_hears_of_outermost_steps_only(trace, tmp_path):
    (tmp_path / "control").mkdir()
    run = trace(
        """
        for name in ["stepping", "Step 1", "step x", "ProfilerStep#2"]:
            cuda.push(name)
            if name == "Step 1":
                cuda.push("step"); cuda.pop()
            cuda.pop()
            print(sorted(mark.split("-")[0] for mark in os.listdir("control")))
    """,
        GPULAB_CONTROL="control",
        GPULAB_STEPS="2",
    )

    assert run.stdout.splitlines() == ["[]", "['began']", "['began']", "['began', 'enough']"]


def test_the_tracer_the_hook_and_the_analysis_agree_on_what_names_a_step(trace, tmp_path):
    steps = ["step", "STEP 12", "step_3", "Step: 4", "step-5", "step#", "ProfilerStep#12"]
    others = ["steps", "step x", "step 1.5", "step 1 2", "step \u0663", "my step", "profiler step"]
    run = trace(
        f"""
        for name in {steps + others!a}:
            if not (pid := os.fork()):
                cuda.push(name); cuda.pop(); sys.exit()
            os.wait()
            print(os.path.exists(f"began-{{pid}}"))
    """,
        GPULAB_CONTROL=".",
    )
    in_hook = re.compile(step_names.STEP, re.IGNORECASE | re.ASCII)

    assert run.stdout.split() == ["True"] * len(steps) + ["False"] * len(others)
    assert list(filter(in_hook.fullmatch, steps + others)) == steps
    assert (
        run.column("SELECT name FROM ranges JOIN steps USING (start_ns) ORDER BY start_ns") == steps
    )
