"""Looking at a job from outside, and from inside, on a real GPU."""

import os
import subprocess
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.project import project_root
from tests.support.sessions import INVOKE, column, count, invoke, read, result_of

PYTHON = os.environ.get("GPULAB_TEST_PYTHON", "python3")
PROGRAMS = Path(__file__).parent / "programs"
OWN_PROFILER = """
import endless, torch
step = endless.training()
for number in range(3):
    for _ in range(50):
        with torch.cuda.nvtx.range("step"):
            step()
    if number == 1:
        with torch.profiler.profile() as profiler:
            step()
print(sum(event.device_type.name == "CUDA" for event in profiler.events()))
"""
RECORDING = """
import sys, endless, gpulab
step = endless.training()
with gpulab.record(sys.argv[1]):
    for _ in range(20):
        step()
"""


@pytest.mark.parametrize("job", ["training", "serving"])
def test_a_launched_job_is_captured_twice_and_runs_on(job, tmp_path):
    argv = [*INVOKE, "launch", f"--name={job}", f"--command={PYTHON} endless.py {job}"]
    with subprocess.Popen(argv, cwd=PROGRAMS, stdout=subprocess.PIPE) as launched:
        try:
            launched.stdout.readline()
            outs = [tmp_path / "first", tmp_path / "second"]
            flags = [job, "--seconds=2", "--json"]
            first, second = (result_of(invoke("capture", *flags, f"--out={o}")) for o in outs)
            assert launched.poll() is None
        finally:
            launched.kill()

    print(first["steps"], first["findings"], second["steps"])
    assert first["steps"]["kernels"] == second["steps"]["kernels"] >= 6
    assert second["top_lines"][0]["file"].endswith("endless.py")
    for session in map(open_session, outs):
        assert count(session, "kernels ANTI JOIN calls USING (correlation)") == 0
        assert count(session, "losses") == 0


def test_a_program_with_its_own_torch_profiler_is_not_read_as_an_idle_gpu(tmp_path):
    tracer = result_of(invoke("build", "--json"))["library"]
    env = dict.fromkeys(["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"], tracer)
    env = os.environ | env | {"GPULAB_TRACE_DIR": str(tmp_path / "trace")}

    argv = [PYTHON, "-c", OWN_PROFILER]
    ran = subprocess.run(argv, cwd=PROGRAMS, env=env, capture_output=True, text=True, check=True)

    summary = result_of(
        invoke("analyze", tmp_path / "trace", f"--out={tmp_path / 'out'}", "--json")
    )
    print(summary["steps"], summary["findings"], column(read(tmp_path / "trace"), "FROM warnings"))
    # Kineto gives way if it cannot subscribe. Since its commit 7a3ba363, it does not try at first.
    if int(ran.stdout) == 0:
        assert "MULTIPLE_SUBSCRIBERS" in ran.stderr and summary["steps"]["count"] > 140
    else:
        assert "another profiler" in str(summary["warnings"]) and summary["steps"]["count"] <= 100


def test_a_block_is_recorded(tmp_path):
    path = os.pathsep.join([str(project_root()), os.environ.get("PYTHONPATH", "")])
    argv = [PYTHON, "-c", RECORDING, tmp_path / "out"]

    subprocess.run(argv, cwd=PROGRAMS, env=os.environ | {"PYTHONPATH": path}, check=True)

    summary = open_session(tmp_path / "out").summary
    print(summary["steps"], summary["findings"])
    assert summary["kind"] == "gpu" and summary["steps"]["kernels"] > 20
    assert summary["top_lines"][0]["file"].endswith("endless.py")


def test_a_session_is_replayed(tmp_path):
    flags = [f"--command={PYTHON} endless.py training", "--passes=baseline,trace", "--host=local"]
    result_of(invoke("profile", *flags, f"--out={tmp_path / 'first'}", "--json", cwd=PROGRAMS))

    flags = ["--host=local", f"--out={tmp_path / 'again'}", "--json"]
    replayed = result_of(invoke("replay", tmp_path / "first", *flags))

    print(replayed)
    first, again = (open_session(tmp_path / name).summary for name in ("first", "again"))
    assert first["steps"]["kernels"] == again["steps"]["kernels"]
    assert replayed["verdict"] not in ("faster", "slower")
