"""Nsight Systems' reports and their SQLite exports."""

import contextlib
import gzip
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.analysis.summary import summarise
from gpulab.errors import GpulabError
from gpulab.readers.nsys_sqlite import read_nsys
from gpulab.session.tables import TableWriter
from playbooks.analyze import analyze
from tests import programs
from tests.support.sessions import column, read, stacks_by_kernel
from tests.support.tool_files import CALLS, KERNELS, call, export, global_id, kernel


@pytest.mark.parametrize(
    ("name", "kernels", "total_ns", "devices"),
    [
        ("nsys-sqlite/2gpu-after.sqlite.gz", 3587, 488_835_406, ["GPU 0", "GPU 1"]),
        ("nsys-sqlite/2gpu-before.sqlite.gz", 4010, 535_200_650, ["GPU 0", "GPU 1"]),
        ("nsys-sqlite/h100-2gpu-1s.sqlite.gz", 3442, 44_829_522, ["GPU 0", "GPU 1"]),
        ("nsys-sqlite/h200-flan-t5.sqlite.gz", 27_431, 54_201_006, ["NVIDIA H200"]),
        ("nsys-stats/ocr-model.cuda_gpu_kern_sum.csv", 1_695_983, 4_946_064_742, []),
    ],
)
def test_real_files_give_their_true_values(shared_data, tmp_path, name, kernels, total_ns, devices):
    summary = analyze(str(shared_data / name), str(tmp_path))

    assert summary["kernels"] == {"count": kernels, "total_ns": total_ns}
    assert [device["name"] for device in summary["devices"]] == devices


def test_copies_names_and_shapes_of_a_real_export(shared_data):
    session = read(shared_data / "nsys-sqlite/h200-flan-t5.sqlite.gz")
    groups = "count(DISTINCT (name, grid_x, grid_y, grid_z, block_x, block_y, block_z))"

    assert column(session, "SELECT capture FROM processes") == ["profiler-api"]
    assert column(session, "SELECT (count(*), sum(bytes)) FROM copies") == [(209, 8_996_110)]
    assert column(session, f"SELECT (count(DISTINCT name), {groups}) FROM kernels") == [(69, 142)]


def test_processes_keep_their_own_ids_and_gpus(tmp_path):
    path = export(
        tmp_path / "a?b#c %41",
        **{
            KERNELS: [kernel(5, mangledName=1), kernel(6, graphNodeId=3, start=20, end=27)],
            CALLS: [call(6), call(5)],
        },
        TARGET_INFO_GPU=[{"id": gpu, "name": f"card {gpu}", "uuid": f"{gpu}a"} for gpu in (0, 1)],
        TARGET_INFO_CUDA_DEVICE=[{"pid": 5 + gpu, "cudaId": 0, "gpuId": gpu} for gpu in (0, 1)],
    )
    session = read(path)

    assert column(
        session,
        "SELECT (pid, calls.start_ns, api, name, in_graph, shared_bytes) FROM kernels"
        " JOIN calls USING (process, correlation) JOIN processes USING (process) ORDER BY 1",
    ) == [
        (5, 5, "cudaLaunchKernel", "void add<float>(float*)", False, 3),
        (6, 6, "cudaLaunchKernel", "theirs", True, 3),
    ]
    summary = summarise(session)
    assert [device["name"] for device in summary["devices"]] == ["card 0", "card 1"]
    assert (summary["kernels"]["total_ns"], summary["steps"]["gpu_busy_ns"]) == (5 + 7, 7)
    assert list(tmp_path.iterdir()) == [path]


def test_ranges_threads_copies_and_totals_are_read_and_the_environment_is_not(tmp_path):
    owner = {"globalTid": global_id(5, 9), "start": 1}
    copy = kernel(bytes=8, copyKind=1, srcKind=0, dstKind=2)
    session = read(
        export(
            tmp_path / "export",
            **{KERNELS: [kernel()], CALLS: [call()]},
            CUPTI_ACTIVITY_KIND_MEMCPY=[copy, copy | {"copyKind": 2, "srcKind": 2, "dstKind": 1}],
            CUPTI_ACTIVITY_KIND_GRAPH_TRACE=[{"start": 0, "end": 2_000_000}],
            NVTX_EVENTS=[
                owner | {"eventType": 75, "text": "NCCL", "domainId": 1},
                owner | {"eventType": 34, "text": "a mark"},
                owner | {"eventType": 59, "text": "aten::mm, seq = 4, op_id = 9", "end": 9},
                owner | {"eventType": 60, "textId": 5, "domainId": 1},
            ],
            OSRT_API=[call(nameId=4), call(nameId=4, end=12)],
            PROFILER_OVERHEAD=[call(nameId=4)],
            ThreadNames=[owner | {"nameId": 5}, {"globalTid": global_id(1, 1), "nameId": 3}],
            PROCESSES=[{"pid": 5, "name": "/bin/python --token hunter2"}],
        )
    )

    def rows(columns, table):
        return column(session, f"SELECT ({columns}) FROM {table}")

    assert rows("domain, name, duration_ns", "ranges") == [
        ("", "aten::mm", 8),
        ("NCCL", "main", None),
    ]
    assert rows("direction, host_memory", "copies") == [("HtoD", "pageable"), ("DtoH", "pinned")]
    assert rows("api, count, total_ns, max_ns", "api_totals WHERE library = 'os'") == [
        ("poll", 2, 8, 7)
    ]
    assert rows("thread, duration_ns", "overheads") == [(9, 1)]
    assert rows("program, name", "processes JOIN threads USING (process)") == [("python", "main")]
    assert "--cuda-graph-trace=node" in rows("message", "warnings")[0]
    tables = [path.stem for path in session.folder.glob("nsys/tables/*")]
    assert "hunter2" not in str([session.query(f"FROM {table}") for table in tables])


