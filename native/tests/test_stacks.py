"""Stacks, checked against `traceback` in each real interpreter."""

import json
import subprocess

import pytest

from gpulab.analysis.summary import summarise
from tests import programs
from tests.support.native import TESTS
from tests.support.sessions import stacks_by_kernel

pytestmark = pytest.mark.linux

PROGRAM = TESTS / "programs/stacks.py"


@pytest.mark.parametrize("version", programs.SUPPORTED_PYTHONS)
def test_stacks_equal_what_traceback_sees(trace, version):
    run = trace([programs.location(f"python{version}") / "bin/python", PROGRAM])

    seen = json.loads(run.stdout)
    if "t" not in version:  # those free code objects later
        assert seen["distinct_addresses"] < 100, "the program failed to reuse code's addresses"
    assert stacks_by_kernel(run.session) == seen["stacks"]
    assert run.column("SELECT stacks FROM processes")[0].startswith(f"python {version[:4]}.")


def test_an_unknown_interpreter_gets_kernels_but_no_stacks(trace):
    run = trace([programs.location("python3.9") / "bin/python", PROGRAM])

    assert run.count("kernels") == len(json.loads(run.stdout)["stacks"])
    assert run.count("frames") == 0
    assert "unsupported Python" in run.column("FROM warnings")[0]


def test_a_very_deep_stack_keeps_its_innermost_frames(trace):
    run = trace("""
        def down(depth): down(depth - 1) if depth else cuda.launch("deep")
        cuda.init(); down(600); cuda.sync()
    """)

    functions = [function for _, function, _ in stacks_by_kernel(run.session)["deep"]]
    assert functions == ["launch"] + ["down"] * 255


def test_daemon_threads_may_launch_while_python_shuts_down(trace):
    run = trace("""
        def forever():
            while True: cuda.launch("background")
        cuda.init()
        for _ in range(4): threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.2)
    """)

    assert run.count("kernels") > 0
    assert run.stderr == ""


def test_stacks_can_be_switched_off(trace):
    run = trace("cuda.init(); cuda.launch('k'); cuda.sync()", GPULAB_STACKS="none")

    assert stacks_by_kernel(run.session) == {"k": []}


def test_native_stacks_name_unexported_functions_and_suit_addr2line(trace, plain_build):
    run = trace([plain_build.standins / "threads", "10"], GPULAB_STACKS="native")

    (top,) = summarise(run.session)["top_lines"]
    assert "launch_from_here" in top["function"]
    module, address = top["file"].rsplit("+", 1)
    assert "launch_from_here" in subprocess.check_output(
        ["addr2line", "-fe", module, address], text=True
    )
