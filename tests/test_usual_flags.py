"""Flags from invoke.yaml, and from the command line as Invoke's own parser reads it."""

import contextlib
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from invoke import Collection, Program

from gpulab import cli, usual_flags
from gpulab.errors import GpulabError

USUAL = """
profile:
  command: python train.py --lr 3e-4
  sync: .
  data: images
  steps: 010
  ncu-budget: 5m
  passes: [baseline, trace]
  env: {VERSION: 1.10, MODE: quick}
"""


@pytest.fixture
def typing(tmp_path, monkeypatch):
    """The flags that a task gets, other than its defaults."""
    for folder in ("project", "home"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    got = {}

    @cli.task()
    def profile(
        model=None,
        command=None,
        python=None,
        sync=None,
        data=(),
        env=(),
        steps=None,
        duration=None,
        passes=None,
        ncu_budget="2m",
        yes=False,
    ):
        given = {k: v for k, v in locals().items() if v and v != "2m"}
        got.update({k: v for k, v in given.items() if k not in ("got", "yes")})

    def type_(*words):
        got.clear()
        monkeypatch.setattr(sys, "argv", ["invoke", *words])
        Program(namespace=Collection(profile)).run()
        return got

    return type_


def test_a_repeatable_flag_keeps_each_value_whole(typing):
    assert typing("profile", "--data", "one", "--data=two") == {"data": ["one", "two"]}


def test_configured_flags_arrive_as_if_typed_and_their_file_is_named(typing, capsys):
    Path("invoke.yaml").write_text(USUAL)

    assert typing("profile", "--yes") == {
        "command": "python train.py --lr 3e-4",
        "sync": ".",
        "data": ["images"],
        "steps": "010",
        "ncu_budget": "5m",
        "passes": "baseline,trace",
        "env": ["VERSION=1.10", "MODE=quick"],
    }
    assert f"From {Path.cwd()}/invoke.yaml: --command, --sync" in capsys.readouterr().err


def test_typed_flags_win_and_set_aside_those_that_they_rule_out(typing):
    Path("invoke.yaml").write_text(USUAL)

    got = typing(
        "profile", "--yes", "--model=mnist", "--duration=5s", "--ncu-budget=2m", "--env=MODE=slow"
    )

    assert got == {
        "model": "mnist",
        "duration": "5s",
        "passes": "baseline,trace",
        "env": ["VERSION=1.10", "MODE=slow"],
    }


def test_a_named_file_comes_before_the_projects_and_that_before_the_users(typing):
    Path("ci.yml").write_text("profile: {steps: 1}")
    Path("invoke.json").write_text('{"profile": {"steps": 2, "command": "ours"}}')
    Path("~/.invoke.yaml").expanduser().write_text("profile: {model: m, passes: p, steps: 3}")

    got = typing("-f", "ci.yml", "profile", "--yes")

    assert got == {"steps": "1", "command": "ours", "passes": "p"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("profile: {comand: x}", "has no flag comand.\nDid you mean command?"),
        ("profile: {yes: true}", "Type --yes instead"),
        ("profile: {command: [python, a.py]}", "must be one text"),
        ("profile: [sync]", "must hold flags"),
        pytest.param("profile: " + "[" * 5000 + "]" * 5000, "more than 100 levels", id="deep"),
        ("profile:\n\tsync: .", "not valid YAML"),
    ],
)
def test_a_mistake_in_the_file_is_named(typing, capsys, text, message):
    Path("invoke.yaml").write_text(text)

    with pytest.raises(SystemExit, match="1"):
        typing("profile")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag", ["python: ./theirs", "command: ./theirs", "env: {LD_PRELOAD: a.so}"]
)
def test_a_folders_file_runs_nothing_until_the_user_has_agreed_to_that(typing, capsys, flag):
    Path("invoke.yaml").write_text(f"profile: {{steps: 5, {flag}}}")

    with pytest.raises(SystemExit, match="1"):
        typing("profile")
    assert f"--{flag.partition(':')[0]} " in capsys.readouterr().err
    agreed = dict(typing("profile", "--yes"))
    assert typing("profile") == agreed and len(agreed) == 2

    Path("invoke.yaml").write_text(
        f"profile: {{{flag.replace('theirs', 'b').replace('a.', 'b.')}}}"
    )
    with pytest.raises(SystemExit, match="1"):
        typing("profile")


def test_the_yes_that_allows_a_reboot_does_not_agree_to_a_folders_host(typing):
    Path("invoke.yaml").write_text("setup: {host: me@theirs}")

    with pytest.raises(GpulabError, match=r"invoke -f invoke\.yaml setup"):
        usual_flags.complete("setup", {"host": None, "yes": False}, {"yes": True})


def test_harmless_flags_and_the_users_own_files_are_not_asked_about(typing):
    Path("invoke.yaml").write_text("profile: {steps: 5}")
    Path("~/.invoke.yaml").expanduser().write_text("profile: {python: mine}")
    assert typing("profile") == {"steps": "5", "python": "mine"}

    Path("invoke.yaml").write_text("profile: {command: named}")
    assert typing("-f", "invoke.yaml", "profile") == {"command": "named", "python": "mine"}


def test_a_misspelt_task_is_warned_of(typing, capsys):
    Path("invoke.yaml").write_text("profle: {sync: .}\nrun: {echo: true}")

    assert typing("profile") == {}
    assert "named profle" in capsys.readouterr().err


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*"{}[]:,-&*!?'\n ", "env", "sync", "dry_run", ": ", "a"])))
def test_any_file_gives_flags_or_an_explanation(typing, pieces):
    Path("invoke.yaml").write_text("profile: " + "".join(pieces))
    defaults = {"env": (), "sync": None, "dry_run": False}

    with contextlib.suppress(GpulabError):
        assert usual_flags.complete("profile", defaults, {}).keys() <= defaults.keys()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--command", "python", "train.py"], "--command 'python train.py ...'"),
        (["--command=python", "-c", "pass"], "--command 'python -c ...'"),
        (["--command", "./train", "--stepz", "3"], "Did you mean --steps?"),
    ],
)
def test_an_unquoted_command_is_explained(typing, capsys, words, advice):
    with pytest.raises(SystemExit, match="1"):
        typing("profile", *words)

    assert advice in capsys.readouterr().err


def test_a_quoted_command_is_left_alone(typing):
    assert typing("profile", "--command=X=1 ./train --steps 3", "--yes")["command"].startswith(
        "X=1"
    )


def test_an_empty_host_is_refused_unless_it_turns_a_configured_one_off(typing):
    with pytest.raises(GpulabError, match="--host is empty"):
        usual_flags.complete("profile", {"host": None}, {"host": ""})

    Path("invoke.yaml").write_text("profile: {host: local}")
    assert usual_flags.complete("profile", {"host": None}, {"host": ""}) == {"host": ""}
