"""Steps without edits, in the real PyTorch on a CPU."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.project import project_root
from gpulab.readers.hook_files import PROBED, found_steps
from gpulab.remote import files
from gpulab.remote.runner.stop_conditions import HOOKED
from playbooks import flags
from playbooks.passes import PASSES
from playbooks.passes.kind import hook_files
from playbooks.profile import profile
from tests.support.forking import workload_python
from tests.support.sessions import column

TRAINING = """
import signal, sitecustomize, torch
signal.signal(signal.SIGTERM, lambda *_: open("checkpoint", "w"))
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    for batch in torch.utils.data.DataLoader(torch.ones(200, 8), batch_size=2, num_workers=1):
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def python():
    return workload_python()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, python=None, env=(), passes=None, **steps):
        workload = flags.workload(None, command, python)
        flags.add_steps(workload, **{"steps": None} | steps)
        flags.add_project(workload, None, None, env, (), ())
        return profile(workload, flags.plan("local", None, passes), "out")

    return run


COPYING = """
import copy, pickle, torch
model, x = torch.nn.LSTM(2, 2), torch.ones(1, 2)  # whose class has a __getstate__ of its own
first = model(x)[0]
copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
torch.nn.init.zeros_(model.weight_ih_l0)
assert all(each(x)[0].equal(first) for each in copies)
while True:
    model(x)
"""


def test_a_copy_of_a_watched_model_runs_its_own_weights(run, python):
    Path("infer.py").write_text(COPYING)

    run("python infer.py", python, passes="baseline", steps="5")

    assert open_session("out").summary["steps"]["count"] == 5


def test_how_steps_are_found(python, tmp_path):
    program = project_root() / "tests/support/programs/unedited.py"
    env = os.environ | {"PYTHONPATH": files.store("hook", hook_files())}

    found = json.loads(subprocess.check_output([python, program, tmp_path], env=env, timeout=300))

    # Its source, the steps measured, and the pieces of work done in those and the warm-up.
    assert found == {
        "accumulating": ["optimizer steps", 5, (3 + 5) * 4],
        "evaluating": ["optimizer steps", 5, 3 + 5],
        "pipeline": ["module calls", 5, 3 + 5],
        "generating": ["generate", 5, (3 + 5) * 7],
        "compiled": ["compiled calls", 5, 3 + 5],
        "scripted": ["module calls", 5, 6 + 3 + 5],  # it takes over from the eager one
        "traced": ["module calls", 5, 3 + 5],
        "marked": ["own marks", 5, (1 + 5) * 2],
        "subclassed": ["optimizer steps", 5, 3 + 5],
        "once": [0, 0],
        "scaled": ["optimizer steps", 5, 3 + 5],
        "never_stepping": ["module calls", 5, 0],
        "compiled_in_place": ["compiled calls", 5, 3 + 5],
        "compiled_function": ["compiled calls", 5, 3 + 5],
        "compiled_optimizer": ["module calls", 5, 3 + 5],
        "compiled_inside": ["module calls", 5, 3 + 5],
        "generating_once": ["tokens", 5, 100],  # another call might have followed
        "changing_modules": ["module calls", 5, 0],
        "fused": ["module calls", 5, 3 + 5],
    }


def test_an_endless_training_script_is_measured_profiled_and_ended(run, python):
    Path("train.py").write_text(TRAINING)
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('their own sitecustomize')")

    summary = run("python train.py; touch went-on", python, ["PYTHONPATH=own"], steps="7")

    assert (summary["kind"], summary["steps"]["basis"]) == ("cpu", "step")
    assert (summary["steps"]["count"], summary["steps"]["timed_by"]) == (7, "baseline")
    (addmm,) = [row for row in summary["operators"]["top"] if row["name"] == "aten::addmm"]
    assert addmm["count"] == 3
    session = open_session("out")
    assert "8" in column(session, "SELECT inputs FROM operators WHERE name = 'aten::addmm'")[0]
    assert column(session, "SELECT max(allocated_bytes) FROM memory")[0] > 0
    assert "their own sitecustomize" in Path("out/baseline/output.log").read_text()
    assert {path.name for path in Path().iterdir()} == {"train.py", "own", "out"}


