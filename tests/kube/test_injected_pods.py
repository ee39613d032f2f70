"""Injected pods on the real control plane, from `kubectl apply` to a session."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from gpulab import open_session
from gpulab.errors import GpulabError
from gpulab.hosts import traced_pods
from gpulab.hosts.trace_files import trace_files
from gpulab.kube import installer, waiting
from gpulab.kube.claims import reader_pod
from gpulab.kube.injection import Choices, inject
from gpulab.kube.installer import Tracer
from gpulab.project import project_root
from playbooks.capture import capture, record
from tests.support.machine import until
from tests.support.manifests import WORKLOADS, restricted_spec, workload
from tests.support.native import STRICT
from tests.support.sessions import column
from tests.support.stories import story

pytestmark = pytest.mark.linux

EXAMPLES = project_root() / "k8s/examples"
IMAGE = "registry.example/tracer:1"
SERVER = """
import cuda, os, time
while not os.path.exists("/gpulab/traces/go"):
    time.sleep(0.05)
cuda.init()
print("serving", flush=True)
while True:
    cuda.launch("serve"); cuda.sync(); time.sleep(0.01)
"""
BATCH = "import cuda, sys; cuda.init(); cuda.launch(sys.argv[1]); cuda.sync(); print('done')"


def python(source, *arguments, **more):
    return restricted_spec(sys.executable, "-S", "-c", source, *arguments, **more)


def apply(bed, manifest, choices=None):
    text = yaml.safe_dump(manifest)
    bed.cluster.run("apply", "--filename=-", stdin=inject(text, choices).text if choices else text)


def log_of(bed, pod, container):
    return bed.kubelet.container(bed.namespace, pod["metadata"]["name"], container).log.read_text()


def refusal(target, tmp_path, **flags):
    with pytest.raises(GpulabError) as raised:
        capture(target, out=str(tmp_path / "refused"), **flags)
    assert not (tmp_path / "refused").exists()
    return str(raised.value)


@pytest.fixture
def gpu(bed, plain_build):
    """The user's image has the stand-in GPU, and no shell, tar or Python on its PATH."""
    bed.kubelet.images["app:1"] = plain_build.gpu_variables | {"PATH": "/nowhere"}


