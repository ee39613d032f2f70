"""A step's time is the GPU's, also where the CPU only queues it, and the headline is the mean."""

import shutil
from pathlib import Path

import pytest

from gpulab import compare, open_session
from gpulab.analysis.summary import summarise
from gpulab.project import project_root
from gpulab.report import wording
from playbooks import flags, sweep
from playbooks.profile import profile
from tests.support.forking import workload_python
from tests.support.timed_sessions import MS, steps, stored, using

TRAINING = """
import sys, torch, queued_gpu
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
while True:
    queued_gpu.launch(float(sys.argv[1]))
    optimizer.step()
"""
MARKED = """
import torch, queued_gpu
for _ in range(5):
    with torch.cuda.nvtx.range("step"):
        queued_gpu.launch(0.2)
"""
MARKED_WITH_A_SLOW_LOADER = """
import time, torch, queued_gpu
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        time.sleep(0.4)
        return index
batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=4, prefetch_factor=3))
time.sleep(2)
while True:
    with torch.cuda.nvtx.range("step"):
        next(batches)
        queued_gpu.launch(0.005)
        queued_gpu.synchronize(1)
"""
WITHOUT_PYTORCH = """
import os, cuda
cuda.init()
for _ in range(6):
    cuda.push("step")
    cuda.launch("gemm", int(os.environ["MS"]) * 10**6)
    cuda.pop()
cuda.sync()
"""


@pytest.fixture
def run(plain_build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    shutil.copy(project_root() / "tests/support/programs/queued_gpu.py", ".")

    def run(source, command, out="out", passes="baseline,trace", python=None):
        Path("train.py").write_text(source)
        workload = flags.workload(None, command, python)
        flags.add_steps(workload, "6")
        return profile(workload, flags.plan("local", None, passes), out)

    return run


@pytest.mark.linux
def test_a_loop_that_never_waits_is_timed_on_the_gpu_and_a_twofold_gain_is_faster(run):
    before = run(TRAINING, "python train.py 0.4", "before", python=workload_python())
    run(TRAINING, "python train.py 0.2", "after", "baseline", workload_python())

    timed = before["steps"]
    assert (timed["count"], timed["timed_by"], timed["on_gpu"]) == (6, "baseline", True)
    assert timed["min_ns"] == pytest.approx(400 * MS, rel=1e-3)
    assert timed["time_ns"] == pytest.approx(400 * MS, rel=0.1)
    assert before["tracing"]["slowdown"] == pytest.approx(1, rel=0.1)
    assert before["warnings"] == []
    # Before the last warm-up step, and twice at the end. Never in between.
    assert Path("before/baseline/output.log").read_text().count("waited for the GPU") == 3
    comparison = compare("before", "after")
    assert (comparison["verdict"], comparison["ratio"]) == ("faster", pytest.approx(0.5, rel=0.1))


@pytest.mark.linux
@pytest.mark.parametrize(("variables", "counts"), [("", {8}), ("RANK=0", {6})])
def test_a_loaders_head_start_does_not_speed_marked_steps_up(run, variables, counts):
    command = f"{variables} python train.py"

    summary = run(MARKED_WITH_A_SLOW_LOADER, command, python=workload_python())

    session, measured = open_session("out"), "FROM {}.steps WHERE NOT is_warmup"
    assert {len(session.query(measured.format(name))) for name in session.passes} == counts
    assert summary["steps"]["time_ns"] > 0.6 * 400 * MS / 4
    assert summary["findings"][0]["id"] == "input-starved"


@pytest.mark.linux
def test_marked_steps_that_are_still_queued_when_the_program_ends_are_timed(run):
    timed = run(MARKED, "python train.py", passes="baseline", python=workload_python())["steps"]

    assert (timed["count"], timed["time_ns"]) == (4, pytest.approx(200 * MS, rel=1e-3))


@pytest.mark.linux
def test_without_pytorch_the_traced_kernels_time_steps_that_end_early(run):
    summary = run(WITHOUT_PYTORCH, "MS=100 python3 train.py", "before")
    run(WITHOUT_PYTORCH, "MS=50 python3 train.py", "after")

    assert (summary["steps"]["timed_by"], summary["steps"]["time_ns"]) == ("trace", 100 * MS)
    assert "comes from the traced kernels" in summary["warnings"][0]
    comparison = compare("before", "after")
    assert (comparison["verdict"], comparison["ratio"]) == ("faster", pytest.approx(0.5))


@pytest.mark.linux
def test_a_sweep_does_not_rank_variants_by_their_queueing(run):
    Path("train.py").write_text(WITHOUT_PYTORCH)
    workload, plan = flags.workload(None, "python3 train.py"), flags.plan("local", None, "baseline")

    rows = sweep.run(workload, plan, sweep.Request(vary=["MS=100,50"], out="out"))["rows"]

    assert [row["latency_ns"] for row in rows] == [100 * MS, 50 * MS]


def test_a_checkpoint_in_every_tenth_step_is_in_the_headline(tmp_path):
    session = stored(tmp_path, {"model": "mnist"}, baseline=steps(*([12.5] * 9 + [192.5]) * 2))

    summary = summarise(open_session(session))

    assert (summary["steps"]["time_ns"], summary["steps"]["median_ns"]) == (30.5 * MS, 12.5 * MS)
    assert wording.figures(summary)[0][:2] == ("Step time", "30.5 ms")


def test_a_twofold_gain_is_faster_in_spite_of_regular_checkpoints(tmp_path):
    times = ([12.5] * 6 + [192.5] + [12.5] * 3) * 2
    before = stored(tmp_path / "before", baseline=using(*times, cpu_share=0.0))
    after = stored(tmp_path / "after", baseline=using(*(ms / 2 for ms in times), cpu_share=0.0))
    unsteady = stored(tmp_path / "unsteady", baseline=using(*sorted(times), cpu_share=0.0))

    assert compare(before, after)["verdict"] == "faster"
    assert compare(unsteady, after)["verdict"] == "unclear"
