"""The real programs that the tests need. `./run test` fetches them; tests only look them up."""

import functools
import importlib.util
import os
import platform
import shutil
import subprocess
import sys

from gpulab import programs
from gpulab.common import cache
from gpulab.hosts.agent import Agent
from gpulab.hosts.local import LocalHost
from gpulab.lab import pulumi_cli
from gpulab.progress import stage
from gpulab.project import project_root
from gpulab.remote.provision.tracer_build import HEADER_WHEELS
from gpulab.remote.workspace import venvs
from gpulab.remote.workspace.venvs import PYTORCH_CPU_INDEX
from playbooks.targets import portable
from playbooks.targets.prepare import workload_pins

ON_LINUX = platform.system() == "Linux"
MACHINE = "aarch64" if platform.machine() == "aarch64" else "x86_64"
SUPPORTED_PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15", "3.13t", "3.14t"]

CONDA = {
    "pulumi": pulumi_cli.PACKAGES,
    "sshd": ["openssh==10.5p1", "nss_wrapper==1.1.16"],
    "opentofu": ["opentofu==1.11.5", "terraform-provider-google==7.33.0"],
    "nsight": ["nsight-compute==2026.1.0.9"],  # it holds nsys too
    "go": ["go-nocgo=1.23"],  # it holds pprof; later versions build that on first use
    portable.TOOLCHAIN: portable.PACKAGES,
    portable.CROSS_TOOLCHAIN: portable.cross_packages(MACHINE),  # as a Mac builds for pods
    **{f"python{v}": [f"python={v}"] for v in ["3.9", "3.10", "3.11", "3.12"]},
    **{f"python{v}": [f"python={v}", "python-gil"] for v in ["3.13", "3.14"]},
    "python3.14t": ["python=3.14", "python-freethreading"],
    **{f"python{v}": [f"python 3.{v[2:4]}.* *_cp3{v[2:]}"] for v in ["3.13t", "3.15"]},
}
# Programs that must be the system's own, and the Debian packages that hold them.
SYSTEM = {
    "g++": "g++",
    "readelf": "binutils",
    "ps": "procps",
    "ssh": "openssh-client",
    "gpg-agent": "gnupg",
    "chromium": "chromium",
    "nytprofhtml": "libdevel-nytprof-perl",  # it holds flamegraph.pl
}
PINS = workload_pins(on_gpu=False)
WHEELS = [*PINS, *(HEADER_WHEELS if ON_LINUX else [])]
JAX = "jax==0.10.2"
# They stay out of .venv, where Arrow would import pandas in every task.
NOTEBOOK = ["ipykernel==7.4.0", "nbclient==0.11.0", "pandas==3.1.2"]

# Looked up now, before the tests move HOME.
LOCATIONS = {
    **{name: cache.entry(f"programs/{name}", packages) for name, packages in CONDA.items()},
    "wheels": cache.entry("tests/wheels", [WHEELS, sys.version]),
    "models": cache.entry("tests/models", "flan-t5-small"),
    "notebook": cache.entry("tests/notebook", [NOTEBOOK, sys.version]),
    "jax": cache.entry("tests/jax", [JAX, sys.version]),
}


def location(name):
    """A missing program fails the test; it is never skipped."""
    assert cache.is_complete(LOCATIONS[name]), f"{name} is missing: run ./run test"
    return LOCATIONS[name]


def old_glibc_compiler():
    return str(next(location(portable.TOOLCHAIN).glob("bin/*-g++")))


def download_wheels(folder):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, *(pin for pin in WHEELS if "+cpu" not in pin)], check=True)
    torch = [pin for pin in WHEELS if "+cpu" in pin]
    if subprocess.run([*pip, *torch], capture_output=True).returncode:
        subprocess.run([*pip, "--index-url", PYTORCH_CPU_INDEX, *torch], check=True)


def download_model(folder):
    python = Agent(LocalHost()).call(venvs.make, name="workload", pins=PINS)
    workload = [python, project_root() / "workloads/flan_t5.py", "--size=small", "--device=cpu"]
    subprocess.run([*workload, "--steps=1"], env=os.environ | {"HF_HOME": str(folder)}, check=True)


def install_jax(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", JAX], check=True)


def install_notebook(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    subprocess.run([*pip, *NOTEBOOK], check=True)


def install_system_programs():
    missing = [package for program, package in SYSTEM.items() if not shutil.which(program)]
    missing += [] if importlib.util.find_spec("ensurepip") else ["python3-venv"]
    if missing and not shutil.which("apt-get"):
        sys.exit(f"The tests need your system's packages for: {', '.join(missing)}")
    if missing:
        apt = [*(["sudo"] if os.geteuid() else []), "apt-get", "--yes", "--no-install-recommends"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", *missing], check=True)


def fetch():
    if ON_LINUX:
        install_system_programs()
    steps = {
        "wheels": lambda: cache.cached("tests/wheels", [WHEELS, sys.version], download_wheels),
        "models": lambda: cache.cached("tests/models", "flan-t5-small", download_model),
        "notebook": lambda: cache.cached(
            "tests/notebook", [NOTEBOOK, sys.version], install_notebook
        ),
    }
    if ON_LINUX:
        steps["jax"] = lambda: cache.cached("tests/jax", [JAX, sys.version], install_jax)
        steps |= {name: functools.partial(programs.install, name, CONDA[name]) for name in CONDA}
    for name, step in steps.items():
        if not cache.is_complete(LOCATIONS[name]):
            with stage(f"Fetching {name}"):
                step()


if __name__ == "__main__":
    fetch()
