"""The benchmarks' inputs hold what they claim to. Nothing here is timed."""

import sys

import pytest

from benchmarks import analysis, inputs, resource_usage
from benchmarks.suite import bench, print_results
from gpulab import open_session
from gpulab.errors import GpulabError
from tests.support.sessions import column, read

TOTALS = "SELECT count(*) AS count, sum(duration_ns) AS total_ns FROM kernels"
LAUNCHED = f"{TOTALS} SEMI JOIN calls USING (process, correlation)"


def test_generated_inputs_hold_their_totals_with_a_launch_for_each_kernel(tmp_path):
    in_session = inputs.session(tmp_path / "session", 20_000)
    in_trace = inputs.pytorch_trace(tmp_path / "trace", 300_000)

    assert open_session(tmp_path / "session").query(LAUNCHED) == [in_session]
    assert read(tmp_path / "trace").query(LAUNCHED) == [in_trace]


def test_a_repeated_export_holds_its_copies_apart(shared_data, tmp_path):
    source = shared_data / "nsys-sqlite/h200-flan-t5.sqlite.gz"
    true = inputs.repeated_nsys_export(source, tmp_path / "export", 2)

    session = read(tmp_path / "export")
    assert session.query(LAUNCHED) == [true] == [{"count": 2 * 27_431, "total_ns": 2 * 54_201_006}]
    assert column(session, "SELECT count(DISTINCT correlation) FROM kernels") == [true["count"]]


def test_peak_memory_is_the_childs_own():
    def peak(megabytes):
        return resource_usage.run(
            "test", [sys.executable, "-c", f"b'x' * {megabytes}_000_000"]
        ).peak_bytes

    assert peak(1) < 50e6 < 100e6 < peak(100)


def test_without_a_gpu_bench_runs_what_needs_none(monkeypatch, capsys):
    def small(rounds, folder, show):
        return analysis.large_session(1, folder, show, kernels=100_000)

    monkeypatch.setattr("benchmarks.suite.WITHOUT_GPU", {"large-session": small})
    run = bench("large-session", None, None)
    print_results(run)

    assert (run["gpu"], run["benchmarks"]["large-session"]["kernels"]) == (None, 100_000)
    assert "peak mb" in capsys.readouterr().out
    with pytest.raises(GpulabError, match="need a GPU: storm"):
        bench("storm", None, None)


def test_a_failure_does_not_lose_the_earlier_benchmarks(monkeypatch, capsys):
    def fail(*_):
        raise GpulabError("It failed.", "")

    benchmarks = {"compare": lambda *_: {"false_alarms": "1%"}, "upload": fail}
    monkeypatch.setattr("benchmarks.suite.WITHOUT_GPU", benchmarks)

    with pytest.raises(GpulabError, match="It failed"):
        bench("compare,upload", None, None)

    assert "false alarms" in capsys.readouterr().err


def test_kernels_can_each_have_a_name_of_their_own(tmp_path):
    inputs.session(tmp_path, 10_000, distinct_names=True)

    assert column(open_session(tmp_path), "SELECT count(DISTINCT name) FROM kernels") == [10_000]
