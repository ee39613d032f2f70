"""Injected pods on a real GPU: their own commands, as local processes."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.hosts.local import LocalHost
from gpulab.hosts.traced_pods import TracedPod
from gpulab.kube import manifests
from gpulab.kube.injection import inject
from gpulab.kube.yaml_tree import parse
from gpulab.project import project_root
from gpulab.session.manifest import Manifest, Workload
from playbooks import capture
from playbooks.targets import portable
from tests.support.payloads import choices_of, for_another_machine, mount
from tests.support.sessions import column, count, read

EXAMPLES = project_root() / "k8s/examples"


class LocalPod:
    """Its volumes are folders under `root`, and its paths are changed to match."""

    name = "pod/local"

    def __init__(self, example, root, choices):
        text = inject((EXAMPLES / example).read_text(), choices).text
        documents = [parse(document.text) for document in manifests.split(text)]
        (self.spec,) = [pod.spec.data() for each in documents for pod in manifests.pods(each)]
        self.config_maps = [each.data() for each in documents if each.get("binaryData")]
        self.root, self.main = root, self.spec["containers"][0]
        self.env = os.environ | {
            each["name"]: self.place(each.get("value", "run")) for each in self.main["env"]
        }
        self.traces = Path(self.env["GPULAB_TRACE_DIR"])

    def place(self, text):
        text = re.sub(r"^/workloads", str(project_root() / "workloads"), text)
        return re.sub(r"(^| )(/gpulab/|/home/)", rf"\1{self.root}\2", text)

    def start(self, *arguments, **variables):
        argv = [*map(self.place, self.main["command"]), *arguments]
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(argv, env=self.env | variables, text=True, **pipes)

    def run(self, argv, *streams):
        argv = ["env", f"GPULAB_TRACE_DIR={self.traces}", *map(self.place, argv)]
        return LocalHost().run(argv, *streams)


@pytest.fixture(scope="module")
def built():
    return portable.payload(platform.machine())


def test_a_running_server_gives_a_session_each_time_with_the_delivered_cupti(tmp_path):
    choices = choices_of(portable.payload(platform.machine(), cupti="13"))
    server = LocalPod("server.yaml", tmp_path, choices)
    mount(server.config_maps, tmp_path / "gpulab")
    cupti = server.place("/gpulab/unpacked/libcupti.so.13")
    server.main["command"][-1] = server.main["command"][-1].replace(
        "while True", "print(flush=True)\nwhile True"
    )
    # With the delay, CUPTI first hears of the program long after CUDA has started.
    with server.start(GPULAB_CUPTI=cupti, GPULAB_DELAY="1h") as process:
        try:
            process.stdout.readline()
            for folder in (tmp_path / "first", tmp_path / "second"):
                capture.record([TracedPod(server, has_schedule=True)], 2, folder / "trace")
                capture.report(folder, Manifest(workload=Workload(file="pod/local")))
                session = open_session(folder)

                assert column(session, "SELECT cupti FROM processes")[0].startswith(cupti)
                assert column(session, "SELECT name FROM devices")[0].startswith("NVIDIA")
                assert column(session, "SELECT captured_ns FROM processes")[0] > 2e9
                assert column(session, "FROM kernels ANTI JOIN calls USING (correlation)") == []
                assert count(session, "kernels") > 1000
                assert column(session, "FROM warnings") + column(session, "FROM losses") == []
            assert process.poll() is None
        finally:
            process.kill()


def test_the_cronjob_leaves_sampled_steps_on_its_claim(built, tmp_path):
    windows = {"GPULAB_DURATION": "1s", "GPULAB_EVERY": "2s"}
    choices = choices_of(built, claim="traces", settings=windows)
    job = LocalPod("mnist-cronjob.yaml", tmp_path, choices)
    mount(job.config_maps, tmp_path / "gpulab")
    process = job.start("--duration=5", "--data=synthetic")
    _, complaints = process.communicate(timeout=120)
    session = read(job.traces)

    assert process.returncode == 0, complaints
    assert column(session, "SELECT capture FROM processes") == ["duty-cycle"]
    assert len(column(session, "FROM ranges WHERE name = 'step'")) > 10
    assert count(session, "kernels") > 1000


@pytest.mark.parametrize("trouble", ["no ConfigMaps", "another machine", "a lost part"])
def test_a_pod_whose_tracer_did_not_arrive_runs_untraced(built, tmp_path, trouble):
    choices = choices_of(for_another_machine(built) if trouble == "another machine" else built)
    pod = LocalPod("server.yaml", tmp_path, choices)
    arriving = {"no ConfigMaps": [], "a lost part": pod.config_maps[:-1]}
    mount(arriving.get(trouble, pod.config_maps), tmp_path / "gpulab")
    pod.main["command"][-1] = (
        "import torch; torch.cuda.nvtx.range_push('a'); print(torch.ones(3).cuda().sum().item())"
    )
    process = pod.start()
    output, complaints = process.communicate(timeout=120)

    assert (output, process.returncode) == ("3.0\n", 0), complaints
    assert ("ConfigMaps is missing" in complaints) if trouble == "a lost part" else not complaints
    assert not pod.traces.exists()
