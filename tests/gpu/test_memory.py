"""Leaks and running out of memory, on a real GPU."""

import json
import os
from pathlib import Path

import pytest

from tests.support.sessions import invoke

PYTHON = os.environ.get("GPULAB_TEST_PYTHON", "python3")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("too-large", ["out-of-memory"]), ("fills-up", ["out-of-memory", "memory-leak"])],
)
def test_a_program_that_runs_out_has_a_report(mode, expected, tmp_path):
    flags = [f"--command={PYTHON} memory.py {mode}", "--passes=baseline,torch", f"--out={tmp_path}"]

    done = invoke(
        "profile", "--host=local", "--json", *flags, cwd=Path(__file__).parent / "programs"
    )

    assert done.returncode == 1
    assert [finding["id"] for finding in json.loads(done.stdout)["findings"]] == expected
