"""invoke submit, against a real control plane."""

import json
import signal

import pytest
import requests

from gpulab import open_session
from gpulab.errors import GpulabError
from gpulab.kube import gpu_offers, training_job
from gpulab.kube.gpu_offers import Offer
from gpulab.lab.stack_outputs import GkeLab, Pool
from gpulab.report.repeat import command_to_repeat
from gpulab.session.manifest import Pod, Workload
from playbooks import flags, submit
from playbooks.staging import training_script
from playbooks.targets import clusters
from tests.support import gpu_pods
from tests.support.gpu_pods import left_in, meanwhile, run_job
from tests.support.kube import CONTEXT
from tests.support.machine import until
from tests.support.pod_fixtures import TOKEN, evict_when_stalled
from tests.support.stories import story


@story
def job(record, bed, data_claim, tmp_path):
    """A job with two secrets is scraped, evicted once, finished and removed."""
    gpu_pods.provide_torchrun(bed, tmp_path)
    checkpoints = bed.add_disk("job-0") / "checkpoints"
    command = "python /data/train.py /checkpoints '$(HOME) $$ it'\\''s' --password typed-in"
    workload = Workload(command=command, env={"STALL_AT": "1"}, secrets=["TOKEN"])

    def scrape_and_evict():
        until((checkpoints / "stalled").exists, seconds=180)
        record.metrics = requests.get(f"http://127.0.0.1:{training_job.METRICS_PORT}/metrics").text
        with pytest.raises(GpulabError) as refused:
            run_job(Workload(command="other.py"))
        record.namesake = str(refused.value)
        record.object = bed.cluster.get(training_job.JOB, "job")
        record.pod = evict_when_stalled(bed, checkpoints)

    eviction = meanwhile(scrape_and_evict)
    record.summary = run_job(workload, volumes=["data:/data"], pool="t4-spot")
    eviction.result()
    record.runs = (checkpoints / "runs").read_text()
    record.manifest = open_session("out").manifest

    until(lambda: left_in(bed) == {"data", "job-0"})
    record.removal = submit.remove("job", CONTEXT, None, False)
    with pytest.raises(GpulabError) as refused:
        submit.remove("other", CONTEXT, None, False)
    record.removal_of_another = str(refused.value)


@pytest.mark.linux
class TestAJob:
    def test_it_exports_its_samples(self, job):
        assert "\ngpulab_training_samples_total 128\n" in job.metrics

    def test_another_of_its_name_is_refused(self, job):
        assert "with other settings" in job.namesake

    def test_its_secrets_are_not_in_its_object(self, job):
        assert TOKEN not in json.dumps(job.object) and "typed-in" not in json.dumps(job.object)

    def test_it_has_a_deadline_and_runs_on_its_pool(self, job):
        assert job.object["spec"]["activeDeadlineSeconds"] == 4 * 3600
        assert job.pod["spec"]["nodeName"] == "t4-spot"

    def test_it_resumes_after_an_eviction_with_its_arguments_as_typed(self, job):
        assert job.runs == f"$(HOME) $$ it's --password typed-in {len(TOKEN)}\n" * 2

    def test_its_session_is_of_the_last_attempt_and_can_be_repeated(self, job):
        assert job.summary["kernels"]["count"] == 4
        assert command_to_repeat(job.manifest).startswith("invoke submit --command")

    def test_remove_takes_the_claim_that_it_left(self, job):
        assert job.removal == {"removed": ["persistentvolumeclaim/job-0"]}

    def test_removing_one_that_does_not_exist_is_refused(self, job):
        assert "has nothing of a job other" in job.removal_of_another


