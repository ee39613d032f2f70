"""Secrets reach the workload, and nothing that is stored."""

import gzip
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab import GpulabError, open_session
from gpulab.remote.runner.scrubbing import scrub
from gpulab.session.manifest import Plan, Workload
from playbooks import flags, sweep
from playbooks.profile import profile
from playbooks.replay import replay
from playbooks.staging import secrets
from tests.support.projects import contents
from tests.support.sessions import column

VALUE = "s3cr3t-v4lue-0001"
HUB = "hf_" + "aB3dE5gH7jK9mN1pQ2sT4vW6yZ8bC0eF"
HEX = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("WANDB", VALUE)
    monkeypatch.setenv("GOT", str(tmp_path / "got"))

    def run(command, env=(), secret=("WANDB",)):
        workload = flags.workload(None, command)
        flags.add_project(workload, None, None, env, secret, ())
        return profile(workload, flags.plan("local", None, "baseline"), "out")

    return run


def got():
    return Path(os.environ["GOT"]).read_text()


def files_that_hold(secret, folder="out"):
    return [name for name, data in contents(Path(folder)).items() if secret.encode() in data]


@given(st.lists(st.sampled_from(["--token", "PASSWORD=", " ", "'", '"', HUB, VALUE, "://u:", "@"])))
def test_whatever_is_taken_out_of_a_command_comes_back_the_same(pieces):
    workload = Workload(command="".join(pieces))

    secrets.take_out(workload, Plan(timeout_seconds=1))

    assert secrets.filled_in(workload.command, workload) == "".join(pieces)
    assert workload.typed_secrets.keys() == set(workload.secrets)
    assert HUB not in workload.model_dump_json() or f" {HUB}" not in workload.command


def test_variables_arrive_byte_for_byte_and_the_log_hides_the_secret(run):
    run('echo "$WANDB" > "$GOT"; echo "$MODE $WANDB"', env=["MODE=a 'b' $c=d"])

    assert got() == f"{VALUE}\n"
    assert Path("out/baseline/output.log").read_text() == "a 'b' $c=d [secret]\n"


def test_typed_secrets_reach_the_program_and_no_file_and_a_replay_asks_for_them(run, monkeypatch):
    typed = f"--hf-token {HUB} --api-key='sk-a b' --key={VALUE} eos_token=endoftext1"
    url = "postgres://u:pw@db/x"

    summary = run(f'echo {typed} "$DB_URL" | tee "$GOT"', env=[f"DB_URL={url}"], secret=())

    assert got() == f"{typed} {url}\n".replace("'", "")
    assert "eos_token=endoftext1" in summary["workload"]
    assert files_that_hold("endoftext1")
    for secret in (HUB, "sk-a b", VALUE, ":pw@"):
        assert files_that_hold(secret) == []
    with pytest.raises(GpulabError, match="export DB_URL="):
        replay("out")
    for number, name in enumerate(open_session("out").manifest.workload.secrets):
        monkeypatch.setenv(name, f"new-value-{number}")
    replay("out", host="local")
    assert got().startswith("--hf-token new-value-2 --api-key=new-value-1 --key=new-value-3")


def test_a_token_that_the_program_read_from_a_file_is_known_by_its_form(run):
    Path(".env").write_text(
        f"HF={HUB}\nDB=mysql://me:pw@db\nPGPASSWORD=anything\n{{'api_key': '{HEX}'}}"
    )

    run("cat .env")

    assert Path("out/baseline/output.log").read_text().splitlines() == [
        "HF=[secret]",
        "DB=mysql://me:[secret]@db",
        "PGPASSWORD=[secret]",
        "{'api_key': '[secret]'}",
    ]


def test_a_password_that_is_a_word_leaves_the_measurements_whole(tmp_path):
    (tmp_path / "steps.jsonl").write_text('{"duration_ns": 1}')

    scrub(tmp_path, [b"duration"])

    assert (tmp_path / "steps.jsonl").read_text() == '{"duration_ns": 1}'


def test_a_sweep_keeps_a_typed_secret_out_and_refuses_to_vary_one(run):
    workload, plan = (
        flags.workload(None, f"true --token {HUB}"),
        flags.plan("local", None, "baseline"),
    )

    assert sweep.run(workload, plan, sweep.Request(vary=["A=1"], out="out"))["ok"]

    assert files_that_hold(HUB) == []
    with pytest.raises(GpulabError, match="looks like a secret"):
        sweep.run(workload, plan, sweep.Request(vary=[f"A={HUB},b"]))


@pytest.mark.linux
def test_a_secret_in_a_ranges_name_is_masked_and_the_trace_stays_whole(
    run, plain_build, monkeypatch
):
    for name, value in plain_build.gpu_variables.items():
        monkeypatch.setenv(name, value)

    run("""python3 -c 'import cuda, os; cuda.push("get " + os.environ["WANDB"]); cuda.pop()'""")

    assert files_that_hold(VALUE) == []
    session = open_session("out")
    assert column(session, "SELECT name FROM ranges") == ["get " + "*" * len(VALUE)]
    assert session.query("FROM warnings") == []


def test_a_secret_in_a_gzipped_trace_is_masked(tmp_path):
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(f'["{VALUE}"]'.encode()))

    scrub(tmp_path, [VALUE.encode()])

    assert gzip.decompress((tmp_path / "trace.json.gz").read_bytes()) == b'["*****************"]'


@pytest.mark.parametrize(
    ("secret", "naming"),
    [(f"WANDB={VALUE}", "takes a variable's name"), ("UNSET", "not set in this shell")],
)
def test_a_wrong_use_of_secret_is_refused_without_repeating_it(run, secret, naming):
    with pytest.raises(GpulabError, match=naming) as refusal:
        run("true", secret=[secret])

    assert VALUE not in str(refusal.value)
    assert list(Path().iterdir()) == []
