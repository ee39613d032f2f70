"""What the threads of an nsys export were doing."""

import struct
import subprocess
import sys

import pytest

from gpulab.analysis.measures import GPU_TIME
from gpulab.analysis.stacks import stacks
from tests import programs
from tests.support.kineto import MS
from tests.support.sessions import column, read, sampled_ms, stacks_by_kernel
from tests.support.tool_files import CALLS, KERNELS, STRINGS, call, export, global_id, kernel

TEXTS = [
    *STRINGS,
    "nanosleep",
    "sem_wait",
    "ioctl",
    "work",
    "app",
    "&lt;module&gt;",
    "a.py",
    "[Broken]",
]
ID = {text: number for number, text in enumerate(TEXTS)}
THREAD = {"globalTid": global_id(5, 9)}
PROGRAM = """\
import time
def nap():
    time.sleep(0.5)
nap()
"""


@pytest.fixture
def session_of(tmp_path):
    """Thread 9 launches at 0 and at 10 ms."""
    calls = [call(start=0, end=1), call(start=10 * MS - 1, end=10 * MS, correlationId=2)]
    strings = [{"id": number, "value": text} for text, number in ID.items()]
    base = {KERNELS: [kernel()], CALLS: calls, "StringIds": strings}
    return lambda **tables: read(export(tmp_path / "export", **base | tables))


def pushed(text, start, end):
    return THREAD | {"eventType": 59, "text": text, "start": start * MS, "end": end * MS}


def os_call(name, start, end, thread=9):
    return call(nameId=ID[name], start=start * MS, end=end * MS, globalTid=global_id(5, thread))


def chain(number, *symbols):
    """Innermost first."""
    modules = [ID[symbol if symbol == "[Broken]" else "app"] for symbol in symbols]
    return [
        {"id": number, "stackDepth": depth, "symbol": ID[symbol], "module": modules[depth]}
        for depth, symbol in enumerate(symbols)
    ]


def native(*chains):
    """One sample in each millisecond."""
    events = [THREAD | {"id": n, "start": n * MS, "cpuCycles": 1} for n in range(len(chains))]
    rows = [row for number, symbols in enumerate(chains) for row in chain(number, *symbols)]
    return {"COMPOSITE_EVENTS": events, "SAMPLING_CALLCHAINS": rows}


def python_marks(payload):
    domain = THREAD | {"domainId": 1, "start": 0}
    marks = [domain | {"eventType": 34, "start": n * MS, "binaryData": payload} for n in range(10)]
    return [domain | {"eventType": 75, "text": "Python Periodic Sampling"}, *marks]


def test_ranges_and_os_calls_tell_where_a_thread_was_and_for_what_it_waited(session_of):
    waits = [("nanosleep", 1, 3), ("poll", 3, 4), ("ioctl", 4, 5), ("sem_wait", 0, 2, 10)]
    session = session_of(
        NVTX_EVENTS=[pushed("step 3", 0, 8), pushed("aten::mm, seq = 4, op_id = 2", 6, 7)],
        OSRT_API=[os_call(*wait) for wait in waits],
    )

    assert sampled_ms(session) == {
        (9, None, ""): 2,
        (9, None, "step"): 3,
        (9, "sleep", "step > nanosleep"): 2,
        (9, "io", "step > poll"): 1,
        (9, None, "step > ioctl"): 1,
        (9, None, "step > aten::mm"): 1,
        (10, "blocked", "sem_wait"): 2,
    }


def test_the_gils_ranges_give_states_and_cut_no_other_range_short(session_of):
    ranges = [pushed("Holding GIL", 0, 2), pushed("load", 1, 10), pushed("Waiting for GIL", 4, 7)]
    session = session_of(NVTX_EVENTS=ranges)

    assert sampled_ms(session) == {(9, None, ""): 1, (9, None, "load"): 6, (9, "gil", "load"): 3}
    assert column(session, "SELECT sum(duration_ns) FROM samples WHERE holds_gil") == [2 * MS]


def test_native_samples_stand_only_for_the_time_on_a_core(session_of):
    switches = [THREAD | {"start": ms * MS, "isSchedIn": is_in} for ms, is_in in [(0, 1), (4, 0)]]
    session = session_of(
        **native(["work", "main", "[Broken]"], ["work"], ["work", "main"], ["work"]),
        OSRT_API=[os_call("nanosleep", 5, 10)],
        SCHED_EVENTS=switches,
    )

    assert sampled_ms(session) == {
        (9, "running", "main > work"): 4,
        (9, None, ""): 1,
        (9, "sleep", "nanosleep"): 5,
    }


def test_the_frames_of_samples_leave_the_kernels_flame_graph_as_it_is(session_of):
    session = session_of(**native(["work"]), ThreadNames=[THREAD | {"nameId": ID["main"]}])

    assert [[frame.kind for frame in s.frames] for s in stacks(session, GPU_TIME)] == [["kernel"]]


def test_python_samples_come_before_native_ones(session_of):
    frames = [ID["work"], ID["a.py"], 3, ID["&lt;module&gt;"], ID["a.py"], 8]
    session = session_of(
        **native(["main"]),
        NVTX_EVENTS=python_marks(struct.pack("<44xI6q", 2, *frames)),
        OSRT_API=[os_call("nanosleep", 6, 10)],
    )

    path = "<module> > work"
    assert sampled_ms(session) == {(9, None, path): 6, (9, "sleep", path): 4}
    assert column(session, "SELECT (file, line) FROM frames WHERE function = 'work'") == [
        ("a.py", 3)
    ]


@pytest.mark.parametrize("payload", [b"", b"short", struct.pack("<44xI3q", 2, 0, 0, 0)])
def test_a_python_sample_of_another_form_has_no_stack(session_of, payload):
    assert sampled_ms(session_of(NVTX_EVENTS=python_marks(payload))) == {(9, None, ""): 10}


def test_python_samples_that_were_not_exported_get_a_warning(session_of):
    (warning,) = column(session_of(NVTX_EVENTS=python_marks(None)), "FROM warnings")

    assert "--include-blobs" in warning


@pytest.mark.parametrize(
    ("second", "stack"), [(1, [["app", "work", None], ["app", "main", None]]), (None, [])]
)
def test_launches_take_their_backtraces_if_nearly_all_have_one(session_of, second, stack):
    calls = [call(callchainId=1), call(correlationId=2, callchainId=second)]
    session = session_of(**{CALLS: calls}, CUDA_CALLCHAINS=chain(1, "work", "main"))

    assert stacks_by_kernel(session) == {"theirs": stack}


@pytest.mark.linux
def test_the_python_samples_of_a_real_report_name_the_line_that_sleeps(tmp_path, monkeypatch):
    nsys = next(programs.location("nsight").glob("nsight-compute-*/host/target-linux-*/nsys"))
    (tmp_path / "a.py").write_text(PROGRAM)
    options = ["--trace=osrt,nvtx", "--sample=none", "--cpuctxsw=none", "--python-sampling=true"]
    record = [nsys, "profile", *options, "-o", "made", sys.executable, "a.py"]
    subprocess.run(record, cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("GPULAB_NSYS", str(nsys))

    (slept,) = column(
        read(tmp_path / "made.nsys-rep"),
        "SELECT sum(duration_ns) FROM samples JOIN frames ON frame = stack"
        " WHERE (function, line, state) = ('nap', 3, 'sleep')",
    )
    assert slept > 100 * MS
