"""invoke build: a tracer that loads on this host and, if it can be had, in any container."""

import os
import platform

from gpulab import programs
from gpulab.errors import GpulabError
from gpulab.hosts.local import LocalHost
from gpulab.progress import stage, warn
from playbooks.targets.connect import connect
from playbooks.targets.prepare import build_tracer

ARCHITECTURE = "aarch64" if platform.machine() == "aarch64" else "64"
TOOLCHAIN = "old-glibc-compiler"
PACKAGES = [f"gxx_linux-{ARCHITECTURE}=13", f"sysroot_linux-{ARCHITECTURE}=2.28"]


def build(host: str) -> dict[str, str]:
    with connect(host) as target:
        is_here = isinstance(target.agent.host, LocalHost) and platform.system() == "Linux"
        compiler = _portable_compiler() if is_here and not os.environ.get("CXX") else None
        return build_tracer(target, compiler)


def _portable_compiler() -> str | None:
    try:
        with stage("Preparing a compiler for glibc 2.28 (a download, the first time)"):
            return str(next(programs.install(TOOLCHAIN, PACKAGES).glob("bin/*-g++")))
    except GpulabError as error:
        warn(f"{error.cause} So the library will need a glibc as new as this machine's.")
        return None
