"""`profile` in a pod, against a real control plane."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.errors import GpulabError, HostUnreachable
from gpulab.hosts.agent import Agent
from gpulab.hosts.trace_files import output_of
from gpulab.kube import waiting
from gpulab.kube.kubectl import Cluster
from gpulab.remote.machine.facts import gather
from gpulab.remote.provision import apt, tracer_build
from gpulab.remote.workspace import dependencies
from gpulab.report.repeat import command_to_repeat
from gpulab.session.manifest import Plan, Pod, Workload
from playbooks import flags, profile
from playbooks.targets import clusters, connect, pods, prepare
from playbooks.trials import rerun
from tests.support import gpu_pods
from tests.support.gpu_pods import left_in, meanwhile
from tests.support.kube import CONTEXT, GPU, GPU_TAINT, NODES
from tests.support.machine import until
from tests.support.pod_fixtures import TOKEN, evict_when_stalled
from tests.support.projects import write
from tests.support.sessions import INVOKE
from tests.support.stories import story

pytestmark = pytest.mark.linux


@pytest.mark.parametrize("is_lab", [False, True], ids=["context", "lab"])
def test_the_scheduler_puts_each_pod_on_its_kind_of_gpu_and_nowhere_else(bed, is_lab):
    bed.only_schedule()
    bed.plane.add_node("a-team", {}, {GPU: 8}, [GPU_TAINT, {"key": "team", "effect": "NoSchedule"}])
    lab = gpu_pods.lab_of(bed) if is_lab else None
    cluster = clusters.cluster_of(lab, None, None)
    cases = [
        (Pod(gpus=2), None, "l4", {GPU: "2"}),
        (Pod(pool="T4-Spot"), None, "t4-spot", {GPU: "1"}),
        (Pod(), "1g.5gb", "a100-mig", {GPU: "1"}),
        (Pod(), "3g.20gb", "a100-mixed", {"nvidia.com/mig-3g.20gb": "1"}),
        (Pod(pool="a100-mixed"), "1g.5gb", "a100-mixed", {"nvidia.com/mig-1g.5gb": "1"}),
        (Pod(pool="l4-shared"), None, "l4-shared", {GPU: "1"}),
        (Pod(pool="l4"), None, None, {GPU: "1"}),  # it is full by now, and others are not
        (Pod(pool="empty"), None, None, {GPU: "1"}),
        *([] if is_lab else [(Pod(pool="a-team"), None, "a-team", {GPU: "1"})]),
    ]
    made = []
    for number, (pod, device, node, limits) in enumerate(cases):
        place = clusters.place(cluster, lab, pod, device)
        made.append(pods.manifest(f"p{number}", Plan(timeout_seconds=60), pod, place))
        bed.api("POST", f"{bed.path}/pods?fieldValidation=Strict", made[-1])
        assert bed.node_of(f"p{number}") == node, pod
        assert made[-1]["spec"]["containers"][0]["resources"]["limits"] == limits
    assert made[0]["spec"]["activeDeadlineSeconds"] == (7200 if is_lab else 3600 + 4 * 60)

    for name, cause in [("p6", "no node has such a GPU free"), ("p7", "no node fits")]:
        obstacle, _ = waiting.diagnose(bed.cluster.get("pod", name), [])
        assert obstacle.cause.startswith(cause)
    bed.plane.add_node("empty", *NODES["t4-spot"])  # as the autoscaler would
    until(lambda: bed.node_of("p7") == "empty")
    with pytest.raises(GpulabError, match="Pool l4-shared cannot give a pod 2 x GPU"):
        clusters.place(cluster, lab, Pod(pool="l4-shared", gpus=2))


@story
def evicted(record, bed, data_claim, gke_lab):
    """`profile` on a lab with closed counters and no nsys. Its trace pass is evicted once."""
    record.claim, record.clusters_token = data_claim, bed.api.token
    bed.api("POST", f"{bed.path}/serviceaccounts", {"metadata": {"name": "trainer"}})
    workload = Workload(command="python3 /data/train.py /data", env={"STALL_AT": "2"})
    workload.secrets = ["TOKEN"]
    Path("driver/nvidia").mkdir(parents=True)
    Path("driver/nvidia/params").write_text("RmProfilingAdminOnly: 1\n")
    bed.kubelet.mounts["/proc/driver"] = Path("driver").absolute()
    plan = flags.plan(None, None, None)
    plan.pod = Pod(service_account="trainer", pull_secrets=["registry"], volumes=["data:/data"])

    eviction = meanwhile(lambda: evict_when_stalled(bed, data_claim))
    record.summary = profile.profile(workload, plan, "out")
    record.pod, record.left = eviction.result(), left_in(bed)
    record.manifest = manifest = open_session("out").manifest

    # As replay, sweep --advice and compare --rounds begin.
    with pytest.raises(KeyboardInterrupt) as pressed, connect.connect(None, like=manifest) as like:
        record.fitted_pod = rerun.fit(manifest, like, None).plan.pod
        raise KeyboardInterrupt
    record.ctrl_c_notes = pressed.value.__notes__
    with pytest.raises(GpulabError) as refused, connect.connect(None):
        pass
    record.without_a_plan = str(refused.value)


class TestProfile:
    def test_it_survives_an_eviction_and_repeats_only_the_pass_that_was_lost(self, evicted):
        assert evicted.summary["kernels"] == {"count": 4, "total_ns": 4_000_000}
        assert evicted.summary["steps"]["timed_by"] == "baseline"
        assert (evicted.claim / "runs").read_text() == f"{len(TOKEN)}\n" * 3

    def test_its_pod_has_the_account_and_pull_secret_that_were_asked_for(self, evicted):
        spec = evicted.pod["spec"]
        assert (spec["serviceAccountName"], spec["nodeName"]) == ("trainer", "l4")
        assert spec["imagePullSecrets"] == [{"name": "registry"}]

    def test_no_secret_is_in_the_pod_or_the_manifest(self, evicted):
        assert TOKEN not in json.dumps(evicted.pod)
        assert evicted.clusters_token not in evicted.manifest.model_dump_json()

    def test_it_uses_the_tracer_that_this_machine_built(self, evicted):
        assert evicted.manifest.tracer["library"].startswith("/gpulab/home/files/tracer-")
        assert "conda" in evicted.manifest.tracer["compiler"]

    def test_its_pod_needs_no_other_image(self, evicted):
        assert "initContainers" not in evicted.pod["spec"]

    def test_passes_that_the_pod_cannot_run_are_left_out_with_their_reasons(self, evicted):
        assert "the image lacks it" in evicted.manifest.left_out["nsys"]
        assert "Add --sys-admin" in evicted.manifest.left_out["ncu"]

    def test_the_session_records_its_volume_pool_and_price(self, evicted):
        lab = evicted.manifest.lab
        assert "--volume data:/data --pool l4" in command_to_repeat(evicted.manifest)
        assert {"pool": "l4", "gpu": "l4", "hourly_price_usd": 0.85}.items() < lab.items()

    def test_temporary_files_stay_out_of_a_tmp_that_may_bar_programs(self, evicted):
        assert (evicted.claim / "temporary").read_text().startswith("/gpulab/home")

    def test_it_leaves_nothing_in_the_cluster(self, evicted):
        assert evicted.left == {"data"}

    def test_running_it_again_takes_the_same_kind_of_pod(self, evicted):
        assert evicted.fitted_pod == evicted.manifest.plan.pod

    def test_ctrl_c_says_that_the_pod_is_deleted_and_the_lab_bills(self, evicted):
        deleted, bill = evicted.ctrl_c_notes
        assert deleted == "Its pod is deleted."
        assert bill.startswith("Lab dev bills until `invoke down`: about $100")


def test_a_task_that_needs_a_machine_is_refused_on_a_cluster(evicted):
    assert "no machine of its own" in evicted.without_a_plan


def test_a_second_ctrl_c_says_how_to_delete_the_pod_and_its_node_is_not_held(
    bed, data_claim, gke_lab, monkeypatch
):
    def press(*_):
        raise KeyboardInterrupt

    bed.only_schedule()
    monkeypatch.setattr(pods, "await_running", press)
    monkeypatch.setattr(Cluster, "delete_labelled", press)
    with pytest.raises(KeyboardInterrupt) as pressed:
        start(Pod(pool="a100-mixed"))
    assert any(name.startswith("gpulab-wake-") for name in left_in(bed))

    command = shlex.split(pressed.value.__notes__[0].partition("or with: ")[2])
    subprocess.run([*command, "--force"], check=True)  # no kubelet will report its end
    until(lambda: left_in(bed) == {"data"})


def test_ctrl_c_removes_the_pod_even_in_a_restricted_namespace(bed, data_claim):
    bed.restrict()
    argv = [*INVOKE, "profile", "--context", CONTEXT, "--volume", "data:/data", "--passes=baseline"]
    argv += ["--command", "python3 /data/train.py /data", "--env", "STALL_AT=1"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, process_group=0) as run:
        until(lambda: (data_claim / "stalled").exists() or run.poll() is not None, seconds=180)
        assert run.poll() is None, run.stderr.read()
        os.killpg(run.pid, signal.SIGINT)
        said = run.stderr.read()
    assert run.returncode == 130, said
    assert "runs as user 65532" in said
    assert "Its pod is deleted." in said
    assert left_in(bed) == {"data"}

    with pytest.raises(GpulabError, match="Leave out --sys-admin"):
        start(Pod(context=CONTEXT, is_admin=True))


def start(pod):
    with connect.connect(None, plan=Plan(timeout_seconds=60, pod=pod, passes=["trace"])) as target:
        return target


def test_a_pod_that_cannot_serve_is_explained_and_removed(bed, data_claim, monkeypatch):
    impatient = [waiting.Obstacle(o.sign, o.cause, o.next_step, 0) for o in waiting.OBSTACLES[:3]]
    monkeypatch.setattr(waiting, "OBSTACLES", impatient)
    shell = Path("only-sh").absolute()
    shell.mkdir()
    (shell / "sh").symlink_to("/bin/sh")
    bed.kubelet.images |= {"private": None, "no-python": {"PATH": str(shell)}}
    for fields, complaint in [
        ({"image": "private"}, "(?s)image cannot be pulled.*--pull-secret"),
        ({"image": "no-python"}, "cannot run gpulab's agent"),
        ({"image": "no-driver"}, "was given a GPU, and cannot use it"),
        ({"volumes": ["typo:/data"]}, '(?s)claim does not exist.*"typo"'),
        ({"service_account": "typo"}, 'serviceaccount "typo" not found'),
    ]:
        with pytest.raises(GpulabError, match=complaint):
            start(Pod(context=CONTEXT, pool="a100-mig", **fields))
    assert left_in(bed) == {"data"}


def test_a_pod_gets_a_libcupti_beside_the_tracer(bed, data_claim):
    plan = Plan(timeout_seconds=60, pod=Pod(context=CONTEXT), passes=["trace"])
    with connect.connect(None, plan=plan) as target:
        folder = Path(prepare.build_tracer(target)["library"]).parent

        assert {"libgpulab.so", "libcupti.so.13"} <= {
            *output_of(target.agent.host, "ls", str(folder))
        }


def test_the_pod_builds_the_tracer_if_this_machine_cannot(bed, data_claim, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    real_call = Agent.follow

    def call(agent, show, verb, *rest, **options):
        """The compiler has tests of its own."""
        if verb is tracer_build.build:
            return {"library": f"built in {agent.host.pod}"}
        return real_call(agent, show, verb, *rest, **options)

    monkeypatch.setattr(Agent, "follow", call)
    plan = Plan(timeout_seconds=60, pod=Pod(context=CONTEXT), passes=["trace"])
    with connect.connect(None, plan=plan) as target:
        assert prepare.build_tracer(target)["library"] == f"built in {target.agent.host.pod}"
        target.facts.has_compiler = False
        with pytest.raises(GpulabError, match="no-such-compiler"):
            prepare.build_tracer(target)
    assert "So the tracer is built in the pod" in " ".join(capsys.readouterr().err.split())


def test_a_pod_that_is_left_alone_ends_itself(bed, data_claim, monkeypatch):
    monkeypatch.setattr(pods, "IDLE_SECONDS", 0.1)
    place = clusters.place(bed.cluster, None, Pod())
    bed.cluster.create(pods.manifest("p", Plan(timeout_seconds=60), Pod(is_admin=True), place))
    (container,) = bed.pod_in("Succeeded")["spec"]["containers"]
    assert container["securityContext"]["capabilities"] == {"add": ["SYS_ADMIN"]}


def test_a_pod_is_found_again_after_a_break_and_its_own_torch_serves(
    bed, data_claim, plain_build, tmp_path
):
    gpu_pods.provide_torch(bed, plain_build, tmp_path)
    plan = Plan(timeout_seconds=60, pod=Pod(context=CONTEXT), passes=["trace"])
    with pytest.raises(HostUnreachable), connect.connect(None, plan=plan) as first:
        raise HostUnreachable("The network failed.", "")
    with connect.connect(None, plan=plan) as target:
        assert target.agent.host.pod == first.agent.host.pod
        assert prepare.python_for(target, Workload(model="mnist")) == f"{tmp_path}/image/python3"


def test_what_a_pods_image_lacks_is_installed_before_its_requirements(bed, data_claim, monkeypatch):
    real_call, calls = Agent.follow, []

    def call(agent, show, verb, *rest, **options):
        """The image is PyTorch's, whose Python has no venv. The real apt must not run here."""
        calls.append(options["names"] if verb is apt.install else verb)
        answer = None if verb is apt.install else real_call(agent, show, verb, *rest, **options)
        is_bare = verb is gather and not any(isinstance(each, list) for each in calls)
        return answer | {"has_venv": False, "has_python_headers": False} if is_bare else answer

    monkeypatch.setattr(Agent, "follow", call)
    workload = flags.workload(None, "true")
    flags.add_project(
        workload, str(write(Path("mine"), {"requirements.txt": ""})), None, (), (), ()
    )
    plan = Plan(pod=Pod(context=CONTEXT), passes=["baseline"], timeout_seconds=60)

    profile.profile(workload, plan, "out")

    assert calls.index(["python3-venv", "python3-dev"]) < calls.index(dependencies.install)
