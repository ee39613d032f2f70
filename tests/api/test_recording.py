"""`gpulab.record()` on real PyTorch: in the example notebook's kernel, and in a script."""

import json
import subprocess
import textwrap

import pytest

import gpulab
from gpulab.project import project_root

pytestmark = pytest.mark.linux

EXECUTE = """
import json, sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], as_version=4)
print(json.dumps(nbclient.execute(notebook, kernel_name="ours", timeout=300)))
"""


def test_the_example_notebook_names_the_slow_line_of_its_cell(
    python_with_torch, tmp_path, monkeypatch
):
    (kernel := tmp_path / "kernels/ours").mkdir(parents=True)
    argv = [str(python_with_torch), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "ours"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    argv = [python_with_torch, "-c", EXECUTE, project_root() / "examples/notebook.ipynb"]

    cells = json.loads(subprocess.check_output(argv, cwd=tmp_path))["cells"]

    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    shown, findings, budget = (o["data"]["text/html"] for o in outputs if "data" in o)
    assert "waits for its input" in shown and "In[1]:18" in shown
    assert "Where a step goes" in shown and "Flame graph" in shown
    assert "input-starved" in findings and "<td>data</td>" in budget
    session = gpulab.open_session(next(tmp_path.glob("sessions/*/")))
    assert session.summary["steps"]["timed_by"] == "baseline"
    assert "time.sleep(0.002)" in (session.folder / "report.html").read_text()
    assert not session.query("FROM frames WHERE file LIKE '%ipykernel%'")


def test_blocks_with_marked_steps_with_none_and_with_an_error(python_with_torch, tmp_path):
    script = """
        import sys, time, torch, gpulab
        model, x = torch.nn.Linear(64, 64), torch.ones(64, 64)
        try:
            with gpulab.record("failed"):
                1 / 0
        except ZeroDivisionError:
            pass
        with gpulab.record("marked") as recording:
            for _ in range(16):
                model(x); model(x); time.sleep(0.01)
                recording.step()
        with gpulab.record("once"):
            model(x)
        assert not (sys.gettrace() or torch.autograd._profiler_enabled() or "pulumi" in sys.modules)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))

    subprocess.run([python_with_torch, "script.py"], cwd=tmp_path, check=True)

    marked, once = (gpulab.open_session(tmp_path / name).summary for name in ("marked", "once"))
    assert (marked["steps"]["count"], marked["flops"]["per_step"]) == (10, 2 * 2 * 64**3)
    assert once["flops"]["per_step"] == 2 * 64**3
    assert "without the profiler" in once["warnings"][0] and not marked["warnings"]
    assert not (tmp_path / "failed").exists()


def test_quick_lines_of_python_get_their_own_time_and_not_that_of_logging_them(
    python_with_torch, tmp_path
):
    script = """
        import time, torch, gpulab
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters())
        with gpulab.record("out"):
            for _ in range(600_000):  # set-up, which fills the log of lines
                pass
            for _ in range(16):
                for _ in range(40_000):
                    pass
                time.sleep(0.05)
                optimizer.step()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))

    subprocess.run([python_with_torch, "script.py"], cwd=tmp_path, check=True)

    summary = gpulab.open_session(tmp_path / "out").summary
    finding = summary["findings"][0]
    assert (finding["source"]["line"], summary["warnings"]) == (11, [])
    assert "Vectorise" not in finding["advice"]
    assert sum(c["ns"] for c in summary["budget"] if (c["source"] or {}).get("line") == 11) > 40e6
