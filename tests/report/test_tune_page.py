"""What `tune` says of its result."""

import pytest

from gpulab.report import tune_page


def row(name, **more):
    usual = {"kept": True, "gain": 1.5, "is_clearly_faster": True, "answers": []}
    return usual | {"id": name, "lowers_precision": name == "bf16"} | more


@pytest.mark.parametrize(
    ("kept", "said"), [(["bf16"], "rests on lower"), (["bf16", "compile"], "includes lower")]
)
def test_a_gain_rests_on_lower_precision_only_if_nothing_else_was_kept(kept, said):
    result = dict.fromkeys(["full_precision_file", "weights_by_norm_only", "steps_to_break_even"])
    result |= {side: {"peak_memory_bytes": None} for side in ("before", "after")}
    result |= {"file": "tuned.py", "agreement": "within rounding", "fixes": list(map(row, kept))}

    assert said in tune_page.notes(result)[1]


def test_advice_that_was_tried_in_vain_says_so():
    finding = {"id": "input-starved", "title": "It waits", "advice": "Add workers."}
    tried = row("loader-workers", kept=False, answers=["input-starved"], reason="It is slower.")
    result = {
        "remaining": [finding | {"source": None, "most_saved_ns": None}],
        "fixes": [tried, row("compile", kept=False)],
        "largest_batch": None,
    }

    assert tune_page.remaining(result) == [
        "It waits. Add workers. Note that loader-workers was not kept: It is slower."
    ]
