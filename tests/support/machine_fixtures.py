"""The `make_machine` fixture, and the package mirrors that its machines use."""

import contextlib
import functools
import os
import subprocess

import pytest

from gpulab.common import cache
from gpulab.project import project_root, read_sources
from gpulab.remote.provision import tracer_build
from tests import host_programs
from tests.support import repository, sshd
from tests.support.machine import PARTS, Machine

NO_GPU = {"/usr/local/sbin/nvidia-smi": "#!/bin/sh\n"}  # as a machine's `files`


@functools.cache
def _standin_cuda():
    """Kept from run to run, as the tracer is."""
    native, api = project_root() / "native/tests/standin", PARTS / "driver_api.cpp"

    def compile_libraries(folder):
        includes = [
            f"-I{path}" for path in tracer_build.installed_headers() or tracer_build.wheel_headers()
        ]
        gxx = ["g++", "-std=c++17", "-fPIC", "-shared", "-pthread", *includes]
        driver = [native / "driver.cpp", api, "-o", "libcuda.so.1"]
        cupti = [native / "cupti.cpp", "-o", "libcupti.so.13", "-L.", "-l:libcuda.so.1"]
        for arguments in (driver, cupti):
            subprocess.run([*gxx, *arguments, "-ldl"], cwd=folder, check=True)

    inputs = [
        read_sources("native/tests/standin", "*"),
        api.read_text(),
        tracer_build.HEADER_WHEELS,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPULAB_HOME", str(host_programs.GPULAB_HOME))
        return cache.cached("tests/driver-api", inputs, compile_libraries)


@pytest.fixture(scope="session")
def mirrors(sandbox):
    if os.geteuid() or not host_programs.HAS_APT:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("the throw-away machine needs root on Debian or Ubuntu")
    server = repository.serve(cache.cached("apt", [], repository.build))
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.fixture
def make_machine(tmp_path, mirrors, monkeypatch):
    """Boots a machine that `--host machine.target` reaches."""
    private, public = sshd.new_key()
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_ed25519").touch(0o600)
    (tmp_path / ".ssh/id_ed25519").write_text(private)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    with contextlib.ExitStack() as running:

        def make(card="h100", gpus=1, sudo=True, mirror="usual", files=(), variables=()):
            url, cuda = f"{mirrors}/{mirror}", _standin_cuda()
            machine = Machine(
                tmp_path, public, url, cuda, card, gpus, sudo, dict(files), dict(variables)
            )
            running.callback(machine.stop)
            monkeypatch.setenv("GPULAB_NVIDIA_REPOSITORIES", url)
            known = f"[127.0.0.1]:{machine.port} {machine.host_key}\n"
            (tmp_path / ".ssh/known_hosts").write_text(known)
            return machine.await_boot()

        yield make
