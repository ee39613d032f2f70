"""What the tracer records."""

import pytest

from gpulab.analysis.summary import summarise

pytestmark = pytest.mark.linux


def test_every_kind_of_work_is_recorded_with_its_launch(trace):
    run = trace("""
        cuda.init()
        cuda.launch("_Z4axpyIfEvPT_", 5000)
        cuda.copy(cuda.TO_DEVICE, cuda.PAGEABLE, cuda.DEVICE, 5 << 30)
        cuda.copy(cuda.TO_HOST, cuda.DEVICE, cuda.PINNED, 4)
        cuda.copy(cuda.ON_DEVICE, cuda.DEVICE, cuda.DEVICE, 8)
        cuda.memset(64)
        cuda.failed_launch()
        cuda.sync()
    """)

    assert run.stderr == ""
    (kernel,) = run.session.query(
        "SELECT * EXCLUDE (process, start_ns, correlation) FROM trace.kernels"
    )
    assert list(kernel.values()) == [
        5000,
        0,
        7,
        "void axpy<float>(float*)",
        4,
        3,
        2,
        128,
        1,
        1,
        32,
        120,
        False,
        None,
    ]
    assert run.column("SELECT (direction, host_memory, bytes) FROM copies ORDER BY start_ns") == [
        ("HtoD", "pageable", 5 << 30),
        ("DtoH", "pinned", 4),
        ("DtoD", None, 8),
    ]
    assert run.column("SELECT bytes FROM memsets") == [64]
    kinds = run.column("SELECT kind FROM calls WHERE stack IS NOT NULL ORDER BY start_ns")
    assert kinds == ["launch", "copy", "copy", "copy", "memset", "sync"]
    for table in ("kernels", "copies", "memsets"):
        assert run.count(f"{table} ANTI JOIN calls USING (process, correlation)") == 0
    assert run.column("SELECT (name, uuid) FROM devices") == [
        ("Stand-in GPU", "GPU-abababab-abab-abab-abab-abababababab")
    ]


def test_a_graph_is_one_launch_and_each_of_its_kernels_counts_once(trace):
    run = trace("cuda.init(); cuda.graph('node', 300); cuda.graph('node', 300); cuda.sync()")

    assert run.count("kernels JOIN calls USING (correlation) WHERE in_graph") == 600
    assert run.count("calls WHERE api = 'cuGraphLaunch'") == 2


def test_ranges_nest_and_an_open_one_has_no_duration(trace):
    run = trace("""
        print(cuda.push("outer"), cuda.push("inner"), cuda.pop(), cuda.pop(), cuda.pop())
        cuda.push("never closed")
    """)

    assert run.stdout.split() == ["0", "1", "1", "0", "-1"]
    outer, inner, unclosed = run.session.query("FROM ranges ORDER BY start_ns")
    assert (outer["name"], inner["name"]) == ("outer", "inner")
    assert outer["start_ns"] + outer["duration_ns"] >= inner["start_ns"] + inner["duration_ns"]
    assert unclosed["duration_ns"] is None


def test_ranges_alone_never_load_cupti(trace):
    program = "cuda.init(); cuda.push('step'); cuda.pop(); print(open('/proc/self/maps').read())"
    run = trace(program, CUDA_INJECTION64_PATH=None)

    assert run.count("ranges") == 1
    assert "libgpulab" in run.stdout
    assert "libcupti" not in run.stdout


def test_threads_without_python_keep_their_name_and_their_step(trace, plain_build):
    run = trace([plain_build.standins / "threads", "500"])

    per_thread = (
        "SELECT (name, count(*)) FROM calls JOIN threads USING (thread)"
        " WHERE kind = 'launch' GROUP BY name"
    )
    assert sorted(run.column(per_thread)) == [(f"worker-{n}", 500) for n in range(4)]
    assert sorted(
        run.column("SELECT (domain, name, count(duration_ns)) FROM ranges GROUP BY domain, name")
    ) == [
        ("", "step", 1),
        ("", "wide é", 2000),
        ("library", "registered", 2000),
    ]
    steps = summarise(run.session)["steps"]
    assert (steps["basis"], steps["kernels"]) == ("step", 2000)


def test_children_write_their_own_files_and_leave_the_parents_alone(trace):
    run = trace(
        """
        import subprocess
        cuda.init()
        cuda.push("parent")
        cuda.launch("before")
        if os.fork() == 0:
            os.chdir("/")
            cuda.pop()
            cuda.push("loader"); cuda.pop()
            sys.exit()
        os.wait()
        child = "import cuda; cuda.init(); cuda.launch('child'); cuda.sync()"
        subprocess.run([sys.executable, "-c", child])
        cuda.launch("after")
        cuda.sync()
        cuda.pop()
    """,
        GPULAB_TRACE_DIR="trace",
    )

    assert run.count("processes") == 3
    joined = (
        "SELECT name FROM kernels JOIN calls USING (process, correlation) ORDER BY kernels.start_ns"
    )
    assert run.column(joined) == ["before", "child", "after"]
    in_main_thread = (
        "SELECT name FROM ranges JOIN processes USING (process)"
        " WHERE thread = pid AND duration_ns > 0"
    )
    assert sorted(run.column(in_main_thread)) == ["loader", "parent"]


def test_launches_and_kernels_still_pair_up_when_cuptis_ids_wrap_around(trace):
    program = "cuda.init(); [cuda.launch(f'k{i:03}') for i in range(200)]; cuda.sync()"
    run = trace(program, STANDIN_FIRST_ID=2**32 - 100)

    names = run.column(
        "SELECT name FROM kernels JOIN calls USING (correlation) ORDER BY correlation"
    )
    assert names == [f"k{i:03}" for i in range(200)]
