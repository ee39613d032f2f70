"""`tune` from the command to the file that it hands over, on real PyTorch."""

import subprocess
from pathlib import Path

import pytest

from gpulab.session.session import open_session
from playbooks.trials.versions import counted_timings
from tests.support.forking import workload_python
from tests.support.machine_fixtures import NO_GPU
from tests.support.sessions import failure_of, invoke, result_of
from tests.support.stories import story

pytestmark = pytest.mark.linux

TRAINING = """import torch
import gc, sys, time
heap = [[n] for n in range(500_000)]
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
before = gc.get_stats()[2]["collections"]
for step in range(int(sys.argv[1])):
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
    gc.collect()
print(gc.get_stats()[2]["collections"] - before)
"""


@story
def tuned(record, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(TRAINING)
    flags = ["--host=local", f"--python={workload_python()}", "--steps=6", "--warmup=2"]
    command = ["--sync=.", "--command=python train.py 1000", f"--out={tmp_path / 'out'}"]
    record.result = result_of(invoke("tune", *command, *flags, "--json", cwd=project))
    record.files = sorted(path.name for path in project.iterdir())

    (project / "tuned.py").write_text(Path(record.result["file"]).read_text())
    (project / "train.py").write_text(TRAINING.replace("\n", "\nimport tuned\n", 1))
    argv = [workload_python(), "train.py", "20"]
    record.full_collections = int(subprocess.check_output(argv, cwd=project))


def test_a_fix_that_is_faster_and_proved_is_kept_with_its_line(tuned):
    (kept,) = (fix for fix in tuned.result["fixes"] if fix["kept"])

    assert (kept["id"], kept["agreement"]) == ("no-gc-collect", "identical")
    assert kept["where"] == "at train.py:11"
    assert 1 < tuned.result["interval"][0] < tuned.result["gain"] < tuned.result["interval"][1]


def test_the_work_of_its_timed_runs_is_counted(tuned):
    runs = map(open_session, [tuned.result[side]["session"] for side in ("before", "after")])

    assert [counted_timings(run).calls_per_step for run in runs] == [1, 1]


def test_what_no_fix_can_change_is_named_at_its_line(tuned):
    left = tuned.result["remaining"][0]

    assert (left["id"], left["source"]["line"]) == ("sleep-or-io", 10)
    assert "train.py:10" in (Path(tuned.result["folder"]) / "tune.html").read_text()


def test_the_project_is_only_read(tuned):
    assert tuned.files == ["train.py"]


def test_a_stored_session_is_tuned_on_another_host(make_machine, tmp_path):
    machine = make_machine(files=NO_GPU)
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(TRAINING)
    flags = ["--host=local", f"--python={workload_python()}", "--steps=6", "--passes=baseline"]
    flags += [f"--sync={project}", "--command=python train.py 1000", "--out=first"]
    result_of(invoke("profile", *flags, "--json"))

    result = result_of(invoke("tune", "--session=first", f"--host={machine.target}", "--json"))

    assert [fix["id"] for fix in result["fixes"] if fix["kept"]] == ["no-gc-collect"]
    assert open_session(result["after"]["session"]).manifest.plan.host == machine.target


def test_the_advice_for_a_commands_session_is_tried_and_checked(tuned, tmp_path):
    flags = [f"--advice={tuned.result['before']['session']}", "--host=local", "--json"]

    plain, fixed = result_of(invoke("sweep", *flags, cwd=tmp_path))["rows"]

    assert (plain["gain"], list(fixed["changes"].values())) == (None, ["no-gc-collect"])
    assert fixed["gain"] > 1 and fixed["outputs"] == "same"


def test_the_file_applies_the_fix_in_a_python_without_gpulab(tuned):
    assert tuned.full_collections == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either a program or --session"),
        (["--command=train", "--steps=all"], "stop after some steps"),
        (["--command=train", "--fix=bf61"], "Did you mean bf16?"),
        (["--command=train", "--budget=soon"], "soon"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_runs(tmp_path, flags, message):
    assert message in failure_of(invoke("tune", "--host=local", *flags, cwd=tmp_path))
    assert not list(tmp_path.iterdir())


STALLING = """import sys, time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
for step in range(int(sys.argv[1])):
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(5 if step == 4 else 0.1)
"""


@pytest.mark.parametrize(("length", "is_left_out"), [(1000, True), (11, False)])
def test_a_stall_that_comes_once_is_no_part_of_the_step(tmp_path, length, is_left_out):
    (tmp_path / "train.py").write_text(STALLING)
    flags = ["--host=local", f"--python={workload_python()}", "--steps=6", "--budget=1s", "--json"]

    result = result_of(invoke("tune", f"--command=python train.py {length}", *flags, cwd=tmp_path))

    assert (result["before"]["step_ns"] < 5e9 / 6) == is_left_out
