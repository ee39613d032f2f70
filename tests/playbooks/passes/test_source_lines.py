"""A pass keeps the lines around those that launched work."""

import shutil
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.session.manifest import Code, Manifest, Plan, Workload
from playbooks.profile import profile, resume

pytestmark = pytest.mark.linux

TOKEN = "hf_" + "a1B2" * 8
PROGRAM = f"""import cuda
cuda.init()
far_above = 1
for step in range(3):
    cuda.push("step")
    login = "{TOKEN}"
    word = "open sesame"
    cuda.raw_launch(b"gemm", 1_000_000)
    cuda.pop()
    pass
    pass
far_below = 1
"""


@pytest.fixture(autouse=True)
def project(plain_build, monkeypatch, tmp_path):
    for name, value in {**plain_build.gpu_variables, "WORD": "open sesame"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("train.py").write_text(PROGRAM)


def profiled(out, **how):
    workload = Workload(command="python3 train.py", secrets=["WORD"], **how)
    profile(workload, Plan(passes=["trace"], host="local", timeout_seconds=60), str(out))
    return open_session(out)


@pytest.mark.parametrize("how", ["copied", "in place", "synced"])
def test_the_lines_around_a_launch_are_kept_without_secrets(tmp_path, how):
    code = Code(folder=str(Path.cwd())) if how == "synced" else None

    session = profiled(tmp_path / "out", code=code, in_place=how == "in place")

    rows = session.query("FROM source_lines ORDER BY line")
    assert {row["file"] for row in rows} == {session.summary["top_lines"][0]["file"]}
    assert [row["line"] for row in rows] == [5, 6, 7, 8, 9, 10, 11]
    assert [row["text"].strip() for row in rows[1:3]] == ['login = "[secret]"', 'word = "[secret]"']
    report = (session.folder / "report.html").read_text()
    assert "cuda.raw_launch(" in report and "far_above" not in report


def test_no_file_is_read_because_a_stored_trace_names_it(tmp_path):
    folder = profiled(tmp_path / "out", in_place=True).folder
    shutil.rmtree(folder / "trace/tables")
    manifest = Manifest.load(folder)
    manifest.state = "interrupted"
    manifest.save(folder)

    summary = resume(str(folder), None, yes=True)

    assert summary["top_lines"][0]["file"] == str(Path("train.py").absolute())
    assert not open_session(folder).is_stored("source_lines")