@pytest.fixture(scope="module")
def image_files(plain_build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    shutil.copy(plain_build.tracer, folder)
    source = project_root() / "k8s/installer/courier.cpp"
    subprocess.run(["g++", "-std=c++17", *STRICT, source, "-o", folder / "courier"], check=True)
    return folder


@pytest.fixture
def prebuilt(bed, gpu, image_files):
    """What the Dockerfile's image holds."""
    bed.kubelet.mounts[installer.PREBUILT] = image_files


def test_every_kind_is_valid_and_as_restricted_as_it_was(bed):
    bed.only_schedule()
    bed.restrict()
    kinds = [kind for kind in WORKLOADS if kind != "VolcanoJob"]
    originals = [workload(kind, name=kind.lower()) for kind in kinds]
    examples = [(EXAMPLES / name).read_text() for name in ("server.yaml", "mnist-cronjob.yaml")]
    text = "---\n".join([yaml.safe_dump_all(originals), *examples])
    # Volcano's own kind is not installed, so its template goes into a Job.
    volcano = inject(yaml.safe_dump(workload("VolcanoJob")), Choices(Tracer(IMAGE, IMAGE, "c")))
    template = yaml.safe_load(volcano.text)["spec"]["tasks"][1]["template"]
    others = [workload("Job", template["spec"]), reader_pod("c", IMAGE, "l4")]

    for tracer in (Tracer(claim="traces"), Tracer(image=IMAGE)):
        injected = list(yaml.safe_load_all(inject(text, Choices(tracer)).text))
        assert json.dumps(injected).count(f'"{installer.INSTALLER}"') == len(kinds) + 2
        assert bed.validate(*injected, *others) == ""


def test_a_pod_that_fills_a_quota_still_fits_it_and_keeps_its_class_of_service(bed):
    bed.only_schedule()
    hard = {"limits.cpu": "500m", "requests.cpu": "500m", "limits.memory": "1Gi"}
    quotas = f"{bed.path}/resourcequotas"
    bed.api("POST", quotas, {"metadata": {"name": "tight"}, "spec": {"hard": hard}})
    until(lambda: bed.api("GET", f"{quotas}/tight")["status"].get("used"), seconds=180)

    apply(bed, workload("Pod"), Choices())

    assert bed.pods()[0]["status"]["qosClass"] == "Guaranteed"
    assert bed.node_of("app")


@story
def deployment(record, bed, gpu, tmp_path, monkeypatch, capsys):
    """The real installer builds a tracer in a restricted pod, which is then captured."""
    monkeypatch.setattr(installer, "PATIENCE_SECONDS", 1500)  # this machine may be busy
    bed.restrict()
    own = [{"name": "GPULAB_DELAY", "value": "1h"}]  # so all that is recorded was asked for
    compiler = tmp_path / "g++"  # the optimiser would only add time
    compiler.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    compiler.chmod(0o755)
    bed.kubelet.images[installer.BUILDER_IMAGE] = {"CXX": str(compiler)}
    apply(bed, workload("Deployment", python(SERVER, env=own)), Choices())
    until(bed.pods, seconds=180)
    with monkeypatch.context() as patch:
        patch.setattr(traced_pods, "CUDA_SECONDS", 0)
        patch.setattr(waiting, "FIRST_POLL_SECONDS", 5)
        record.too_early = refusal("deployment/app", tmp_path)
    record.said_meanwhile = capsys.readouterr().err

    (pod,) = bed.pods()
    running = bed.kubelet.pod(bed.namespace, pod["metadata"]["name"])
    record.installers_log = log_of(bed, pod, installer.INSTALLER)
    record.built = {path.name for path in running.volume(installer.TRACER_VOLUME).iterdir()}

    (running.volume(installer.TRACES_VOLUME) / "go").touch()
    record.summary = capture("deploy/app", "1", out=str(tmp_path / "live"))
    record.folder = tmp_path / "live"
    record.exit_code = running.containers["app"].exit_code


def test_capture_waits_for_the_installer_and_says_so(deployment):
    assert "is waiting: the tracer is being installed" in deployment.said_meanwhile


def test_capture_names_a_program_that_has_not_started_cuda(deployment):
    assert "has not started CUDA yet" in deployment.too_early


def test_the_installer_builds_a_tracer_and_clears_up(deployment):
    assert deployment.installers_log.endswith("the tracer is installed.\n")
    assert {"courier", "libcupti.so.13", "libgpulab.so"} <= deployment.built
    assert ".work" not in deployment.built


def test_capture_gets_a_session_from_a_running_pod(deployment):
    session = open_session(deployment.folder)
    assert column(session, "SELECT DISTINCT name FROM kernels") == ["serve"]
    assert column(session, "SELECT captured_ns FROM processes")[0] > 1e9
    (warning,) = deployment.summary["warnings"]
    assert "from the kernels that repeat" in warning


def test_the_report_of_a_capture_says_how_to_repeat_it(deployment):
    assert "invoke capture deploy/app" in (deployment.folder / "report.html").read_text()


def test_a_captured_pod_runs_on(deployment):
    assert deployment.exit_code is None


def test_a_claim_gives_all_pods_of_the_newest_run_and_no_others(bed, prebuilt, tmp_path):
    bed.add_claim("traces")
    for name in ("older", "newest"):
        job = workload("Job", python(BATCH, name), name=name)
        job["spec"] |= {"completions": 2, "parallelism": 2} if name == "newest" else {}
        apply(bed, job, Choices(Tracer(image=IMAGE, claim="traces"), settings={}))
        status = f"/apis/batch/v1/namespaces/{bed.namespace}/jobs/{name}"
        until(lambda s=status: bed.api("GET", s)["status"].get("completionTime"), seconds=180)

    assert "invoke capture pvc/traces" in refusal("job/newest", tmp_path)
    capture("pvc/traces", out=str(tmp_path / "kept"))

    assert column(open_session(tmp_path / "kept"), "SELECT name FROM kernels") == ["newest"] * 2
    until(lambda: not any("reader" in each["metadata"]["name"] for each in bed.pods()))


@pytest.mark.parametrize(
    ("storage_class", "pool", "node"),
    [
        ("standard-rwo", "cpu", "cpu"),
        ("standard-rwo", "t4-spot", "t4-spot"),
        ("hyperdisk-balanced", "cpu", None),
        ("hyperdisk-balanced", "t4-spot", "t4-spot"),
    ],
)
def test_a_claim_is_read_on_any_node_that_can_attach_it(bed, storage_class, pool, node):
    bed.only_schedule()
    bed.add_claim("traces")
    pod = reader_pod("traces", IMAGE, None, storage_class)
    pod["spec"]["nodeSelector"] = {"cloud.google.com/gke-nodepool": pool}  # as a zone would
    bed.api("POST", f"{bed.path}/pods", pod)

    assert bed.node_of(pod["metadata"]["name"]) == node


def test_a_running_job_gives_each_of_its_pods_once_though_they_share_a_folder(
    bed, prebuilt, tmp_path, monkeypatch
):
    disk = bed.add_claim("traces", "ReadWriteMany")
    (disk / "go").touch()
    job = workload("Job", python(SERVER))
    job["spec"] |= {"completions": 2, "parallelism": 2}
    apply(bed, job, Choices(Tracer(image=IMAGE, claim="traces")))
    until(lambda: [pod["status"]["phase"] for pod in bed.pods()] == ["Running"] * 2, seconds=180)
    until(lambda: all("serving" in log_of(bed, pod, "app") for pod in bed.pods()), seconds=180)

    record(traced_pods.find(bed.cluster, "job", "app", None), 1, tmp_path / "fetched")
    files = trace_files(map(str, (tmp_path / "fetched").iterdir()))

    assert {file.host for file in files} == {pod["metadata"]["name"] for pod in bed.pods()}
    assert all(file.is_requested for file in files)

    clock = SimpleNamespace(monotonic=time.monotonic)
    clock.sleep = lambda seconds: seconds == 600 and signal.raise_signal(signal.SIGINT)
    monkeypatch.setattr("playbooks.capture.time", clock)
    name = bed.pods()[0]["metadata"]["name"]
    with pytest.raises(KeyboardInterrupt) as pressed:
        capture(f"pod/{name}", "10 min")
    assert pressed.value.__notes__[-1] == f"pod/{name} runs on, as it did before."
    (request,) = disk.rglob(f"request-{name}")
    assert int(request.read_text()) <= time.time() * 1000


def test_capture_repeats_why_a_tracer_gave_up(bed, prebuilt, tmp_path):
    own = [{"name": "GPULAB_EVERY", "value": "daily"}]
    pod = workload("Pod", python(f"{BATCH}; import time; time.sleep(999)", "k", env=own))
    apply(bed, pod, Choices(Tracer(image=IMAGE)))
    bed.pod_in("Running")
    until(lambda: log_of(bed, pod, "app"))

    assert "gave up.\ngpulab tracer: GPULAB_EVERY=daily" in refusal("pod/app", tmp_path)


@pytest.mark.parametrize("trouble", ["no ConfigMap", "no PyPI", "a hang"])
def test_a_failed_installer_leaves_the_program_running_and_capture_says_why(
    bed, gpu, tmp_path, monkeypatch, trouble
):
    if trouble == "a hang":
        monkeypatch.setattr(installer, "PATIENCE_SECONDS", 1)
    pod = workload("Pod", python(f"{BATCH}; sys.stdout.flush(); import time; time.sleep(999)", "k"))
    config_map, pod = yaml.safe_load_all(inject(yaml.safe_dump(pod), Choices()).text)
    bed.kubelet.images[installer.BUILDER_IMAGE] = {"PIP_FIND_LINKS": str(tmp_path)}
    if trouble == "a hang":
        config_map["data"]["install.sh"] = "sleep 999"
    if trouble != "no ConfigMap":
        bed.api("POST", f"{bed.path}/configmaps", config_map)
    bed.api("POST", f"{bed.path}/pods", pod)
    bed.pod_in("Running")
    until(lambda: log_of(bed, pod, "app") == "done\n")

    message = refusal("pod/app", tmp_path)
    evidence = {"no ConfigMap": "install.sh", "no PyPI": "nvidia-cuda-cupti", "a hang": "TERM"}
    assert "The tracer was not installed in pod/app" in message
    assert evidence[trouble] in message


def test_capture_gives_the_way_out_when_the_installer_s_image_cannot_be_pulled(bed, gpu, tmp_path):
    bed.kubelet.images[installer.BUILDER_IMAGE] = None
    bed.kubelet.images["app:1"] |= {"PATH": str(tmp_path)}
    (tmp_path / "sh").symlink_to("/bin/sh")
    apply(bed, workload("Job", python(BATCH, "k")), Choices())
    until(bed.pods, seconds=180)

    message = refusal("job/app", tmp_path)
    assert "cannot start: the image of the tracer's installer cannot be pulled" in message
    subprocess.run(shlex.split(re.search("kubectl set image .*", message)[0]), check=True)

    assert log_of(bed, bed.pod_in("Succeeded"), "app") == "done\n"


def test_capture_says_what_is_missing(bed, tmp_path):
    bed.only_schedule()
    bed.api("POST", f"{bed.path}/pods", workload("Pod"))

    assert "For Kubernetes, give KIND/NAME" in refusal("app", tmp_path)
    assert "does not name a kind" in refusal("--all/app", tmp_path)
    assert "--container cannot be" in refusal("pvc/app", tmp_path, container="../..")
    assert "--seconds cannot be '0'" in refusal("pod/app", tmp_path, seconds="0")
    assert "no kind named depoyment" in refusal("depoyment/app", tmp_path)
    assert "has no deployment/app" in refusal("deployment/app", tmp_path)
    assert "has no pvc/traces" in refusal("pvc/traces", tmp_path)
    assert "invoke inject FILE" in refusal("pod/app", tmp_path)


def test_the_cronjob_waits_for_its_user_and_its_instructions_work(bed, tmp_path):
    bed.only_schedule()
    text = (EXAMPLES / "mnist-cronjob.yaml").read_text()
    create = next(line for line in text.splitlines() if "create configmap" in line).split()[2:]
    subprocess.run(bed.cluster.command(*create), cwd=project_root(), check=True)
    bed.cluster.run("apply", "--filename=-", stdin=inject(text, Choices()).text)

    assert bed.cluster.get("cronjob", "mnist")["spec"]["suspend"] is True
    assert "still suspended?" in refusal("pvc/mnist-traces", tmp_path)
    files = bed.api("GET", f"{bed.path}/configmaps/gpulab-workloads")["data"]
    assert {"mnist.py", "training.py", "harness.py", "checkpoints.py"} <= files.keys()
