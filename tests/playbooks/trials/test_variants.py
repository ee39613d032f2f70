"""One variant of a sweep beside another."""

from dataclasses import replace

import pytest

from gpulab.comparison.timings import PROCESS, Timings, of_steps
from playbooks.trials.variants import Variant, agreement


def test_a_few_milliseconds_of_start_up_are_no_gain():
    slow, fast = (
        Variant({}, runs=[Timings("whole-process", "baseline", {PROCESS: [[ns]]})])
        for ns in (20e6, 10e6)
    )

    assert fast.row(slow, took_turns=True)["verdict"] == "unclear"


def test_a_fix_whose_episodes_happen_to_be_shorter_is_no_gain():
    long, short = (
        Variant({}, runs=[replace(of_steps([[ns]]), calls_per_step=ns, items_per_step=last)] * 3)
        for ns, last in [(100, 8), (40, 12)]
    )

    row = short.row(long, took_turns=True)

    assert (row["verdict"], row["gain"]) == ("unclear", pytest.approx(1))


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"values": [-10.001, 1]}, "same"),
        ({"values": [-10, 1.3, 7]}, "close"),
        ({"values": [-10, 2]}, "differ"),
        ({"tokens": [4]}, "differ"),
        ({"inputs": {"batch": 2}}, None),
    ],
)
def test_outputs_are_compared_where_the_inputs_were_the_same(change, verdict):
    before = {"inputs": {"batch": 1}, "tokens": [3], "values": [-10, 1]}

    assert agreement(before, before | change) == verdict
