"""What a pod is given: the loader joins the tracer's parts, and no failure reaches the program."""

import platform
import re
import subprocess
from dataclasses import replace

import pytest

from gpulab import programs
from gpulab.kube.delivery import TRACER_FILE
from playbooks.targets import portable
from tests import programs as test_programs
from tests.support import sessions
from tests.support.native import python_program
from tests.support.payloads import for_another_machine, mount

pytestmark = pytest.mark.linux

PROGRAM = 'cuda.push("a"); cuda.init(); cuda.launch("k"); cuda.sync(); cuda.pop(); print("done")'


@pytest.fixture
def delivered(plain_build, tmp_path):
    return lambda payload: replace(plain_build, tracer=mount(payload.config_maps("a"), tmp_path))


def unpacked(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / "unpacked").iterdir()}


def test_kernels_and_ranges_reach_the_tracer_through_the_loader(trace, delivered, payload):
    run = trace(PROGRAM, build=delivered(payload))

    assert (run.stdout, run.stderr) == ("done\n", "")
    assert run.column("SELECT name FROM kernels") == ["k"]
    assert run.column("SELECT name FROM ranges") == ["a"]


def test_ranks_that_start_together_all_get_the_whole_tracer(delivered, payload, tmp_path):
    env = delivered(payload).traced_env(tmp_path / "trace")
    ranks = [subprocess.Popen(python_program(PROGRAM), env=env) for _ in range(8)]

    assert [rank.wait() for rank in ranks] == [0] * 8
    assert sessions.count(sessions.read(tmp_path / "trace"), "kernels") == 8
    assert unpacked(tmp_path) == payload.libraries


def test_a_whole_copy_is_used_again_and_a_cut_one_is_replaced(trace, delivered, payload, tmp_path):
    build, copy = delivered(payload), tmp_path / "unpacked" / TRACER_FILE
    copy.write_bytes(payload.libraries[TRACER_FILE][:5000])
    trace(PROGRAM, build=build)
    first = copy.stat().st_ino

    assert trace(PROGRAM, build=build).count("kernels") == 2
    assert copy.stat().st_ino == first


TROUBLES = {
    "one of its ConfigMaps is missing": lambda root: (root / "tracer/libgpulab.so.1").unlink(),
    "do not belong together": lambda root: (root / "tracer/contents").write_text("libgpulab.so 9"),
    "No such file or directory": lambda root: (root / "unpacked").rmdir(),
    "invalid ELF header": lambda root: (root / "tracer/libgpulab.so.0").write_bytes(
        b"junk" + (root / "tracer/libgpulab.so.0").read_bytes()[4:]
    ),
}


@pytest.mark.parametrize("cause", TROUBLES)
def test_a_failure_costs_one_line_and_the_trace(trace, delivered, payload, tmp_path, cause):
    build = delivered(payload)
    TROUBLES[cause](tmp_path)
    run = trace(PROGRAM, build=build)

    assert run.stdout == "done\n"
    assert re.fullmatch(f"gpulab tracer: cannot load .*{cause}; tracing is off\n", run.stderr)
    assert not run.folder.exists()
    assert list(tmp_path.glob("unpacked/.draft*")) == []


def test_a_full_disk_costs_the_trace_and_keeps_no_draft(trace, delivered, payload, tmp_path):
    full = 'mount -t tmpfs -o size=64k none unpacked && "$@" && ls -A unpacked'
    argv = ["unshare", "-rm", "sh", "-c", full, "sh", *python_program(PROGRAM)]
    run = trace(argv, build=delivered(payload))

    assert run.stdout == "done\n"
    assert "No space left on device" in run.stderr


def test_a_loader_for_another_machine_is_passed_over(trace, delivered, payload):
    run = trace(PROGRAM, build=delivered(for_another_machine(payload)))

    assert (run.stdout, run.stderr, run.folder.exists()) == ("done\n", "", False)


def test_nvidias_own_libcupti_arrives_whole_and_loads(trace, delivered, payload, tmp_path):
    libraries = payload.libraries | portable.libcupti(platform.machine(), "13")
    build = delivered(replace(payload, libraries=libraries))
    cupti = tmp_path / "unpacked/libcupti.so.13"

    run = trace(PROGRAM, build=build, GPULAB_CUPTI=cupti)

    assert unpacked(tmp_path) == libraries
    assert run.stdout == "done\n"
    assert re.search(f"cupti.* failed with .* in {cupti}", run.stderr)  # it needs a real driver


def test_a_mac_builds_a_working_tracer_for_glibc_2_28(trace, delivered, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(programs, "install", lambda name, _: test_programs.location(name))
    monkeypatch.setenv("CUDA_HOME", "/no/toolkit")
    crossed = portable.payload(platform.machine())
    build = delivered(crossed)

    assert crossed.compiler.startswith("clang")
    assert trace(PROGRAM, build=build).column("SELECT name FROM kernels") == ["k"]
    assert "give a time" in trace(PROGRAM, build=build, GPULAB_EVERY="x").stderr  # by an exception
    for path in ("tracer/courier", f"tracer/{TRACER_FILE}", f"unpacked/{TRACER_FILE}"):
        assert_needs_only_glibc_2_28(tmp_path / path)


@pytest.mark.parametrize("name", ["courier", TRACER_FILE])
def test_the_loader_and_the_courier_need_only_glibc_2_28(delivered, payload, name):
    assert_needs_only_glibc_2_28(delivered(payload).tracer.with_name(name))


def assert_needs_only_glibc_2_28(path):
    needs = subprocess.check_output(["objdump", "--private-headers", path], text=True)
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", needs)) <= 28
    for needed in re.findall(r"NEEDED\s+(\S+)", needs):
        assert re.match(r"lib(c|m|dl|pthread|rt)\.so|ld-linux", needed)
