"""The fixes that the public programs of the benchmark do not all call for, on a real GPU."""

import os
from pathlib import Path

import pytest

from playbooks.trials.versions import Version
from playbooks.tuning import agreement
from playbooks.tuning.fixes import FIXES
from playbooks.tuning.signs import Signs
from tests.support.versions import versions_in

PYTHON = os.environ.get("GPULAB_TEST_PYTHON", "python3")
PROGRAMS = Path(__file__).parent / "programs"
FIXED = {
    "images": ["pinned-memory", "channels-last", "cudnn-benchmark", "compile"],
    "text": ["no-anomaly-mode", "no-gc-collect", "no-empty-cache", "sdpa"],
}


def versions_of(program, folder):
    return versions_in(PROGRAMS, f"python untuned.py {program}", PYTHON, folder, steps=10)


@pytest.mark.parametrize("program", FIXED)
def test_each_fix_shows_in_the_profile(program, tmp_path):
    versions, fixed = versions_of(program, tmp_path), Version(FIXED[program])

    before, after = (Signs(versions.profile(each, True)) for each in (versions.original, fixed))

    print(before.step_ns, after.step_ns, {n: bool(FIXES[n].applies(before)) for n in fixed.fixes})
    assert set(fixed.applied) == set(fixed.fixes)
    assert [name for name in fixed.fixes if not FIXES[name].took_effect(before, after)] == []


@pytest.mark.parametrize("program", FIXED)
def test_the_fixes_are_proved(program, tmp_path):
    versions = versions_of(program, tmp_path)
    versions.precision = "tf32" if program == "images" else "float32"  # cuDNN's default

    proved = versions.prove(Version(FIXED[program]))

    assert proved.verdict != agreement.NOT_PROVED, proved


def test_graphs_keep_the_gradients_of_attention_that_cudnn_could_run(tmp_path):
    proved = versions_of("words", tmp_path).prove(Version(["bf16", "cuda-graphs"]))

    assert proved.verdict == agreement.WITHIN_ROUNDING, proved
