"""From the text of XLA's modules to the stacks of their kernels."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.project import project_root
from gpulab.readers.xla_kernels import XlaKernels

TABLES = """HloModule jit_step, is_scheduled=true

FileNames
1 "train.py"

FunctionNames
1 "step"
2 "layer"

FileLocations
1 {file_name_id=1 function_name_id=1 line=10 end_line=10 column=1 end_column=2}
2 {file_name_id=1 function_name_id=2 line=20 end_line=20 column=1 end_column=2}
3 {file_name_id=1 function_name_id=2 line=21 end_line=21 column=1 end_column=2}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}
3 {file_location_id=3 parent_frame_id=2}

ENTRY %main {
"""
LINES = {1: [10], 2: [10, 20], 3: [10, 21]}
BACKWARD = "transpose(jvp())/dot"


def instruction(name, frame, operator="dot", more=""):
    call = "fusion(%x), kind=kLoop"
    if name.startswith("call"):
        call = 'custom-call(%x), custom_call_target="__cublas$gemm"'
    metadata = f'op_name="jit(step)/{operator}" {more} stack_frame_id={frame}'
    return f"  %{name} = f32[8]{{0}} {call}, metadata={{{metadata}}}\n"


@pytest.fixture(scope="module")
def stacks_of():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(project_root() / "workloads"), *sys.path])
        from gpulab_hook.hlo_text import kernel_sources

    def stacks_of(instructions, ran):
        """Each kernel's lines, and then its half of a gradient."""
        rows = kernel_sources([f"{TABLES}{''.join(instructions)}}}\n"])
        kernels = XlaKernels(rows, lambda stack: [line or name for _, name, line in stack])
        return kernels.stacks(ran)

    return stacks_of


def test_a_librarys_kernel_is_known_by_the_fusions_around_it(stacks_of):
    module = [
        instruction("call.1", 2, "jvp()/dot"),
        instruction("loop_add_fusion.2", 3, "jvp()/add"),
        instruction("call.2", 2, BACKWARD),
        instruction("loop_update_fusion", 1),
    ]
    step = ["gemm", "loop_add_fusion_2", "gemm", "loop_update_fusion"]

    expected = [[10, 20, "forward"], [10, 21, "forward"], [10, 20, "(backward)"], [10]]
    assert stacks_of(module, step * 2) == [0, *expected[1:], *expected]
    assert stacks_of(module, [*step[1:3], "split_k", step[3]])[1:3] == [0, 0]


def test_a_kernel_that_two_lines_share_gets_only_what_they_have_in_common(stacks_of):
    module = [
        instruction("relu", 2, BACKWARD),
        instruction("relu.1", 3, BACKWARD, 'deduplicated_name="relu"'),
    ]

    assert stacks_of(module, ["relu"]) == [[10, "(backward)"]]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.sampled_from(["call", "a", "b", "c"]), st.integers(1, 3)), max_size=9))
def test_no_kernel_gets_a_line_that_is_not_its_own(stacks_of, launches):
    module = [
        instruction(f"{name}.{place}", frame, more=f'deduplicated_name="{name}"')
        for place, (name, frame) in enumerate(launches)
    ]

    found = stacks_of(module, [name for name, _ in launches] * 2)

    for stack, (_, frame) in zip(found, launches * 2, strict=True):
        assert (stack or []) == LINES[frame][: len(stack or [])]
