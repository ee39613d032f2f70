"""Keeps every test inside its own folders and on loopback, and builds what tests share."""

import contextlib
import os
import platform
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from gpulab.common import cache
from playbooks.targets import portable
from tests import programs
from tests.support import native

# These need a real GPU; CONTRIBUTING.md says how to run them.
collect_ignore = ["tests/gpu"]
pytest_plugins = [
    "tests.support.browser",
    "tests.support.machine_fixtures",
    "tests.support.modelled_gpu",
    "tests.support.pod_fixtures",
    "tests.support.stories",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

BUILDS = cache.home() / "tests/tracers"
SLOW_FIXTURES = {"user": 10, "bed": 2, "server": 2, "played_stories": 2, "plain_build": 1}
NOWHERE = "127.0.0.1:9"
FOREIGN_SETTINGS = (
    "CXX",
    "GPULAB_",
    "PULUMI_",
    "GOOGLE_",
    "CLOUDSDK_",
    "PIP_",
    "HF_",
    "KUBE",
    "SSH_",
    "XDG_",
)
# Tests must come out the same on a machine that has these.
HIDDEN_PROGRAMS = {"nvidia-smi", "pulumi", "systemctl", "sudo", "gcloud", "kubectl", "python3"}
HIDDEN_PROGRAMS |= {"gke-gcloud-auth-plugin", "nsys", "ncu", "dcgmi"}


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and the tests that send it would wait for ever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Files that run Pulumi, a cluster or sshd go first, so that no worker ends long alone."""
    weights = Counter()
    for item in items:
        weights[item.path] += sum(SLOW_FIXTURES.get(name, 0) for name in item.fixturenames)
    items.sort(key=lambda item: (-weights[item.path], item.path))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    # A build is named for its sources, flags and compiler, so it can be kept from run to run.
    for path in (BUILDS, folder / "gpulab"):
        path.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "gpulab/tracers").symlink_to(BUILDS)
    return folder


@pytest.fixture(scope="session", autouse=True)
def sandbox(tmp_path_factory, shared_folder):
    """The variables that confine a program; they are also set in this process."""
    tools = tmp_path_factory.mktemp("bin")
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    for folder in ("/usr/bin", "/bin"):
        for program in Path(folder).iterdir():
            if program.name not in HIDDEN_PROGRAMS and not (tools / program.name).is_symlink():
                (tools / program.name).symlink_to(program)
    variables = {
        "PATH": str(tools),
        "TMPDIR": str(tmp_path_factory.mktemp("tmp")),
        "GPULAB_LOCKS": str(tmp_path_factory.mktemp("locks")),
        "GCE_METADATA_HOST": NOWHERE,
        **dict.fromkeys(
            ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], f"http://{NOWHERE}"
        ),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(programs.LOCATIONS["wheels"]),
        "HF_HOME": str(programs.LOCATIONS["models"]),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # on busy cores, PyTorch's threads spin while they wait
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(FOREIGN_SETTINGS):
                patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("GPULAB_HOME", str(shared_folder / "gpulab"))
        patch.setenv("COLUMNS", "120")
        yield variables


@pytest.fixture(scope="session")
def plain_build(sandbox):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CXX", raising=False)  # a story may ask for this after `bed` has set it
        return native.Build.make()


@pytest.fixture(scope="session")
def payload(sandbox):
    """What a traced pod is given, built as for a user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", programs.old_glibc_compiler())
        return portable.payload(platform.machine())


@pytest.fixture
def shared_data():
    folder = Path(__file__).parent.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("other projects' real traces are not in ../shared/data")
    return folder
