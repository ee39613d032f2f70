"""The planted faults of tests/gpu/programs/faults.py, and what their sessions must show.

`python -m tests.support.faults FOLDER` keeps the sessions under FOLDER as the fixtures. A second
argument names another folder of fixtures.
"""

import re
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq

from gpulab.project import project_root
from gpulab.session.manifest import Manifest
from gpulab.session.tables import TableWriter

PROGRAM = project_root() / "tests/gpu/programs/faults.py"
RECORDED = project_root() / "tests/fixtures/faults"

# Each fault, and the code on the line that its finding must point at.
FAULTS = {
    "launch-bound": "x.mul_(0.99)",
    "input-starved": "next(batches)",
    "blocking-sync": "loss.item()",
    "pageable-copies": "batch.to(",
    "repeated-copies": "weights.to(",
    "tensor-cores-unused": "y = x @ weights",
    "unfused-attention": "scores.softmax(",
    "small-grids": "logits.softmax(",
}


def check_twins(fault, faulty, fixed):
    """The fault ranks first, at its line; its twin is faster and free of it."""
    first = faulty["findings"][0]
    assert first["id"] == fault
    assert first["source"]["file"].endswith("faults.py")
    assert FAULTS[fault] in PROGRAM.read_text().splitlines()[first["source"]["line"] - 1]
    assert fault not in [finding["id"] for finding in fixed["findings"]]
    assert fixed["steps"]["time_ns"] < 0.9 * faulty["steps"]["time_ns"]


def keep(session, fixtures):
    """Its manifest and tables, less others' source and the machine's folders and package list."""
    kept = fixtures / session.name
    shutil.rmtree(kept, ignore_errors=True)
    for table in session.glob("*/tables/*.parquet"):
        if table.stem == "source_lines":
            continue
        with TableWriter(kept / table.parent.relative_to(session)) as tables:
            for row in pq.read_table(table).to_pylist():
                tables.add(table.stem, **row | _short_paths(row))
    manifest = Manifest.load(session)
    manifest.plan, manifest.host.home = None, "~/.cache/gpulab"
    del manifest.tracer["library"]
    manifest.workload.env, manifest.workload.python = {}, "python3"
    manifest.workload.command = re.sub(r"\S*/python3", "python3", manifest.workload.command)
    for ran in manifest.passes.values():
        ran.argv = []
    manifest.workload.packages = [p for p in manifest.workload.packages if p.startswith("torch=")]
    manifest.save(kept)


def _short_paths(row):
    def short(path):
        telling = re.search(r"/(lib/python3|gpulab_hook/).*", path)
        return telling[0] if telling else Path(path).name

    return {key: short(row[key]) for key in ("file", "program", "cupti") if row.get(key)}


if __name__ == "__main__":
    for manifest_file in Path(sys.argv[1]).rglob("manifest.json"):
        keep(manifest_file.parent, Path(sys.argv[2]) if sys.argv[2:] else RECORDED)
