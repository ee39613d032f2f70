"""Running stored sessions again, for replay and for compare --rounds, on this machine."""

import json
import os
import shutil
import statistics
from pathlib import Path

import pytest

from gpulab import GpulabError
from gpulab.common import cache
from gpulab.remote.workspace import snapshots
from gpulab.session.manifest import Code, Manifest, Plan, Workload
from playbooks import flags
from playbooks.compare import compare
from playbooks.profile import profile
from playbooks.replay import matching_lab, print_replay, replay
from playbooks.staging import consent
from playbooks.staging.sync import sync
from playbooks.targets import prepare
from playbooks.targets.connect import connect
from playbooks.trials import rerun
from tests.support.sessions import FIXTURES
from tests.support.timed_sessions import host_with, steps, stored, traced, unmarked

RUNS_GEMV = """
import cuda
cuda.init()
for step in range(3):
    cuda.push("step")
    cuda.launch("gemv", 1_000_000)
    cuda.sync()
    cuda.pop()
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOG", str(tmp_path_factory.mktemp("outside") / "log"))


def project(version, seconds=0):
    Path("project").mkdir(exist_ok=True)
    Path("project/job.sh").write_text(f'echo {version} >> "$LOG"; sleep {seconds} # {Path.cwd()}')
    return Code(folder=str(Path("project").absolute()))


def forget_code():
    for session in Path().glob("*/manifest.json"):
        held = Manifest.load(session.parent).workload.code.content_hash
        shutil.rmtree(cache.entry(snapshots.KIND, held), ignore_errors=True)


def logged():
    return Path(os.environ["LOG"]).read_text().split()


def test_ones_own_session_replays_unasked_for_as_long_as_its_code_can_be_found(capsys):
    workload = Workload(command="sh job.sh", code=project("old"))
    session = profile(workload, flags.plan("local", None, "baseline"), "old")["session"]
    Path("project").rename("moved")
    forget_code()

    replayed = replay(session, host="local", sync="moved", out="again")

    assert logged() == ["old", "old"]
    assert replayed["unmatched"] == [] and replayed["after"]["session"] == replayed["session"]
    print_replay(replayed)
    printed = capsys.readouterr()
    assert "run the command: sh job.sh" in printed.err and "was matched" in printed.out

    forget_code()
    Path("moved/job.sh").write_text("true")
    with pytest.raises(GpulabError, match="would judge other code"):
        compare("again", "again", rounds="3", host="local", out="lost")
    (ran,) = Path("lost/rounds").iterdir()
    differences = compare("again", str(ran))["environment"]
    assert [(row["group"], row["name"]) for row in differences] == [("code", "content_hash")]


def test_rounds_run_each_sides_own_code_in_pairs(monkeypatch):
    monkeypatch.setattr("playbooks.compare.FEWEST_ROUNDS", 2)
    with connect("local") as target:
        for version, seconds in {"old": 0, "new": 0.3}.items():
            code, _ = sync(target.agent, project(version, seconds))
            stored(Path(version), {"command": "sh job.sh", "code": code}, baseline=unmarked)

    result = compare("old", "new", rounds="2", host="local", out="out", yes=True)

    assert logged() in (["old", "new", "new", "old"], ["new", "old", "old", "new"])
    assert (result["rounds"], result["before"]["processes"]) == (2, 2)
    walls = [
        Manifest.load(run).passes["baseline"].wall_ns for run in Path("out/rounds").glob("*-after")
    ]
    assert result["figures"][0]["after_ns"] == pytest.approx(statistics.geometric_mean(walls))


def test_rounds_that_can_give_no_verdict_stop_after_the_first(monkeypatch):
    def run(workload, plan, out):
        stored(Path(out), baseline=steps(10) if workload.command == "marked" else unmarked)

    monkeypatch.setattr("playbooks.trials.rounds.profile", run)
    sides = [stored(Path(name), {"command": name}, baseline=unmarked) for name in ("a", "marked")]
    with pytest.raises(GpulabError, match="have no ratio"):
        compare(*sides, rounds="10", host="local", out="out", yes=True)
    assert len(list(Path("out/rounds").iterdir())) == 2


@pytest.mark.parametrize("workload", [{"command": "train"}, {"model": "mnist"}], ids=str)
def test_rounds_that_could_not_see_an_edit_are_neither_suggested_nor_run(workload):
    before, after = (
        stored(Path(name), workload | {"details": {"scripts_hash": name}}, ms, baseline=unmarked)
        for name, ms in {"old": 900, "new": 950}.items()
    )
    assert "--sync" in compare(before, after)["next_step"]
    with pytest.raises(GpulabError, match="today's files on both sides"):
        compare(before, after, rounds="3")


@pytest.mark.linux
def test_a_replay_takes_another_gpu_and_tells_when_other_kernels_ran(plain_build, monkeypatch):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)
    Path("train.py").write_text(RUNS_GEMV)
    plan = Plan(timeout_seconds=60, device="GPU-of-another-host", passes=["trace"])
    recorded = {"plan": plan, "host": host_with("Tesla T4")}
    gemm = traced(3, [("/train.py", 1, "gemm", 1)])
    session = stored(Path("first"), {"command": "python3 train.py"}, manifest=recorded, trace=gemm)

    replayed = replay(session, host="local", yes=True)

    assert Manifest.load(Path(replayed["session"])).plan.device == "0"
    match = replayed["same_kernels"]
    assert (match["same"], match["only_before"], match["only_after"]) == (False, ["gemm"], ["gemv"])


def test_a_colleagues_session_is_shown_first_and_then_fitted_to_this_host(monkeypatch, capsys):
    monkeypatch.setenv("MY_TOKEN", "a-long-secret")
    command = 'echo ran >> "$LOG" #\r\x1b[2K'
    workload = {"command": command, "secrets": ["MY_TOKEN"], "python": "/their/python"}
    plan = Plan(
        timeout_seconds=60, host="them@127.0.0.1:9", cwd="/theirs", device="3", passes=["trace"]
    )
    theirs = {"plan": plan, "host": host_with("Tesla T4")}
    session = stored(Path("theirs"), workload, manifest=theirs, baseline=unmarked)

    with pytest.raises(GpulabError, match="add --yes"):
        replay(session)
    shown = capsys.readouterr().err
    assert r"#\r\x1b[2K" in shown and "secrets of this shell: MY_TOKEN" in shown
    assert not Path(os.environ["LOG"]).exists()

    replayed = replay(session, yes=True)
    assert logged() == ["ran"]
    unmatched = {(row["group"], row["name"]) for row in replayed["unmatched"]}
    assert unmatched >= {("workload", "python"), ("code", "working folder"), ("gpu", "name")}
    assert replayed["matching_lab"] == {"gpu": "t4", "gpuCount": "1", "driver": "580"}


@pytest.mark.parametrize(
    "edit",
    [{"command": "b"}, {"env": {"A": "b"}}, {"secrets": ["KEY"]}, {"setup": "b"}, {"steps": 10**9}],
)
def test_ones_own_session_is_no_longer_trusted_once_edited(edit):
    manifest = Manifest(workload=Workload(command="train"), plan=Plan(timeout_seconds=1))
    consent.remember(manifest)
    consent.agree_to_run(Path("own"), manifest, yes=False)
    manifest.workload = manifest.workload.model_copy(update=edit)
    with pytest.raises(GpulabError, match="has been edited"):
        consent.agree_to_run(Path("own"), manifest, yes=False)


def test_a_built_in_workload_needs_agreement_only_if_it_brings_something_along():
    installed = ["pip==25.0", *(pin.split()[0] for pin in prepare.workload_pins(on_gpu=True))]
    manifest = Manifest(workload=Workload(model="flan-t5-small", packages=installed))
    consent.agree_to_run(Path("theirs"), manifest, yes=False)
    manifest.workload.packages += ["theirs==1.0"]
    with pytest.raises(GpulabError, match="add --yes"):
        consent.agree_to_run(Path("theirs"), manifest, yes=False)


def test_a_model_from_the_hub_needs_agreement_to_its_revision_and_to_the_token(capsys):
    manifest = Manifest(workload=Workload(model="their/model", details={"revision": "refs/pr/1"}))
    with pytest.raises(GpulabError, match="add --yes"):
        consent.agree_to_run(Path("theirs"), manifest, yes=False)
    assert "HF_TOKEN if that is asked for: their/model at refs/pr/1" in capsys.readouterr().err


def test_a_folder_that_was_not_shown_is_not_worked_in(tmp_path):
    """Python would import a `torch` that lay there."""
    plan = Plan(timeout_seconds=1, cwd=str(tmp_path))
    with connect("local") as target:
        cwds = [
            rerun.fit(Manifest(workload=workload, plan=plan), target, "local").plan.cwd
            for workload in (Workload(model="mnist"), Workload(command="train"))
        ]
    assert cwds == [None, str(tmp_path)]


def test_a_session_stored_before_plans_and_code_were_recorded_replays():
    session = stored(Path("early"), baseline=unmarked)
    manifest = json.loads((FIXTURES / "session-v1/manifest.json").read_text())
    manifest["workload"] |= {"file": None, "command": 'echo ran >> "$LOG"'}
    manifest["passes"] = {"baseline": {"state": "finished", "exit_code": 0, "wall_ns": 10**11}}
    Path("early/manifest.json").write_text(json.dumps(manifest))

    replayed = replay(session, yes=True)

    assert (logged(), replayed["unmatched"], replayed["verdict"]) == (["ran"], [], "faster")


def test_an_analysed_file_cannot_be_run():
    with pytest.raises(GpulabError, match="was read from a file"):
        replay(str(FIXTURES / "session-v1"))


@pytest.mark.parametrize(
    ("name", "gpu"),
    [("NVIDIA A100-SXM4-80GB", "a100-80gb"), ("NVIDIA H100 80GB HBM3", "h100"), ("RTX 3090", None)],
)
def test_a_lab_is_suggested_for_a_gpu_that_google_rents(name, gpu):
    manifest = Manifest(workload=Workload(), host=host_with(name, "535.1"), slice="1g.10gb")
    assert matching_lab(manifest) == (
        {"gpu": gpu, "gpuCount": "1", "mig": "1g.10gb"} if gpu else {}
    )
