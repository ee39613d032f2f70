"""Injected pods on the real control plane, from `kubectl apply` to a session."""

import json
import platform
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from gpulab import open_session
from gpulab.errors import GpulabError
from gpulab.hosts import traced_pods
from gpulab.hosts.trace_files import trace_files
from gpulab.kube import delivery
from gpulab.kube.claims import reader_pod
from gpulab.kube.injection import inject
from gpulab.project import project_root
from playbooks.capture import capture, record
from playbooks.targets import portable
from tests.support.machine import until
from tests.support.manifests import WORKLOADS, restricted_spec, workload
from tests.support.payloads import choices_of, for_another_machine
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


def test_every_kind_is_valid_and_as_restricted_as_it_was(bed):
    bed.only_schedule()
    bed.restrict()
    kinds = [kind for kind in WORKLOADS if kind != "VolcanoJob"]
    originals = [workload(kind, name=kind.lower()) for kind in kinds]
    examples = [(EXAMPLES / name).read_text() for name in ("server.yaml", "mnist-cronjob.yaml")]
    text = "---\n".join([yaml.safe_dump_all(originals), *examples])
    # Volcano's own kind is not installed, so its template goes into a Job.
    volcano = inject(yaml.safe_dump(workload("VolcanoJob")), choices_of(claim="c"))
    template = list(yaml.safe_load_all(volcano.text))[-1]["spec"]["tasks"][1]["template"]
    others = [workload("Job", template["spec"]), reader_pod("c", IMAGE, "l4")]

    for claim in ("traces", None):
        injected = list(yaml.safe_load_all(inject(text, choices_of(claim=claim)).text))
        assert json.dumps(injected).count('"projected"') == len(kinds) + 2
        assert bed.validate(*injected, *others) == ""


def test_a_pod_that_fills_a_quota_still_fits_it_and_keeps_its_class_of_service(bed):
    bed.only_schedule()
    hard = {"limits.cpu": "500m", "requests.cpu": "500m", "limits.memory": "1Gi"}
    quotas = f"{bed.path}/resourcequotas"
    bed.api("POST", quotas, {"metadata": {"name": "tight"}, "spec": {"hard": hard}})
    until(lambda: bed.api("GET", f"{quotas}/tight")["status"].get("used"), seconds=180)

    apply(bed, workload("Pod"), choices_of())

    assert bed.pods()[0]["status"]["qosClass"] == "Guaranteed"
    assert bed.node_of("app")


def test_kubectl_apply_takes_the_parts_even_with_a_libcupti_and_takes_them_again(bed, payload):
    bed.only_schedule()
    libraries = payload.libraries | portable.libcupti(platform.machine(), "13")
    text = yaml.safe_dump(workload("Deployment"))
    injected = inject(text, choices_of(replace(payload, libraries=libraries))).text

    first, second = (bed.cluster.run("apply", "--filename=-", stdin=injected) for _ in range(2))

    assert first.count(" created") == injected.count("\nkind: ") > 20
    assert len(re.findall("configmap/.* unchanged", second)) == injected.count("kind: ConfigMap")


@story
def deployment(record, bed, gpu, payload, tmp_path, monkeypatch):
    """A restricted pod, whose image has no programs on its PATH, is injected and captured."""
    bed.restrict()
    own = [{"name": "GPULAB_DELAY", "value": "1h"}]  # so all that is recorded was asked for
    apply(bed, workload("Deployment", python(SERVER, env=own)), choices_of(payload))
    until(bed.pods, seconds=180)
    with monkeypatch.context() as patch:
        patch.setattr(traced_pods, "CUDA_SECONDS", 0)
        record.too_early = refusal("deployment/app", tmp_path)

    (record.pod,) = bed.pods()
    running = bed.kubelet.pod(bed.namespace, record.pod["metadata"]["name"])
    (running.volume(delivery.TRACES_VOLUME) / "go").touch()
    record.summary = capture("deploy/app", "1", out=str(tmp_path / "live"))
    record.folder = tmp_path / "live"
    record.exit_code = running.containers["app"].exit_code


