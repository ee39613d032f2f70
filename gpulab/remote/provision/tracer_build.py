"""Compile the tracer, once for each set of sources, compiler and headers."""

from __future__ import annotations

import os
import platform
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpulab.common.cache import cached, digest, write_files
from gpulab.errors import GpulabError
from gpulab.remote.commands import ask, run
from gpulab.remote.workspace import venvs

LIBRARY = "libgpulab.so"
COMPILE_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread"]
HEADERS = ["cupti.h", "cuda.h", "crt/host_defines.h", "nvtx3/nvToolsExt.h"]
OLDEST_CUDA = 12000
HEADER_WHEELS = [
    "nvidia-cuda-cupti==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvtx==13.0.85",
]


def build(
    sources: dict[str, str],
    flags: list[str] | None = None,
    with_cuda: bool = True,
    compiler: str | None = None,
) -> dict[str, str]:
    if platform.system() != "Linux":
        raise GpulabError(
            "The tracer needs Linux, as CUDA does.", "Use a lab, or --host USER@HOST."
        )
    cxx = compiler or os.environ.get("CXX") or "g++"
    compiler_version = version_of(cxx)
    includes = (installed_headers() or wheel_headers()) if with_cuda else []
    command = [cxx, *COMPILE_FLAGS, *(flags or []), *(f"-I{path}" for path in includes)]

    def make(folder: Path) -> None:
        write_files(folder, sources)
        compile_tracer(command, folder)

    # A toolkit that is upgraded in place changes its version.
    inputs = [sources, command, compiler_version, cuda_version(includes)]
    return {
        "library": str(cached("tracers/tracer", inputs, make) / LIBRARY),
        "source_hash": digest(sources),
        "compiler": compiler_version.splitlines()[0],
    }


def build_preload(source: str) -> str:
    """Compile a library of one file for LD_PRELOAD, and return its path."""
    command = [os.environ.get("CXX") or "g++", "-O2", "-shared", "-fPIC"]

    def make(folder: Path) -> None:
        write_files(folder, {"preload.cpp": source})
        argv = [*command, f"{folder}/preload.cpp", "-ldl", "-o", f"{folder}/preload.so"]
        run(argv, "A helper of nsys did not compile.", "Please report this output.")

    return str(cached("tracers/preload", [source, command], make) / "preload.so")


def version_of(cxx: str) -> str:
    has_compiler, version = ask(cxx, "--version")
    if not has_compiler:
        raise GpulabError(
            f"The tracer is built with {cxx}, which the host does not have.",
            "On the host: sudo apt install g++ (or: sudo dnf install gcc-c++)",
        )
    return version


def compile_tracer(command: list[str], folder: Path) -> None:
    """Build the library in a folder that holds its sources."""
    failure = "The tracer did not compile."
    advice = "It needs g++ 8 or newer. If the host has that, please report this output."

    def compile_one(source: Path) -> Path:
        run([*command, "-c", source, "-o", source.with_suffix(".o")], failure, advice)
        return source.with_suffix(".o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(folder.glob("src/*.cpp"))))
    link = ["-shared", "-Wl,-z,nodelete", "-Xlinker", f"--version-script={folder}/exports.map"]
    link += static_runtime(command)
    run([*command, *link, *objects, "-ldl", "-o", folder / LIBRARY], failure, advice)


def static_runtime(command: list[str]) -> list[str]:
    """Return flags that link the C++ runtime in: a program may bring an older one."""
    has_archive = Path(ask(*command, "-print-file-name=libstdc++.a")[1]).is_absolute()
    return ["-static-libstdc++", "-static-libgcc"] if has_archive else []


def installed_headers() -> list[Path]:
    """Return the include folders of a toolkit that has all we need. CUDA_HOME rules out others."""
    toolkits = [Path("/usr/local/cuda")]
    if cuda_home := os.environ.get("CUDA_HOME"):
        toolkits = [Path(cuda_home)]
    elif nvcc := shutil.which("nvcc"):
        toolkits.insert(0, Path(nvcc).resolve().parents[1])
    for toolkit in toolkits:
        folders = [toolkit / "include", toolkit / "extras/CUPTI/include"]
        complete = all(any((folder / name).exists() for folder in folders) for name in HEADERS)
        if complete and cuda_version(folders) >= OLDEST_CUDA:
            return [folder for folder in folders if folder.is_dir()]
    return []


def wheel_headers() -> list[Path]:
    python = Path(venvs.make("cuda-headers", HEADER_WHEELS))
    return sorted(python.parents[1].glob("lib/python*/site-packages/nvidia/*/include"))


def cuda_version(includes: list[Path]) -> int:
    for header in filter(Path.exists, (folder / "cuda.h" for folder in includes)):
        if found := re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes()):
            return int(found[1])
    return 0
