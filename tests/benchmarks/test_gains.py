"""The figures that the benchmark of `tune` makes of its programs' outcomes."""

from benchmarks.tuning.gains import Outcome, summary

PRINTED = {
    "gain": 2.1,
    "interval": [1.9, 2.3],
    "file": "tuned.py",
    "fixes": [
        {"id": "tf32", "kept": True, "agreement": "within rounding"},
        {"id": "compile", "kept": False, "agreement": "not proved"},
    ],
}
TWICE, EIGHT_TIMES = Outcome(PRINTED, 80e6, 40e6, 30e6), Outcome(PRINTED, 80e6, 10e6, 10e6)


def test_the_gain_is_that_of_the_file_run_apart():
    result = summary({"a": TWICE, "b": EIGHT_TIMES})

    assert result["geometric_mean_gain"] == "4.00x"
    assert result["inside_the_printed_interval"] == "1 of 2"
    assert result["a"].endswith("a share of 75%; kept tf32 (within rounding)")


def test_a_program_without_a_file_counts_in_the_mean_but_not_as_inside_the_interval():
    nothing = {"gain": 1, "interval": [1, 1], "file": None, "fixes": []}

    result = summary({"a": Outcome(nothing, 80e6, 80e6, 40e6), "b": EIGHT_TIMES})

    assert result["geometric_mean_gain"] == "2.83x"
    assert result["inside_the_printed_interval"] == "0 of 1"


def test_a_failure_leaves_the_other_rows_but_no_mean():
    assert summary({"a": TWICE, "b": "It failed."}) == {"a": str(TWICE), "b": "It failed."}