def test_an_injected_pod_runs_only_its_own_image(deployment):
    assert re.findall(r'"image": "(.*?)"', json.dumps(deployment.pod["spec"])) == ["app:1"]


def test_capture_names_a_program_that_has_not_started_cuda(deployment):
    assert "has not started CUDA yet" in deployment.too_early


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


def test_a_claim_gives_all_pods_of_the_newest_run_and_no_others(bed, gpu, payload, tmp_path):
    bed.add_claim("traces")
    for name in ("older", "newest"):
        job = workload("Job", python(BATCH, name), name=name)
        job["spec"] |= {"completions": 2, "parallelism": 2} if name == "newest" else {}
        apply(bed, job, choices_of(payload, claim="traces", settings={}))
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
    bed, gpu, payload, tmp_path, monkeypatch
):
    disk = bed.add_claim("traces", "ReadWriteMany")
    (disk / "go").touch()
    job = workload("Job", python(SERVER))
    job["spec"] |= {"completions": 2, "parallelism": 2}
    apply(bed, job, choices_of(payload, claim="traces"))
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

    request.write_text(others := f"{time.time() * 1000 + 600_000:.0f}\n")
    with pytest.raises(GpulabError, match="Another capture"):
        capture(f"pod/{name}", "1")
    assert request.read_text() == others


def test_capture_repeats_why_a_tracer_gave_up(bed, gpu, payload, tmp_path):
    own = [{"name": "GPULAB_EVERY", "value": "daily"}]
    pod = workload("Pod", python(f"{BATCH}; import time; time.sleep(999)", "k", env=own))
    apply(bed, pod, choices_of(payload))
    bed.pod_in("Running")
    until(lambda: log_of(bed, pod, "app"))

    assert "gave up.\ngpulab tracer: GPULAB_EVERY=daily" in refusal("pod/app", tmp_path)


@pytest.mark.parametrize(
    ("trouble", "explanation"),
    [
        ("no ConfigMaps", "The tracer did not reach pod/app"),
        ("another machine", "(?s)The tracer did not reach pod/app.*--arch arm64"),
        ("a lost part", "(?s)gave up.*one of its ConfigMaps is missing"),
        ("no libcupti", "(?s)The image has no libcupti.*--cupti 12"),
    ],
)
def test_a_failed_delivery_leaves_the_program_running_and_capture_says_why(
    bed, gpu, payload, tmp_path, trouble, explanation
):
    pod = workload("Pod", python(f"{BATCH}; sys.stdout.flush(); import time; time.sleep(999)", "k"))
    choices = choices_of(for_another_machine(payload) if trouble == "another machine" else payload)
    *config_maps, pod = yaml.safe_load_all(inject(yaml.safe_dump(pod), choices).text)
    if trouble == "no libcupti":  # this machine may have one, which a search would find
        bed.kubelet.images["app:1"] |= {"GPULAB_CUPTI": "/nowhere/libcupti.so.13"}
    arriving = {"no ConfigMaps": [], "a lost part": config_maps[:-1]}.get(trouble, config_maps)
    bed.cluster.create_all([*arriving, pod])
    bed.pod_in("Running")
    until(lambda: log_of(bed, pod, "app").endswith("done\n"))

    with pytest.raises(GpulabError, match=explanation):
        capture("pod/app", "1", out=str(tmp_path / "out"))
    assert bed.kubelet.container(bed.namespace, "app", "app").exit_code is None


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
    bed.cluster.run("apply", "--filename=-", stdin=inject(text, choices_of()).text)

    assert bed.cluster.get("cronjob", "mnist")["spec"]["suspend"] is True
    assert "still suspended?" in refusal("pvc/mnist-traces", tmp_path)
    files = bed.api("GET", f"{bed.path}/configmaps/gpulab-workloads")["data"]
    assert {"mnist.py", "training.py", "harness.py", "checkpoints.py"} <= files.keys()
