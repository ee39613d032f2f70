"""The edits that the benchmark of `tune` makes to public programs."""

import itertools

import pytest

from benchmarks.tuning import public


def test_edits_name_the_lines_of_the_original_in_any_order():
    edits = [
        {"after": 1, "text": "new\nlines\n"},
        {"lines": [3, 4], "text": "both"},
        {"after": 4, "text": "tick"},
    ]

    for order in itertools.permutations(edits):
        assert public.edited("a\nb\nc\nd\ne\n", order) == "a\nnew\nlines\nb\nboth\ntick\ne\n"


@pytest.mark.parametrize("program", public.programs(), ids=lambda program: program.name)
def test_no_edit_by_hand_replaces_the_stopwatch(program):
    after = program.stopwatch["after"]

    spans = [edit["lines"] for edit in program.by_hand if "lines" in edit]

    assert spans and not [span for span in spans if span[0] <= after < span[1]]
