"""The real tracer, built by the product's own code, and a stand-in GPU to run it against."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from gpulab.common import cache
from gpulab.project import project_root, read_sources
from gpulab.remote.provision import tracer_build
from playbooks.targets.portable import TRACER_SOURCES

TESTS = project_root() / "native/tests"
STRICT = ["-Wall", "-Wextra", "-Werror"]
GPU_ROW = "GPU-abababab-abab-abab-abab-abababababab, 580.1, 15360, Stand-in GPU"
# For the top of a traced program.
UNTIL = """
        def until(condition):
            while not condition():
                cuda.launch("waiting"); cuda.sync(); time.sleep(0.002)
"""
# The same with more helpers, after which it starts CUDA.
STARTED = f"""{UNTIL}
        def in_a_thread(call, *arguments):
            thread = threading.Thread(target=call, args=arguments); thread.start(); thread.join()
        def to_the_windows_end():
            while cuda.is_tracing():
                cuda.launch("inside"); time.sleep(0.002)
            time.sleep(0.1)
        def finalisations():
            return cuda.calls_of("cuptiFinalize")
        cuda.init()
"""


@dataclass(frozen=True)
class Build:
    tracer: Path
    standins: Path

    @classmethod
    def make(cls, *flags):
        tracer = tracer_build.build(read_sources("native", *TRACER_SOURCES), flags=list(flags))[
            "library"
        ]
        includes = [
            f"-I{path}" for path in tracer_build.installed_headers() or tracer_build.wheel_headers()
        ]
        gxx = ["g++", "-std=c++17", "-O1", "-fPIC", "-pthread", *flags, *includes]

        def compile_standins(folder):
            for source, output, options in [
                ("standin/driver.cpp", "libcuda.so.1", ["-shared"]),
                ("standin/cupti.cpp", "libcupti.so.13", ["-shared", "-l:libcuda.so.1"]),
                ("programs/threads.cpp", "threads", ["-l:libcuda.so.1"]),
            ]:
                argv = [*gxx, TESTS / source, "-o", output, "-L.", *options, "-ldl"]
                subprocess.run(argv, cwd=folder, check=True)
            (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{GPU_ROW}'\n")
            (folder / "nvidia-smi").chmod(0o755)

        inputs = [gxx, GPU_ROW, read_sources("native/tests", "standin/*", "programs/*.cpp")]
        return cls(Path(tracer), cache.cached("tracers/standins", inputs, compile_standins))

    @property
    def gpu_variables(self):
        """What makes a host look as if it had the stand-in GPU."""
        return {
            "PATH": f"{self.standins}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(self.standins),
            "CUDA_VISIBLE_DEVICES": "0",
            "PYTHONPATH": str(TESTS / "programs"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def host_variables(self, home):
        """The same, with a cache at `home` that has the tracer and no other test's sessions."""
        home.mkdir()
        (home / "tracers").symlink_to(self.tracer.parents[1])
        return self.gpu_variables | {"GPULAB_HOME": home}

    def traced_env(self, folder, **variables):
        injected = dict.fromkeys(["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"], self.tracer)
        merged = {**os.environ, **self.gpu_variables, **injected, "GPULAB_TRACE_DIR": folder}
        return {name: str(value) for name, value in (merged | variables).items() if value}


def python_program(source):
    imports = "import os, sys, time, threading, signal, cuda\n"
    return [sys.executable, "-S", "-c", imports + textwrap.dedent(source)]