@pytest.mark.linux
def test_a_job_goes_on_after_ctrl_c_and_if_it_fails_is_not_retried_and_shows_its_log(
    bed, data_claim, gke_lab, tmp_path, monkeypatch
):
    gpu_pods.provide_torchrun(bed, tmp_path)
    bed.add_disk("job-0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as pressed:
        patch.setattr(submit, "follow", lambda *_: signal.raise_signal(signal.SIGINT))
        run_job(Workload(command="/missing.py"))
    left, bill = pressed.value.__notes__
    again = f"invoke submit --name=job --namespace={bed.namespace}"
    assert left.startswith("Job job goes on. Its GPUs bill until it ends, at most 2h after")
    assert left.endswith(f"Follow it: {again}\n  Remove it: {again} --remove")
    assert "`invoke down`" in bill

    with pytest.raises(GpulabError, match=r"(?s)exit code 1 matching FailJob.*/missing\.py"):
        run_job(None)


@pytest.mark.linux
def test_the_manifests_of_a_dry_run_pass_strict_validation(bed, data_claim, payload, capsys):
    workload = flags.workload("mnist", None, settings=["dtype=bf16"])
    workload.env = {"FAST": "on", "MODE": "010", "LINES": "a\n  b: #c\n"}
    submit.print_result(run_job(workload, "2", dry_run=True))
    printed = capsys.readouterr().out
    strictly = ["--dry-run=server", "--validate=strict", "--filename=-"]
    accepted = bed.cluster.run("create", *strictly, "--output=json", stdin=printed)
    assert all(json.dumps(value) in accepted for value in (*workload.env.values(), "--dtype=bf16"))
    assert "GPULAB_EVERY" not in accepted.partition("batch/v1")[2]  # it is too short for windows
    assert left_in(bed) == {"data"}

    bed.restrict()
    record = training_job.Record(workload=workload, pod=Pod(), nodes=2, seconds=60)
    wanted = training_job.Training("job", record, ["x.py"], Offer(), payload, is_confined=True)
    assert not bed.validate(*wanted.jobs(), *wanted.services(), wanted.secret({"A": "b"}))


@pytest.mark.parametrize(
    ("workload", "name", "complaint"),
    [
        (Workload(model="flan-t5"), None, "does not train"),
        (Workload(model="mnist", options={"ranks": "2"}), None, "--gpus and --nodes"),
        (Workload(model="mnist"), "My Job", "--name cannot be"),
        (Workload(command="torchrun train.py"), None, "under torchrun itself"),
        (Workload(command="cd /app && python train.py"), None, "No shell"),
        (Workload(command="bash run.sh"), None, "No shell"),
        (Workload(command="--nnodes=9 train.py"), None, "does not begin with a script"),
        (Workload(command="python -c pass"), None, "does not begin with a script"),
        (Workload(command="train.py 'open"), None, "cannot be split"),
    ],
)
def test_submit_refuses_before_it_looks_for_a_cluster(workload, name, complaint):
    with pytest.raises(GpulabError, match=complaint):
        submit.submit(workload, None, None, "1", name, None, False, None)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("/usr/bin/python3 -u train.py --log x", ["--", "train.py", "--log", "x"]),
        ("python -m app.train --n 2", ["--module", "--", "app.train", "--n", "2"]),
    ],
)
def test_torchrun_takes_none_of_the_script_s_flags_for_its_own(command, arguments):
    assert training_script.arguments(Workload(command=command), None) == arguments


def test_a_job_on_a_lab_gets_disks_and_nodes_that_its_pool_can_have(monkeypatch):
    usual = {"gpu_count": 8, "machine_type": "m", "zone": "z", "spot": True, "max_nodes": 4}
    shapes = {"l4": gpu_offers.GPU, "h200": gpu_offers.GPU, "h100": f"{gpu_offers.MIG}3g.40gb"}
    known = [
        Pool(name=gpu, gpu=gpu, resources={resource: 8}, hourly_price_usd=1, **usual)
        for gpu, resource in shapes.items()
    ]
    about = {"project": "p", "zone": "z", "cluster": "c", "kubeconfig": "unused"}
    lab = GkeLab(pools=known, run_limit_seconds=60, idle_monthly_usd=1, **about)
    monkeypatch.setattr(clusters, "selected_cluster", lambda: ("dev", lab))

    def classes(pool):
        job = submit.submit(
            Workload(model="mnist"), Pod(pool=pool), None, "2", "j", None, True, None
        )
        return [claim["spec"].get("storageClassName") for claim in job["manifests"][:2]]

    assert (classes("l4"), classes("h200")) == ([None] * 2, ["hyperdisk-balanced"] * 2)
    with pytest.raises(GpulabError, match="cannot give a pod 1 x GPU on each of 2 nodes"):
        classes("h100")
