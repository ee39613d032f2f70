"""What `down` asks before it destroys a GKE lab, and what it tidies and reports around that."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpulab.errors import GpulabError
from gpulab.kube.delivery import TRACES_VOLUME
from gpulab.kube.training_job import JOB_LABEL
from gpulab.lab import load_balancers, volumes
from gpulab.lab.gke import ClusterApi, name_of
from gpulab.lab.stack import Stack
from gpulab.lab.stack_outputs import GkeLab
from gpulab.lab.volumes import Volume
from gpulab.progress import confirm, if_interrupted, stage, warn
from playbooks.labs.gke_up import STILL_BILLS

QUESTION = "Destroy the lab anyway?"


def cluster_of(stack: Stack) -> str | None:
    """Return the name of a stack's cluster, even if a destroy has got past it and then failed."""
    with suppress(GpulabError):
        if not stack.cluster_name() and isinstance(lab := stack.any_lab(), GkeLab):
            return lab.cluster
    return stack.cluster_name()


@contextmanager
def tidying(stack: Stack, name: str, yes: bool) -> Iterator[list[str]]:
    """Wrap a destroy. The list that it yields ends up with a notice of each thing that stays."""
    project, staying = stack.project(), list[str]()
    with if_interrupted(lambda: STILL_BILLS):
        found = _prepare(project, name, yes, staying)
        try:
            yield staying
        finally:
            if not stack.cluster_name():
                _delete_disks(project, name, found, staying)


def _prepare(project: str, name: str, yes: bool, staying: list[str]) -> list[Volume]:
    """Ask about what would be lost, remove the load balancers, and return the volumes."""
    try:
        with stage("Looking for what is only on the lab"):
            cluster = ClusterApi(project, name)
            losses = _losses(cluster) if cluster.description else []
    except GpulabError as error:
        confirm(f"What is only on the lab cannot be listed. {error}", QUESTION, yes)
        staying.append(load_balancers.by_hand(project))
        return []
    if losses:
        confirm("\n  ".join(["These go with the lab:", *losses]), QUESTION, yes)
    with stage("Removing any load balancers"):
        staying += [*load_balancers.remove(cluster), *volumes.other_storage(cluster)]
    with suppress(GpulabError):  # it is told after the destroy, which must not wait for it
        return volumes.find(cluster)  # anew: the question may have led somebody to retain one
    return []


def _losses(cluster: ClusterApi) -> list[str]:
    try:
        claims = cluster.items("api/v1/persistentvolumeclaims")
        pods = cluster.items("api/v1/pods?fieldSelector=status.phase=Running")
        exposed = load_balancers.find(cluster).values()
    except GpulabError:
        return [
            "whatever is in the cluster, whose API server does not answer. Its disks stay unless "
            "it answers later, and Kubernetes would have deleted them"
        ]
    job_of = {name_of(each): each["metadata"].get("labels", {}).get(JOB_LABEL) for each in claims}
    losses = []
    for volume in (each for each in volumes.find(cluster) if not each.why_kept):
        job = job_of.get(volume.claim)
        content = f"the checkpoint and traces of job {job}" if job else "all that is on it"
        losses.append(f"volume {volume.claim or volume.path} ({volume.size_gb} GB), with {content}")
    losses += [
        f"pod {name_of(pod)}, which is running, with any traces that were not fetched"
        for pod in pods
        if any(each["name"] == TRACES_VOLUME for each in pod["spec"].get("volumes", []))
    ]
    named = (title for title in exposed if not title.startswith(load_balancers.ENDPOINT_GROUP))
    return losses + [f"{title}, with its load balancer" for title in named]


def _delete_disks(project: str, name: str, earlier: list[Volume], staying: list[str]) -> None:
    """Delete what the destroy passed over while the cluster existed, and name all that stays."""
    by_hand = volumes.by_hand(project, name)
    try:
        with if_interrupted(lambda: by_hand), stage("Deleting any disk that is left"):
            cluster = ClusterApi(project, name)
            found = volumes.find(cluster, earlier)
            staying += volumes.notices(found)
            volumes.delete(cluster, found)
    except GpulabError as error:
        raise GpulabError(f"The cluster is gone. {error.cause}", by_hand, error.evidence) from error
    finally:
        for notice in staying:
            warn(notice)
