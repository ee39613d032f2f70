"""The lines of kernels that the real Inductor has generated, on a CPU."""

import json
import os
import subprocess

import pytest

from tests.support.forking import WORKLOADS, workload_python

PROGRAM = """import torch, torch._inductor.config
from gpulab_hook.probes import compiled_sources
torch._inductor.config.cpp.vec_isa_ok = False  # finding that out takes long
def model(x, first, second):
    hidden = x @ first
    return hidden @ second
torch.compile(model)(*torch.ones(3, 64, 64))
compiled_sources.Probe(".", None).stop()
"""


@pytest.mark.linux
def test_each_generated_launch_has_the_line_that_it_was_compiled_from(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    env = {"PYTHONPATH": str(WORKLOADS), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    subprocess.run([workload_python(), "train.py"], cwd=tmp_path, env=os.environ | env, check=True)

    (found,) = tmp_path.glob("compiled-*.json")
    rows = json.loads(found.read_text())
    assert [row["stack"][-1][1:] for row in rows] == [["model", 5], ["model", 6]]
    for row in rows:
        generated = (tmp_path / row["file"]).read_text().split("\n")
        assert "extern_kernels.mm(" in generated[row["line"] - 1]