def test_the_duration_waits_from_the_moment_that_torch_begins_to_load(tmp_path):
    (tmp_path / "torch.py").write_text(
        f"import os; print(os.path.exists(f'{HOOKED}-{{os.getpid()}}'))"
    )
    env = {
        "PYTHONPATH": files.store("hook", hook_files()),
        "GPULAB_HOOK": json.dumps({"control": str(tmp_path)}),
    }

    shown = subprocess.check_output([sys.executable, "-Bc", "import torch"], cwd=tmp_path, env=env)

    assert shown == b"True\n"


def test_a_program_with_no_steps_is_ended_after_its_duration(run):
    summary = run("sleep 600", duration="1s")

    assert summary["steps"]["basis"] == "whole-process"
    assert summary["passes"] == {
        "baseline": {"state": "finished", "problem": None},
        "sample": {
            "state": "left out",
            "problem": "no steps of a PyTorch or JAX program were found",
        },
        "torch": {"state": "left out", "problem": "no steps of a PyTorch program were found"},
    }


@pytest.mark.linux
def test_steps_all_lets_a_marked_program_run_to_its_end(run, plain_build, monkeypatch):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    Path("train.py").write_text("import cuda\nfor _ in range(50): cuda.push('step'); cuda.pop()")

    summary = run("python3 train.py", passes="baseline", steps="all", warmup="4")

    assert (summary["steps"]["count"], summary["passes"]["baseline"]["state"]) == (46, "exited")


@pytest.mark.parametrize(
    ("weight", "outputs"),
    [("2", {"finite": True, "values": [6.0]}), ("float('nan')", {"finite": False, "values": []})],
)
def test_a_users_program_gets_the_probes_of_the_built_in_workloads(
    run, python, monkeypatch, weight, outputs
):
    probes = [*PASSES["baseline"].probes, "outputs"]
    monkeypatch.setitem(PASSES, "baseline", replace(PASSES["baseline"], probes=probes))
    Path("infer.py").write_text(
        "import torch\nmodel = torch.nn.Linear(3, 1, bias=False)\n"
        f"model.weight.data.fill_({weight})\nwhile True: model(torch.ones(3))"
    )

    run("python infer.py", python, passes="baseline", steps="2")

    (found,) = (json.loads(path.read_bytes()) for path in Path("out/baseline").glob(PROBED))
    assert found["peak_memory_bytes"] > 10e6
    assert outputs.items() <= found["outputs"].items()


SLOW_LOADER = """
import os, time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        time.sleep(0.6)
        return torch.ones(8)
model = torch.nn.Linear(8, 4)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if os.environ.get("RANK") == "0":
    next(idle := iter(torch.utils.data.DataLoader(range(99), num_workers=1)))
loader = torch.utils.data.DataLoader(Slow(), num_workers=6, prefetch_factor=3)
for step, batch in enumerate(torch.ones(1000, 1, 8) if os.environ.get("RANK") == "1" else loader):
    time.sleep(2.5 if step == 0 else 0.01)
    model(batch).sum().backward()
    optimizer.step()
"""
TWO_RANKS = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


@pytest.mark.parametrize("warmup", [None, "1"])
def test_batches_from_a_slow_start_do_not_hide_a_slow_loader(run, python, warmup):
    Path("train.py").write_text(SLOW_LOADER)

    steps = run(f"{python} train.py", python, passes="baseline", steps="10", warmup=warmup)["steps"]

    (taken,) = Path("out/baseline").glob("steps-*.jsonl")
    assert len(found_steps(taken)) == len(taken.read_text().splitlines()) > 3 + 12
    assert steps["count"] == 12
    assert steps["time_ns"] > 0.85 * 0.6e9 / 6


def test_a_rank_without_a_loader_goes_on_until_the_other_has_its_steps(run, python):
    Path("train.py").write_text(SLOW_LOADER)
    command = f"{python} {TWO_RANKS} train.py"

    run(command, python, ["GLOO_SOCKET_IFNAME=lo"], "baseline", steps="12")

    measured = "SELECT count(*) FROM baseline.steps GROUP BY process"
    assert column(open_session("out"), measured) == [12, 12]
