"""Ctrl-C in analyze, export, replay and compare --rounds. test_sweep.py has the sweep's."""

import signal
from pathlib import Path

import pytest

from playbooks import export
from playbooks.analyze import analyze
from playbooks.compare import compare
from playbooks.replay import replay
from tests.support.timed_sessions import steps, stored
from tests.support.tool_files import TOTALS


@pytest.fixture(autouse=True)
def at_a_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    yield
    signal.signal(signal.SIGINT, handler)


def press(*_):
    signal.raise_signal(signal.SIGINT)


def on_a_lab(workload, plan, out):
    lab = {"lab": {"hourly_price_usd": 3.5}}
    return {"session": stored(Path(out).absolute(), manifest=lab, baseline=steps(10))}


def test_analyze_leaves_no_session(monkeypatch):
    Path("totals.csv").write_text(TOTALS)
    monkeypatch.setattr("playbooks.analyze.render", press)

    with pytest.raises(KeyboardInterrupt, match="No session was written"):
        analyze("totals.csv", "out")

    assert not Path("out").exists()


def test_export_keeps_whole_files_only(monkeypatch):
    def write_half(session, path):
        path.write_text("half")
        press()

    monkeypatch.setattr(export, "write_csv", write_half)

    with pytest.raises(KeyboardInterrupt, match="csv was not written"):
        export.export(stored(Path("session"), baseline=steps(10)), "perfetto,csv", "out")

    assert [path.name for path in Path("out").iterdir()] == ["timeline.pftrace.gz"]


def test_between_rounds_the_lab_is_said_to_bill(monkeypatch):
    monkeypatch.setattr("playbooks.trials.rounds.profile", on_a_lab)
    monkeypatch.setattr("playbooks.trials.rounds.timings", press)
    sides = [stored(Path(name), {"command": name}, baseline=steps(10)) for name in "ab"]

    with pytest.raises(KeyboardInterrupt, match=r"\$3.50 an hour.*invoke down.*\n.*no verdict"):
        compare(*sides, rounds="3", host="local", out="out", yes=True)

    assert [path.name for path in Path("out").iterdir()] == ["rounds"]


def test_a_replay_that_has_run_can_still_be_compared(monkeypatch):
    monkeypatch.setattr("playbooks.replay.profile", on_a_lab)
    monkeypatch.setattr("gpulab.comparison.changes.explain", press)

    with pytest.raises(KeyboardInterrupt, match=r"invoke down.*\n.*invoke compare .*old .*new"):
        replay(stored(Path("old"), baseline=steps(10)), host="local", out="new", yes=True)
