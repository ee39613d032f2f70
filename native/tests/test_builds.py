"""The library as a binary: sanitizers, symbols, probes, and the oldest system it builds on."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpulab.project import read_sources
from gpulab.remote.provision import tracer_build
from playbooks.targets.portable import TRACER_SOURCES
from tests import programs
from tests.support.native import STRICT, TESTS, Build

pytestmark = pytest.mark.linux

SANITIZERS = {
    "address": ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-O1", "-g1", "-fsanitize=thread"],
}
MODES = {
    "everything": {},
    "native stacks": {"GPULAB_STACKS": "native"},
    "profiler api": {"GPULAB_CAPTURE": "profiler-api"},
    "nvtx range": {"GPULAB_CAPTURE": "nvtx:registered"},
    "continuous": {"GPULAB_DURATION": "50ms", "GPULAB_EVERY": "200ms", "GPULAB_MAX_DISK": "1MB"},
}


def output_of(*argv):
    return subprocess.check_output(argv, text=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_four_threads_run_clean_under_the_sanitizers(trace, sanitizer, mode):
    sanitized = Build.make(*SANITIZERS[sanitizer])
    # Older sanitizer runtimes fail on kernels with a wide address randomisation.
    argv = ["setarch", "--addr-no-randomize", sanitized.standins / "threads", "2000", "1"]
    run = trace(argv, build=sanitized, **MODES[mode])

    assert (run.stdout, run.stderr) == ("finished\n", "")
    assert run.count("kernels") > 0


def test_the_python_stack_walk_runs_clean_under_the_address_sanitizer(trace):
    run = trace(
        ["setarch", "--addr-no-randomize", sys.executable, TESTS / "programs/stacks.py"],
        build=Build.make(*SANITIZERS["address"]),
        LD_PRELOAD=output_of("g++", "-print-file-name=libasan.so").strip(),
        ASAN_OPTIONS="detect_leaks=0",
        PYTHONMALLOC="malloc",
    )

    assert run.stderr == ""
    assert run.count("frames") > 100


def test_only_the_entry_points_are_exported(plain_build):
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=posix", plain_build.tracer)

    assert [line.split()[0] for line in symbols.splitlines()] == [
        "InitializeInjection",
        "InitializeInjectionNvtx2",
        "gpulab_start_sampling",
        "gpulab_stop_sampling",
    ]


def test_the_probes_are_declared_for_ebpf_tools(plain_build):
    notes = output_of("readelf", "--notes", plain_build.tracer)

    probes = re.findall(r"Provider: gpulab\s+Name: (\w+)\n.*\n\s+Arguments: (.*)", notes)
    assert {(name, len(arguments.split())) for name, arguments in probes} == {
        ("launch", 2),
        ("kernel", 6),
    }


def test_a_build_on_glibc_2_28_from_header_wheels_needs_nothing_newer(
    trace, plain_build, monkeypatch
):
    monkeypatch.setenv("CUDA_HOME", "/no/toolkit")
    # The headers' path names a build, so they must not move from run to run.
    monkeypatch.setenv("GPULAB_HOME", str(programs.location("wheels").parents[1]))
    monkeypatch.setenv("CXX", programs.old_glibc_compiler())
    sources = read_sources("native", *TRACER_SOURCES)
    library = tracer_build.build(sources, STRICT)["library"]

    needs = output_of("objdump", "--private-headers", library)
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", needs)) <= 28
    for needed in re.findall(r"NEEDED\s+(\S+)", needs):
        assert re.match(r"lib(c|m|dl|pthread|rt)\.so|ld-linux", needed)
    portable = replace(plain_build, tracer=Path(library))
    assert trace([plain_build.standins / "threads", "10"], build=portable).count("kernels") == 40
