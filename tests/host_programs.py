"""What the throw-away machine needs beyond tests/programs.py. `./run test` fetches it."""

import os
import platform
import shutil
import subprocess
import sys

from gpulab.common import cache
from gpulab.progress import stage
from gpulab.project import project_root, read_sources
from gpulab.remote.provision import tracer_build
from gpulab.remote.workspace import venvs
from playbooks.targets import portable, prepare

DEBIAN_PACKAGES = ["kmod", "libkmod2", "sudo"]
MODULES = [
    *("flan_t5", "transformers.models.t5.modeling_t5", "transformers.models.auto.modeling_auto"),
    *("torch._dynamo", "torch.distributed.run"),
    *("jupyterlab.labapp", "nbclient.cli", "nbconvert", "ipykernel.kernelapp"),
]
HAS_APT = platform.system() == "Linux" and shutil.which("apt-get") is not None

# Looked up now, before the tests move HOME.
GPULAB_HOME = cache.home()
_INPUTS = [DEBIAN_PACKAGES, platform.freedesktop_os_release() if HAS_APT else None]
_DEBS = cache.entry("tests/debs", _INPUTS)


def debs():
    """A missing program fails the test; it is never skipped."""
    assert cache.is_complete(_DEBS), "kmod and sudo are missing: run ./run test"
    return _DEBS


def download_debs(folder, packages=DEBIAN_PACKAGES):
    """With package lists of its own, so that this machine's apt is left as it is."""
    (folder / "lists/partial").mkdir(parents=True)
    apt = [
        "apt-get",
        "-qq",
        "-o",
        f"Dir::State::Lists={folder}/lists",
        "-o",
        f"Dir::Cache={folder}",
    ]
    apt += ["-o", "APT::Sandbox::User=root"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=folder, check=True)
    shutil.rmtree(folder / "lists")
    for package in folder.glob("*.deb"):
        with package.with_suffix(".tar").open("wb") as archive:
            subprocess.run(["dpkg-deb", "--fsys-tarfile", package], stdout=archive, check=True)


def compile_imports(python):
    """Bytecode written inside the machine is thrown away with it."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run(
        [python, "-c", f"import {', '.join(MODULES)}"],
        cwd=project_root() / "workloads",
        env=env,
        check=True,
    )


def fetch():
    if not HAS_APT:
        return
    cache.cached("tests/debs", _INPUTS, download_debs)
    # The machine sees this cache through an overlay, which saves it minutes of installing.
    base = venvs.make("workload", prepare.workload_pins(on_gpu=False))
    jupyter = venvs.make("jupyter", prepare.pins("jupyter.txt"), base)
    cache.cached("tests/bytecode", [jupyter, MODULES], lambda _: compile_imports(jupyter))
    venvs.make("cuda-headers", tracer_build.HEADER_WHEELS)
    tracer_build.build(read_sources("native", *portable.TRACER_SOURCES))


if __name__ == "__main__":
    with stage(f"Fetching what the host tests need, for Python {sys.version.split()[0]}"):
        fetch()
