import os

import pytest

from gpulab.lab.api import ENDPOINTS
from tests import cluster_programs, programs
from tests.support import discovery, kube, sshd
from tests.support.cloud import Cloud
from tests.support.google_api import SERVICES
from tests.support.user import PROJECT, User


def close_and_check_requests(cloud):
    """The stand-in could agree with a mistake of ours; Google's documents would not."""
    cloud.close()
    for service, verb, path, query, body in cloud.requests:
        url = ENDPOINTS[service] + path
        assert discovery.request_faults(SERVICES[service], verb, url, query, body) == []


@pytest.fixture
def user(tmp_path, sandbox):
    user = User(tmp_path, sandbox)
    yield user
    close_and_check_requests(user.cloud)


@pytest.fixture
def cloud(tmp_path, sandbox, monkeypatch):
    """A stand-in cloud that this process talks to."""
    cloud = Cloud(tmp_path / "cloud", PROJECT, sandbox)
    cloud.api_enabled = True
    for name, value in cloud.variables.items():
        monkeypatch.setenv(name, value)
    yield cloud
    close_and_check_requests(cloud)


@pytest.fixture
def server(tmp_path, sandbox, monkeypatch):
    """A real sshd that this user's key and known_hosts already suit."""
    private, public = sshd.new_key()
    server = sshd.Sshd(tmp_path / "server", public, sandbox).start()
    server.target = f"{sshd.USER}@127.0.0.1:{server.port}"
    server.known_hosts = tmp_path / ".ssh/known_hosts"
    server.known_hosts.parent.mkdir()
    authority = f"@cert-authority * {sshd.new_key()[1]}"
    server.known_hosts.write_text(f"{authority}\n[127.0.0.1]:{server.port} {server.host_key}\n")
    (tmp_path / ".ssh/id_ed25519").write_text(private)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield server
    server.stop()


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory, sandbox):
    plane = kube.ControlPlane(tmp_path_factory.mktemp("cluster"), sandbox)
    yield plane
    plane.stop()


@pytest.fixture
def bed(control_plane, tmp_path, monkeypatch):
    """A new namespace of a real control plane, which is kubectl's current context."""
    bed = kube.Bed(control_plane)
    (tmp_path / "kubeconfig").write_text(bed.kubeconfig)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("PATH", f"{cluster_programs.location('kubectl')}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("CXX", programs.old_glibc_compiler())  # which a user's gpulab downloads
    yield bed
    bed.close()
