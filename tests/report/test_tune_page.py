"""What `tune` says of its result."""

import textwrap

import pytest

from gpulab.report import tune_page
from playbooks.tuning.fixes import FIXES


def row(name, **more):
    usual = {"kept": True, "gain": 1.5, "is_clearly_faster": True, "answers": []}
    return usual | {"id": name, "lowers_precision": name == "bf16"} | more


def result_with(*fixes, **more):
    result = dict.fromkeys(["full_precision_file", "weights_by_norm_only", "steps_to_break_even"])
    result |= {side: {"peak_memory_bytes": None, "step_ns": 1} for side in ("before", "after")}
    result |= {"file": "tuned.py", "agreement": "within rounding", "ratio_of_calls": 1}
    result |= {"workload": "train", "gpu": None, "folder": "out", "gain": 2, "interval": [1, 3]}
    return result | {"fixes": fixes, "remaining": [], "largest_batch_factor": None} | more


@pytest.mark.parametrize(
    ("kept", "said"), [(["bf16"], "rests on lower"), (["bf16", "compile"], "includes lower")]
)
def test_a_gain_rests_on_lower_precision_only_if_nothing_else_was_kept(kept, said):
    assert said in tune_page.notes(result_with(*map(row, kept)))[1]


@pytest.mark.parametrize("exact", [["sdpa"], ["sdpa", "compile"]])
def test_the_gain_of_compiling_is_not_put_down_to_lower_precision(exact):
    at_full_precision = {"fixes": exact, "gain": 1.1, "interval": [1, 1.2]}
    result = result_with(
        *map(row, ["sdpa", "bf16", "compile"]),
        full_precision_file="exact.py",
        at_full_precision=at_full_precision,
    )

    assert ("also lacks compile," in " ".join(tune_page.notes(result))) == (len(exact) == 1)


@pytest.mark.parametrize(("factor", "said"), [(22.7, ["A batch about 22 times"]), (1.4, [])])
def test_a_larger_batch_is_suggested_only_if_it_is_much_larger(factor, said):
    lines = tune_page.remaining(result_with(largest_batch_factor=factor))

    assert [line.partition(" as large")[0] for line in lines] == said


@pytest.mark.parametrize("ratio", [1, 0.4])
def test_steps_that_did_other_work_are_mentioned(ratio):
    notes = " ".join(tune_page.notes(result_with(ratio_of_calls=ratio)))

    assert (f"{ratio:.2f} times as often" in notes) == (ratio != 1)


def test_the_lines_to_paste_are_not_broken_in_a_narrow_terminal(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "50")
    lines = FIXES["bf16"].lines
    fix = row("bf16", lines=lines, title="Run", where="there", agreement="identical")

    tune_page.print_tuning(result_with(fix | {"interval": [1, 2]}))

    assert textwrap.indent(lines, "    ") in capsys.readouterr().out


def test_advice_that_was_tried_in_vain_says_so():
    finding = {"id": "input-starved", "title": "It waits", "advice": "Add workers."}
    tried = row("loader-workers", kept=False, answers=["input-starved"], reason="It is slower.")
    result = {
        "remaining": [finding | {"source": None, "most_saved_ns": None}],
        "fixes": [tried, row("compile", kept=False)],
        "largest_batch_factor": None,
    }

    assert tune_page.remaining(result) == [
        "It waits. Add workers. Note that loader-workers was not kept: It is slower."
    ]