def test_a_launch_takes_the_ranges_around_it_for_its_stack(tmp_path):
    spans = {"step 1": (0, 9), "before": (1, 2), "forward": (4, 8)}
    ranges = [
        {"globalTid": global_id(5, 9), "eventType": 59, "text": text, "start": start, "end": end}
        for text, (start, end) in spans.items()
    ]
    path = export(tmp_path / "export", **{KERNELS: [kernel()], CALLS: [call()]}, NVTX_EVENTS=ranges)

    assert stacks_by_kernel(read(path)) == {"theirs": [["", "forward", None], ["", "step", None]]}


@pytest.mark.parametrize("view", [KERNELS, "unrelated"])
def test_an_export_without_kernels_says_so_and_a_view_is_never_run(tmp_path, view):
    path = export(tmp_path / "export", **{CALLS: [call()]})
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n"
    with contextlib.closing(sqlite3.connect(path)) as database:
        columns = ", ".join(f"i AS {name}" for name in kernel())
        database.execute(f"CREATE VIEW {view} AS SELECT {columns} FROM ({endless})")

    with pytest.raises(GpulabError, match=r"(?s)No GPU work.*CuptiUseRawGpuTimestamps"):
        analyze(str(path), str(tmp_path / "out"))


@pytest.mark.linux
def test_a_real_report_is_opened_by_nsys_and_nothing_is_left_beside_it(tmp_path, monkeypatch):
    nsys = next(programs.location("nsight").glob("nsight-compute-*/host/target-linux-*/nsys"))
    record = [nsys, "profile", "--trace=osrt", "--sample=none", "--cpuctxsw=none", "-o", "made"]
    subprocess.run([*record, "sleep", "0.05"], cwd=tmp_path, check=True, capture_output=True)
    report = tmp_path / "made.nsys-rep"
    (tmp_path / "packed").write_bytes(gzip.compress(report.read_bytes()))
    (tmp_path / "cut").write_bytes(report.read_bytes()[:5000])
    monkeypatch.setenv("GPULAB_NSYS", str(nsys))

    for path in (report, tmp_path / "packed"):
        (slept,) = column(read(path), "SELECT total_ns FROM api_totals WHERE api LIKE '%sleep'")
        assert slept >= 50e6
    with pytest.raises(GpulabError, match="cut short"):
        read(tmp_path / "cut")
    assert {path.name for path in tmp_path.iterdir()} == {report.name, "packed", "cut"}


VALUES = st.none() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.binary(max_size=2)


@settings(max_examples=60)
@given(st.data(), VALUES | st.text(max_size=2))
def test_any_value_in_an_export_is_read_or_refused(data, value):
    nvtx = call(eventType=59, text="a", textId=None, domainId=0)
    gpu = {"id": 0, "name": "card", "uuid": "1", "smCount": 1}
    tables = {KERNELS: kernel(), CALLS: call(), "NVTX_EVENTS": nvtx, "TARGET_INFO_GPU": gpu}
    tables |= {"OSRT_API": call(), "SCHED_EVENTS": call(isSchedIn=1)}
    tables["COMPOSITE_EVENTS"] = call(id=1, cpuCycles=1)
    tables["SAMPLING_CALLCHAINS"] = {"id": 1, "stackDepth": 0, "symbol": 5, "module": 0}
    row = tables[data.draw(st.sampled_from(list(tables)))]
    row[data.draw(st.sampled_from(list(row)))] = value
    with tempfile.TemporaryDirectory() as name, contextlib.suppress(GpulabError):
        path = export(Path(name) / "export", **{table: [row] for table, row in tables.items()})
        with TableWriter(Path(name)) as writer:
            read_nsys(path, writer)
        assert (Path(name) / "kernels.parquet").exists()
