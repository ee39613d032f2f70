import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.readers.operator_costs import FORMULAS, cost_of
from tests.support.forking import workload_python
from tests.support.sessions import column, read

BOTH_COUNTS = """
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
layers = [
    (nn.Conv1d(4, 6, 3, stride=2, dilation=2), (2, 4, 30)),
    (nn.Conv2d(3, 8, (3, 5), stride=(2, 1), padding=(1, 2)), (2, 3, 17, 9)),
    (nn.Conv3d(2, 4, 3, padding=1), (1, 2, 5, 6, 7)),
    (nn.ConvTranspose2d(4, 6, 4, stride=2, padding=1), (2, 4, 8, 8)),
    (nn.Linear(7, 9), (2, 3, 7)),
]
def step():
    for place, (layer, shape) in enumerate(layers):
        layer(torch.ones(shape, requires_grad=place > 0)).sum().backward()
    torch.ones(5, 3, 4) @ torch.ones(5, 4, 2)
with torch.profiler.profile(record_shapes=True) as profiler:
    step()
profiler.export_chrome_trace("trace.json")
with FlopCounterMode(display=False) as counter:
    step()
print(counter.get_total_flops())
"""
ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["float", "[1, 0]", "True", ""]),
    lambda parts: st.lists(parts, max_size=11),
    max_leaves=20,
)


@pytest.mark.linux
def test_flops_are_those_of_pytorchs_counter(tmp_path):
    printed = subprocess.check_output([workload_python(), "-c", BOTH_COUNTS], cwd=tmp_path)

    ours = column(read(tmp_path / "trace.json"), "SELECT sum(flops) FROM operators")

    assert ours == [json.loads(printed)]


@given(st.sampled_from([*FORMULAS, "relu"]), *[st.lists(ANYTHING, max_size=11)] * 3)
def test_whatever_a_file_holds_gives_a_cost_that_a_table_can_hold(name, shapes, types, settings):
    cost = cost_of(f"aten::{name}", shapes, ["float", "float", *types], settings)

    assert all(count is None or 0 <= count < 2**63 for count in cost[:2])
