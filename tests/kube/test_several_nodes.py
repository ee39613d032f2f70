"""A job of several nodes, under the real scheduler, Job controller and torchrun."""

import shutil

import pytest

from gpulab import open_session
from gpulab.errors import GpulabError
from gpulab.kube import gpu_pod, jobs, training_job, waiting
from gpulab.kube.gpu_offers import Offer
from gpulab.session.manifest import Pod, Workload
from playbooks import submit
from playbooks.targets import clusters
from tests.support import gpu_pods
from tests.support.gpu_pods import left_in, meanwhile, run_job
from tests.support.kube import GKE, GPU, GPU_TAINT
from tests.support.machine import until
from tests.support.sessions import column
from tests.support.stories import story

pytestmark = pytest.mark.linux

POOL = "empty"
ONE_RANK_CRASHES = """
import os, time
if os.environ["RANK"] == "1":
    raise ValueError("the batch is empty")
time.sleep(600)
"""


@pytest.fixture
def disks(bed, plain_build, tmp_path, monkeypatch):
    """The folders of a job's two claims, on a lab whose pool has one node so far."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(clusters, "selected_cluster", lambda: gpu_pods.lab_of(bed))
    gpu_pods.suit_jobs_to_the_bed(monkeypatch)
    gpu_pods.provide_torch(bed, plain_build, tmp_path)
    add_node(bed, "first")
    return [bed.add_disk(claim) for claim in ("job-0", "job-1")]


def add_node(bed, name):
    """As the autoscaler would."""
    bed.plane.add_node(name, {"nodepool": POOL}, {GPU: 2}, [GPU_TAINT])


def pod_of(bed, node):
    def is_wanted(pod):
        is_of_node = pod["metadata"]["labels"].get(training_job.NODE_LABEL) == str(node)
        return is_of_node and pod["status"]["phase"] == "Running"

    return until(lambda: next(filter(is_wanted, bed.pods()), None), seconds=180)


def log_of(bed, pod):
    return bed.kubelet.pods[pod["metadata"]["uid"]].containers[gpu_pod.CONTAINER].log.read_text()


def unschedulable(bed):
    """The pods for which the autoscaler adds a node."""
    return [
        pod
        for pod in bed.pods()
        if any(
            each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", [])
        )
    ]


def preempt(bed, pod, grace_seconds):
    """Take a pod's node away, and add another once its successor asks for one."""
    node = pod["spec"]["nodeName"]
    bed.api("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})
    if not grace_seconds:
        bed.kubelet.pods[pod["metadata"]["uid"]].vanish()
    bed.evict(pod["metadata"]["name"])
    until(lambda: unschedulable(bed), seconds=180)
    bed.api("DELETE", f"/api/v1/nodes/{node}")
    add_node(bed, f"after-{node}")


@story
def training(record, bed, disks, tmp_path, capsys):
    """A job of two nodes starts on one, and then loses each: with notice, and without."""
    record.folder, record.disks = tmp_path / "out", disks
    hold = tmp_path / "hold"
    hold.mkdir()
    env = {"MNIST_MIRROR": tmp_path.as_uri(), "HOLD": str(hold)}
    workload = Workload(model="mnist", options={"batch": "2"}, env=env)

    job = meanwhile(lambda: run_job(workload, "2", steps="6", pool=POOL))

    def await_training():
        until(lambda: job.done() or len([*hold.iterdir()]) == 2, seconds=300)
        assert not job.done(), job.result()
        shutil.rmtree(hold)

    early = bed.pod_in("Running")
    until(lambda: "waiting for node" in log_of(bed, early))
    (record.late_pod,) = until(lambda: unschedulable(bed))
    (service,) = bed.cluster.items("services")
    selector = ",".join(map("=".join, service["spec"]["selector"].items()))
    record.pods_of_service = bed.cluster.items("pods", selector)
    add_node(bed, "second")

    await_training()
    hold.mkdir()
    preempt(bed, pod_of(bed, 0), grace_seconds=30)
    await_training()
    preempt(bed, pod_of(bed, 1), grace_seconds=0)
    record.summary = job.result()
    record.said = capsys.readouterr().err
    until(lambda: left_in(bed) == {"job-0"})


def test_a_part_that_has_no_node_yet_is_explained(training):
    obstacle, _ = waiting.diagnose(training.late_pod | {"kind": "Pod"}, [])
    assert "needs another node" in obstacle.cause


def test_the_service_leads_to_the_first_node_alone(training):
    (leader,) = training.pods_of_service
    assert leader["metadata"]["labels"][training_job.NODE_LABEL] == "0"


def test_a_job_goes_on_from_its_checkpoint_after_losing_each_node(training):
    # The first loss saved two steps. The last attempt took the other four, on both ranks.
    summary = training.summary
    assert (summary["workload"], summary["kernels"]["count"]) == ("mnist (synthetic data)", 8)
    assert (training.disks[0] / "checkpoints/checkpoint.pt").exists()
    assert "The job lost a pod, and has started again." in training.said


def test_a_jobs_session_has_every_rank_and_the_pools_price(training):
    session = open_session(training.folder)
    ranks = "SELECT DISTINCT rank FROM kernels JOIN processes USING (process) ORDER BY 1"
    assert column(session, ranks) == [0, 1]
    assert session.manifest.lab["hourly_price_usd"] == 0.85


def test_a_crash_on_one_node_fails_every_node_s_job_at_the_first_attempt(
    bed, disks, payload, tmp_path
):
    add_node(bed, "second")
    (tmp_path / "train.py").write_text(ONE_RANK_CRASHES)
    workload = Workload(command=f"{tmp_path}/train.py")
    record = training_job.Record(workload=workload, pod=Pod(), nodes=2, seconds=3600)
    offer = Offer(selector={f"{GKE}nodepool": POOL})
    wanted = training_job.Training("job", record, [workload.command], offer, payload)
    jobs.create(bed.cluster, wanted, {})

    def outcomes():
        found = bed.api("GET", f"/apis/batch/v1/namespaces/{bed.namespace}/jobs")["items"]
        return all(map(training_job.outcome, found)) and [
            training_job.outcome(job)[0] for job in found
        ]

    assert until(outcomes, seconds=300) == [False, False]  # with nobody following it
    assert [log_of(bed, pod).count("the training starts") for pod in bed.pods()] == [1, 1]
    with pytest.raises(GpulabError, match=r"(?s)exit code 1 .*Node 1:.*the batch is empty") as end:
        run_job(None)
    assert "ChildFailedError" not in end.value.evidence
    until(lambda: left_in(bed) == {"job-0", "job-1"})


def test_a_job_whose_other_node_never_comes_frees_the_one_that_it_has(bed, disks, monkeypatch):
    monkeypatch.setattr(training_job, "PATIENCE_SECONDS", 0)

    with pytest.raises(GpulabError, match=r"node \d did not come"):
        run_job(Workload(command="train.py"), "2", pool=POOL)

    until(lambda: left_in(bed) == {"job-0", "job-1"})


def test_a_job_s_parts_all_have_its_deadline_and_go_with_it(bed, disks, monkeypatch):
    bed.only_schedule()
    monkeypatch.setattr(submit, "_see_through", lambda *_: None)
    run_job(Workload(command="train.py"), "2", pool=POOL)

    made = bed.cluster.items(training_job.JOB)
    assert [job["spec"]["activeDeadlineSeconds"] for job in made] == [7200, 7200]
    bed.cluster.delete(training_job.JOB, "job")
    until(lambda: left_in(bed) == {"job-0", "job-1"})
