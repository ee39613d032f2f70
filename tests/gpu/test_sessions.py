"""Whole sessions on a real GPU, Nsight included. CONTRIBUTING.md says how to run this."""

import os
import subprocess
from pathlib import Path

from packaging.requirements import Requirement

from gpulab import open_session
from playbooks.targets.prepare import workload_pins
from tests.support.projects import contents
from tests.support.sessions import column, count, invoke, result_of

PYTHON = os.environ.get("GPULAB_TEST_PYTHON", "python3")
PROJECT = Path(__file__).parent / "programs/project"
URL = "http://127.0.0.1:8731"


SECRETS = {"HF_TOKEN": "hf_madeUp0123456789abcdefghijklm", "UNREMARKABLE": "madeUpAndPlain"}


def profile(folder, *flags):
    usual = ["--host=local", f"--python={PYTHON}", "--json", "--out", folder]
    done = invoke("profile", *usual, *flags, env=os.environ | SECRETS)
    print(done.stderr)
    summary = result_of(done)
    assert [one for one in summary["passes"].values() if one["problem"]] == []
    session = open_session(folder)
    if report := next(folder.glob("nsys/*.nsys-rep"), None):  # it is compressed
        nsys = session.manifest.passes["nsys"].argv[0]
        subprocess.run(
            [nsys, "export", "-t", "sqlite", "-o", f"{report}.sqlite", report], check=True
        )
    files = contents(folder)
    print({name: len(data) for name, data in files.items() if "-rep" in name})
    assert [name for name, data in files.items() if b"madeUp" in data] == []
    return summary, session


def test_an_unedited_training_script(tmp_path):
    summary, session = profile(
        tmp_path / "training",
        *("--sync", PROJECT, "--command=python3 train.py --api-key madeUpKey 2>&1 | cat"),
        "--passes=baseline,trace,nsys,ncu,torch",
    )

    lines = (PROJECT / "train.py").read_text().splitlines()
    slowest = summary["top_lines"][0]
    assert (summary["steps"]["basis"], summary["steps"]["count"]) == ("step", 20)
    assert slowest["file"] == "train.py"
    assert lines[slowest["line"] - 1].endswith("the slow line")
    assert summary["counters"]["coverage"] >= 0.95
    assert count(session, "nsys.kernels") == 20 * summary["steps"]["kernels"]
    assert count(session, "torch.operators WHERE inputs IS NOT NULL") > 0
    assert count(session, "baseline.telemetry WHERE power_watts > 0") > 0
    assert summary["warnings"] == []


def test_a_server_with_worker_processes_and_graphs(tmp_path):
    summary, session = profile(
        tmp_path / "server",
        *("--sync", PROJECT, "--command=python3 serve.py 8731"),
        *(f"--ready={URL}/health", f"--load=python3 load.py {URL}/predict"),
        "--passes=baseline,trace,nsys,ncu",
    )

    for name in ("trace", "nsys"):
        in_graphs = f"SELECT count(*) FROM {name}.kernels WHERE in_graph GROUP BY process"
        assert column(session, in_graphs) == [100 * 8] * 2
    assert summary["kernels"]["count"] == 200 * 8
    assert summary["load"]["per_second"] > 0
    assert summary["counters"]["coverage"] == 1
    assert "multiprocessing" not in subprocess.check_output(["ps", "-eo", "args"], text=True)


def test_flan_t5_on_the_pinned_versions(tmp_path):
    summary, session = profile(tmp_path / "flan-t5", "--model=flan-t5", "--weights=random")

    log = (session.folder / "ncu/output.log").read_text()
    size = sum(path.stat().st_size for path in (session.folder / "ncu").rglob("*.*"))
    print(summary["counters"]["coverage"], size, log.count("==PROF== Profiling"))
    assert summary["counters"]["coverage"] >= 0.95
    assert size <= 25e6
    assert (session.folder / "nsys/report.nsys-rep").exists()
    pins = [Requirement(pin) for pin in workload_pins(on_gpu=True)]
    pinned = {
        f"{pin.name}{pin.specifier}" for pin in pins if not pin.marker or pin.marker.evaluate()
    }
    assert pinned <= {name.partition("+")[0] for name in session.manifest.workload.packages}
    assert summary["findings"][0]["id"] == "launch-bound"
