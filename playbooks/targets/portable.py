"""Building on this machine what runs in any container with glibc 2.28, on either architecture."""

import os
import platform
import sys
from pathlib import Path

from gpulab import programs
from gpulab.common.cache import cached, write_files
from gpulab.errors import GpulabError
from gpulab.kube.delivery import TRACER_FILE, Payload
from gpulab.progress import stage, warn
from gpulab.project import read_sources
from gpulab.remote.commands import run
from gpulab.remote.provision import smoke_test, tracer_build

TRACER_SOURCES = ("src/*", "exports.map")
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}  # Kubernetes' names, and Linux's
CUPTI_WHEELS = {"12": smoke_test.CUPTI_12_WHEEL, "13": tracer_build.HEADER_WHEELS[0]}
WHEEL_TAGS = ("manylinux_2_25", "manylinux2014")

CONDA_NAMES = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
HERE = CONDA_NAMES.get(platform.machine(), "linux-64")
TOOLCHAIN, PACKAGES = "old-glibc-compiler", [f"gxx_{HERE}=13", f"sysroot_{HERE}=2.28"]
CROSS_TOOLCHAIN = "cross-compiler"
PREPARING = "Preparing a compiler for glibc 2.28 (a download, the first time)"


def payload(machine: str, cupti: str | None = None) -> Payload:
    """Return what a traced pod on that kind of machine is given, with the libcupti of one CUDA."""
    folder, compiler = _build(machine)
    return Payload(
        loader=(folder / "loader").read_bytes(),
        courier=(folder / "courier").read_bytes(),
        libraries={TRACER_FILE: (folder / TRACER_FILE).read_bytes()}
        | (libcupti(machine, cupti) if cupti else {}),
        compiler=compiler,
    )


def libcupti(machine: str, cuda: str) -> dict[str, bytes]:
    """Return NVIDIA's library for CUDA 12 or 13, under its name."""
    with stage(f"Fetching libcupti for CUDA {cuda} (a download, the first time)"):
        folder = _unpacked_wheels([CUPTI_WHEELS[cuda]], machine)
    name = f"libcupti.so.{cuda}"
    return {name: next(folder.rglob(name)).read_bytes()}


def native_compiler() -> str | None:
    """Return a g++ for this machine and an old glibc, or None to use the usual one."""
    if os.environ.get("CXX"):
        return None
    try:
        with stage(PREPARING):
            return str(next(programs.install(TOOLCHAIN, PACKAGES).glob("bin/*-g++")))
    except GpulabError as error:
        warn(f"{error.cause} So the library will need a glibc as new as this machine's.")
        return None


def cross_packages(machine: str) -> list[str]:
    """List clang, which compiles for any machine, and the libraries that g++ would link."""
    name = CONDA_NAMES[machine]
    runtime = [f"sysroot_{name}=2.28", f"libstdcxx-devel_{name}=13", f"libgcc-devel_{name}=13"]
    return ["clang=19", "lld=19", *runtime]


def _compiler(machine: str) -> list[str]:
    if (platform.system(), platform.machine()) == ("Linux", machine):
        return [native_compiler() or os.environ.get("CXX") or "g++"]
    with stage(PREPARING):
        prefix = programs.install(CROSS_TOOLCHAIN, cross_packages(machine))
    target = f"{machine}-conda-linux-gnu"
    runtime = next(prefix.glob(f"lib/gcc/{target}/13.*"))
    return [
        *(f"{prefix}/bin/clang", "--driver-mode=g++", "--no-default-config", "-Qunused-arguments"),
        *(f"--target={target}", f"--sysroot={prefix}/{target}/sysroot"),
        *(f"--gcc-install-dir={runtime}", "-stdlib=libstdc++", "--rtlib=libgcc"),
        *("-fuse-ld=lld", f"--ld-path={prefix}/bin/ld.lld"),
    ]


def _build(machine: str) -> tuple[Path, str]:
    """Return the folder of the three programs, and the compiler's name."""
    compiler = _compiler(machine)
    version = tracer_build.version_of(compiler[0])
    sources = read_sources("native", *TRACER_SOURCES, "delivery/*")
    command = [*compiler, "-s"]  # symbols would make the tracer four times as large

    def make(folder: Path) -> None:
        with stage(f"Building the tracer for {machine}"):
            write_files(folder, sources)
            includes = [f"-I{path}" for path in _headers()]
            tracer_build.compile_tracer([*command, *tracer_build.COMPILE_FLAGS, *includes], folder)
            small = [*command, "-std=c++17", "-Os", "-fno-exceptions", "-Wl,--as-needed"]
            small += tracer_build.static_runtime(command)
            library = ["-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete", "-ldl"]
            for name, flags in [("loader", library), ("courier", [])]:
                argv = [*small, f"{folder}/delivery/{name}.cpp", *flags, "-o", f"{folder}/{name}"]
                run(argv, f"The tracer's {name} did not compile.", "Please report this output.")

    inputs = [sources, command, version, tracer_build.COMPILE_FLAGS, tracer_build.HEADER_WHEELS]
    return cached("tracers/portable", inputs, make), version.splitlines()[0]


def _headers() -> list[Path]:
    """Return the folders of CUDA's headers, which are the same for every machine."""
    if installed := tracer_build.installed_headers():
        return installed
    return sorted(_unpacked_wheels(tracer_build.HEADER_WHEELS, "x86_64").glob("nvidia/*/include"))


def _unpacked_wheels(pins: list[str], machine: str) -> Path:
    """Unpack NVIDIA's wheels for Linux, whatever this machine is."""

    def fetch(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        pip += ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder}"]
        pip += [f"--platform={tag}_{machine}" for tag in WHEEL_TAGS]
        run([*pip, *pins], "Could not fetch NVIDIA's wheels.", "Check this machine's network.")

    return cached("environments/nvidia", [pins, machine], fetch)
