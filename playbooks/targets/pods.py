"""A pod as the host of a session: made for it, found again after a break, and removed."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpulab.errors import GpulabError, HostUnreachable
from gpulab.hosts.agent import Agent
from gpulab.hosts.pod import PodHost, loss_of
from gpulab.kube import delivery, gpu_pod
from gpulab.kube.kubectl import Cluster, Object
from gpulab.kube.waiting import await_running
from gpulab.progress import if_interrupted, stage, warn
from gpulab.project import read_sources
from gpulab.remote.machine import live_mig
from gpulab.session.manifest import Manifest, Plan, Pod
from playbooks.targets import clusters, host_checks
from playbooks.targets.clusters import Place, StackLab
from playbooks.targets.setup_steps import Machine, steps_for
from playbooks.targets.target import NSIGHT, InPod, Target, facts_of

SESSION = "gpulab/session"
IDLE_SECONDS = 900
SET_UP_SECONDS = 3600
USUAL_PASSES = 4
OWN_FOLDERS = ("GPULAB_HOME", "TMPDIR")


@contextmanager
def connect(lab: StackLab | None, plan: Plan | None, like: Manifest | None) -> Iterator[Target]:
    """Make or find the session's pod. One that only lost its connection stays, with its pass."""
    lab_pools = tuple(pool.name for pool in lab[1].pools) if lab else ()
    plan = plan or _plan_like(like, lab_pools)
    plan.pod = pod = plan.pod or Pod()
    cluster = clusters.cluster_of(lab, pod.context, pod.namespace)
    place = clusters.place(cluster, lab, pod, plan.device)
    pod.pool = place.offer.pool  # a session that goes on does so in the same place
    if not lab:
        pod.context, pod.namespace = cluster.context, cluster.namespace
    place.announce(pod.gpus)
    if place.offer.is_shared:
        warn("Other pods may share this GPU, and their turns would count in your times.")

    ours, idle = f"{SESSION}={plan.id}", f"after {IDLE_SECONDS // 60} idle minutes"
    with (
        if_interrupted(lambda: clusters.bill_of(lab)),
        cluster.temporary("pods", ours, idle, outlasts_a_break=True),
    ):
        with stage("Starting the pod") as show:
            name = _find(cluster, ours) or _create(place, plan, pod)
            _require_alive(cluster, await_running(cluster, name, show))
        host = PodHost(cluster.name, cluster, name, gpu_pod.CONTAINER, launcher=gpu_pod.WITH_DRIVER)
        yield _set_up(_reach(host, InPod(lab_pools, lab=place.record)), plan, place)


def manifest(name: str, plan: Plan, pod: Pod, place: Place) -> Object:
    (source,) = read_sources("gpulab/remote/pod", "profiling_pod.py").values()
    command = ["python3", "-c", source, str(IDLE_SECONDS)]
    # The image's /tmp may be closed to this user, or not executable.
    spec = gpu_pod.spec(pod, place.offer, command, dict.fromkeys(OWN_FOLDERS, gpu_pod.HOME))

    passes = (len(plan.passes) or USUAL_PASSES) + plan.repeats - 1
    longest = min(SET_UP_SECONDS + passes * plan.timeout_seconds, 2**31 - 1)
    spec["activeDeadlineSeconds"] = place.lab.run_limit_seconds if place.lab else longest
    spec["terminationGracePeriodSeconds"] = 5
    about = gpu_pod.metadata(delivery.labels("profile") | {SESSION: plan.id})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **about}, "spec": spec}


def _plan_like(like: Manifest | None, lab_pools: tuple[str, ...]) -> Plan:
    if not like:
        raise GpulabError(
            "The selected stack is a GKE lab, which has no machine of its own for this task.",
            "There, use profile, submit, capture or audit. For a machine, add --host, or select "
            "a stack with a VM: pulumi stack select NAME.",
        )
    pod = like.plan.pod if like.plan and like.plan.pod else Pod()
    return Plan(pod=pod.for_lab(lab_pools), passes=["baseline"], timeout_seconds=SET_UP_SECONDS)


def _find(cluster: Cluster, labels: str) -> str | None:
    """Return the name of the session's pod if it lives, and delete those that do not."""
    for pod in cluster.items("pods", labels):
        name = str(pod["metadata"]["name"])
        if not loss_of(pod, gpu_pod.CONTAINER):
            return name
        cluster.delete("pod", name)
    return None


def _create(place: Place, plan: Plan, pod: Pod) -> str:
    cluster, name = place.cluster, f"gpulab-profile-{secrets.token_hex(4)}"
    wanted = manifest(name, plan, pod, place)
    if gpu_pod.needs_confining(cluster, wanted["spec"]):
        wanted["spec"] = gpu_pod.confined(wanted["spec"])
    made = cluster.create(wanted)
    place.wake_for(made)
    return name


def _require_alive(cluster: Cluster, pod: Object) -> None:
    name, loss = pod["metadata"]["name"], loss_of(pod, gpu_pod.CONTAINER)
    if not loss:
        return
    statuses = pod["status"].get("containerStatuses", [])
    ended = next((each["state"].get("terminated") for each in statuses), None) or {}
    if ended.get("exitCode") in (126, 127, 128):  # a program was not found, or did not start
        raise GpulabError(
            f"The image {pod['spec']['containers'][0]['image']} cannot run gpulab's agent.",
            "Use an image with sh and python3, 3.9 or newer, on its PATH.",
            ended.get("message") or cluster.logs(name, gpu_pod.CONTAINER),
        )
    cause = f"Pod {name} {loss} as it started."
    raise HostUnreachable(cause, "Run this again.", pod["status"].get("message", ""))


def _reach(host: PodHost, in_pod: InPod) -> Target:
    agent = Agent(host)
    facts = facts_of(agent)
    if not facts.gpus:
        raise GpulabError(
            f"Pod {host.pod} was given a GPU, and cannot use it.",
            "Check the node's driver. Outside GKE, NVIDIA's must be the default container runtime.",
            facts.gpu_problem or "nvidia-smi is not in the pod",
        )
    return Target(agent, facts, None, in_pod)


def _set_up(target: Target, plan: Plan, place: Place) -> Target:
    """Install Nsight in the pod, without asking, since the container is thrown away."""
    assert target.pod
    if place.offer.slice and not plan.device:  # so that the session knows of the slice
        gpus = target.agent.call(live_mig.devices)
        seen = [part["profile"] for gpu in gpus for part in gpu["slices"]]
        plan.device = place.offer.slice if place.offer.slice in seen else None
    wanted = [name for name in NSIGHT if name in (plan.passes or NSIGHT)]
    if not wanted:
        return target
    machine = Machine(target)
    needless = {*host_checks.best_programs(machine), *(["ncu"] if machine.counters_closed else [])}
    why_missing = {name: _install(machine, name) for name in wanted if name not in needless}
    return replace(target, pod=replace(target.pod, why_missing=why_missing))


def _install(machine: Machine, tool: str) -> str:
    """Try to install a tool, and return the reason to give if it is still missing."""
    step = next((step for step in steps_for(machine, None) if step.name == tool), None)
    if not step:
        return f"the image lacks it, and no release suits driver {machine.driver}"
    if step.obstacle(machine) or machine.survey.become_root is None:
        return "the image lacks it, and gpulab can install it only as root on Ubuntu 22.04 or 24.04"
    try:
        with stage(step.title) as show:
            step.apply(machine, show)
    except HostUnreachable:
        raise
    except GpulabError as error:
        warn(str(error))
    return "the image lacks it, and it could not be installed"
