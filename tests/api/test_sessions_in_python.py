"""`gpulab.analyze` and `gpulab.profile`, and the tables and display of what they return."""

import json
import subprocess
import sys

import pytest

import gpulab
import tasks
from gpulab.api.calls import REPEATABLE
from gpulab.session.result_tables import RESULTS
from tests.programs import location
from tests.support import kineto
from tests.support.sessions import FIXTURES, column

HOSTILE = '<img src=x onerror="alert(1)">'


@pytest.fixture(autouse=True)
def with_pandas(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(location("notebook"))])


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    events = kineto.loop(4, kernels=[("gemm", 300), (HOSTILE, 100)])
    (folder / "my trace.json").write_text(json.dumps({"traceEvents": events}))
    return gpulab.analyze(folder / "my trace.json", out=folder / "out")


def test_rows_of_gpu_work_carry_their_step(session):
    rows = session.df("SELECT step, count(*) AS n FROM kernels GROUP BY step ORDER BY step")

    assert rows.step.tolist() == column(session, "SELECT step FROM steps ORDER BY step")
    assert rows.n.tolist() == [2] * 4


def test_results_are_tables_that_agree_with_the_summary(session):
    assert session.df("budget").ns.sum() == session.summary["steps"]["mean_ns"]
    assert session.df("findings").id.tolist() == [f["id"] for f in session.summary["findings"]]
    assert len(session.df("FROM kernels WHERE name = ?", "gemm")) == 4


def test_the_display_has_the_verdict_and_a_flame_graph_and_names_stay_text(session):
    shown = session._repr_html_()

    assert "gemm: 75%" in shown and "&lt;img" in shown
    assert "<img" not in shown and "<script" not in shown


def test_a_session_of_the_first_format_is_shown_and_has_every_table():
    old = gpulab.open_session(FIXTURES / "session-v1")

    assert "Flame graph" in old._repr_html_()
    assert [name for name in RESULTS if len(old.df(name))] == ["findings"]


def test_profile_takes_lists_mappings_and_switches(tmp_path):
    command = [sys.executable, "-c", "import os; print(os.environ['A'], os.environ['B'])"]
    env, out = {"A": "it's -a", "B": 2}, tmp_path / "out"

    session = gpulab.profile(
        command=command, env=env, passes=["baseline"], in_place=True, host="local", out=out
    )

    assert (session.folder / "baseline/output.log").read_text() == "it's -a 2\n"
    assert set(tasks.profile.iterable) == REPEATABLE


@pytest.mark.parametrize(
    ("flags", "cause"), [({}, "missing.json"), ({"stpe": "a"}, "Did you mean --step?")]
)
def test_a_failure_is_raised_with_its_cause(flags, cause):
    with pytest.raises(gpulab.GpulabError, match=cause):
        gpulab.analyze("missing.json", **flags)


def test_none_of_it_imports_pulumi():
    script = "import sys, gpulab; [getattr(gpulab, n) for n in gpulab.__all__]; print(*sys.modules)"

    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "duckdb" in imported and "pulumi" not in imported
