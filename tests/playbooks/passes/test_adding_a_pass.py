"""A pass with its own probe, table, measure and finding takes only new files and registry lines."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpulab.project import project_root
from gpulab.session.roles import SOURCES
from playbooks.passes import PASSES
from tests import programs
from tests.support.forking import workload_python
from tests.support.sessions import failure_of, result_of

FILES = {
    "probe.py": "workloads/gpulab_hook/probes/heap.py",
    "pass_kind.py": "playbooks/passes/heap.py",
    "measure.py": "gpulab/analysis/heap.py",
    "finding.py": "gpulab/analysis/findings/heap.py",
}
# For each file, the text after which its line goes.
LINES = {
    "gpulab/session/tables.py": (
        '"warnings": {"message": TEXT},',
        '"heap_blocks": {"stack": INT, "count": LONG, "bytes": LONG},',
    ),
    "gpulab/session/roles.py": (
        "SOURCES = {",
        '"heap": Source(Role.EXTRA, "tracemalloc", ("heap_blocks",)),',
    ),
    "playbooks/passes/__init__.py": (
        '"ncu": NCU,\n}',
        'from playbooks.passes.heap import HEAP; PASSES["heap"] = HEAP',
    ),
    "gpulab/analysis/measures.py": (
        "MEASURES: list[Measure] = []",
        "from gpulab.analysis.heap import HEAP; MEASURES.append(HEAP)",
    ),
}
LEAKS = """import torch
model, kept = torch.nn.Linear(2, 2), []
while True:
    model(torch.ones(2))
    kept.append(bytes(1_000_000))
"""
STEPS, LEAKING_LINE = 4, 5
LEAKED = pytest.approx(STEPS * 1_000_000, rel=0.01)


@pytest.fixture(scope="module")
def invoke(tmp_path_factory):
    """Run a task of a copy of the project that has the toy pass."""
    root, work = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("work")
    for name in ("gpulab", "playbooks", "workloads", "native/src"):
        shutil.copytree(project_root() / name, root / name)
    shutil.copy(project_root() / "tasks.py", root)
    for name, place in FILES.items():
        shutil.copy(project_root() / "tests/support/toy_pass" / name, root / place)
    for name, (anchor, line) in LINES.items():
        before, after = (root / name).read_text().split(anchor)
        (root / name).write_text(f"{before}{anchor}\n{line}{after}")
    (work / "leaks.py").write_text(LEAKS)

    def invoke(*words):
        argv = [sys.executable, "-m", "invoke", "--search-root", root, *words]
        env = os.environ | {"PYTHONPATH": str(root)}
        return subprocess.run(argv, cwd=work, env=env, capture_output=True, text=True)

    return invoke


def profile(invoke, *flags):
    return invoke("profile", "--host=local", f"--python={workload_python()}", *flags)


@pytest.fixture(scope="module")
def summary(invoke):
    flags = ["--command=python leaks.py", f"--steps={STEPS}", "--passes=baseline,torch,heap"]
    return result_of(profile(invoke, *flags, "--json"))


def test_every_kind_of_pass_has_a_role():
    assert PASSES.keys() == SOURCES.keys()


def test_an_extra_pass_does_not_become_the_profile(summary):
    assert (summary["kind"], summary["tracing"]["pass"]) == ("cpu", "torch")
    assert summary["steps"]["timed_by"] == "baseline"


def test_its_measure_is_in_the_summary(summary):
    (measure,) = summary["measures"]
    top = measure["top_lines"][0]

    assert (measure["name"], measure["unit"], measure["total"]) == ("heap", "bytes", LEAKED)
    assert (Path(top["file"]).name, top["line"]) == ("leaks.py", LEAKING_LINE)
    assert top["total_bytes"] == LEAKED


def test_its_finding_needs_no_kernels_and_saves_bytes(summary):
    (finding,) = (each for each in summary["findings"] if "most_saved_bytes" in each)

    assert (finding["id"], finding["source"]["line"]) == ("heap-grows", LEAKING_LINE)
    assert (finding["most_saved_bytes"], finding["most_saved_ns"]) == (LEAKED, 0)


def test_it_has_a_flame_graph_beside_the_profiles(summary):
    html = Path(summary["session"], "report.html").read_text()
    data = json.loads(re.search(r'id="data">(.*?)</script>', html)[1])

    assert (data["flame"]["unit"], data["heap-flame"]["unit"]) == ("nanoseconds", "bytes")
    assert sum(node[2] for node in data["heap-flame"]["nodes"]) == LEAKED
    assert "Memory held by call stack" in html


def test_pprof_reads_its_export(invoke, summary):
    files = result_of(invoke("export", summary["session"], "--format=pprof", "--json"))["files"]
    (pprof,) = programs.location("go").glob("go/pkg/tool/*/pprof")

    shown = subprocess.check_output([pprof, "-top", "-lines", files["heap-pprof"]], text=True)

    assert files.keys() == {"pprof", "heap-pprof", "memory-pprof"}
    assert "Type: heap" in shown
    assert re.search(rf"^ *3\.8\dMB .*leaks\.py:{LEAKING_LINE}$", shown, re.MULTILINE), shown


def test_a_built_in_workload_gets_the_same_probe(invoke):
    done = profile(invoke, "--model=small-cnn", "--steps=1", "--passes=heap")

    assert done.returncode == 0, done.stderr
    assert "Top lines by memory held" in done.stdout
    assert re.search(r"The heap grows \(heap-grows, at most [\d.]+ k?B\)", done.stdout)


def test_a_pass_that_leaves_its_own_table_empty_fails(invoke):
    done = profile(invoke, "--command=true", "--passes=heap")

    assert "No row of heap_blocks was captured in the heap pass." in failure_of(done)
