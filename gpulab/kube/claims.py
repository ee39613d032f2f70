"""Getting at a volume claim, which only a pod can read."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from gpulab.errors import GpulabError
from gpulab.kube import delivery
from gpulab.kube.gpu_offers import Offer
from gpulab.kube.kubectl import Cluster, Object
from gpulab.kube.lab_objects import HYPERDISK
from gpulab.kube.waiting import await_running
from gpulab.progress import stage

READER, READER_LABEL = "reader", "gpulab/reader"
READER_SECONDS = 3600
MACHINE_FAMILY = "cloud.google.com/machine-family"
WITHOUT_HYPERDISK = ["e2", "n1", "g2", "a2"]


def reader_pod(claim: str, image: str, node: str | None, storage_class: str = "") -> Object:
    """Return a pod that mounts a claim. It may need a GPU node, for its zone or disk type."""
    name, size = f"gpulab-reader-{secrets.token_hex(4)}", {"cpu": "200m", "memory": "128Mi"}
    container = {
        "name": READER,
        "image": image,
        "command": ["sleep", str(READER_SECONDS)],
        "volumeMounts": [{"name": "traces", "mountPath": delivery.TRACES, "readOnly": True}],
        "resources": {"requests": size, "limits": size},
        "securityContext": delivery.confined(delivery.NOBODY),
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": delivery.labels(READER) | {READER_LABEL: name}},
        "spec": {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": READER_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "containers": [container],
            "volumes": [{"name": "traces", "persistentVolumeClaim": {"claimName": claim}}],
            "tolerations": Offer().tolerations,
            **({"nodeName": node} if node else _node_affinity(storage_class)),
        },
    }


def _node_affinity(storage_class: str) -> Object:
    """Keep a pod on machines that take the disk's type: the scheduler knows only its zone."""
    if storage_class != HYPERDISK:
        return {}
    able = {"key": MACHINE_FAMILY, "operator": "NotIn", "values": WITHOUT_HYPERDISK}
    nodes = {"nodeSelectorTerms": [{"matchExpressions": [able]}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nodes}}}


def claims_of(pod: Object, volume: str | None = None) -> list[str]:
    """Return the claims that a pod mounts, or the claim of one volume."""
    return [
        each["persistentVolumeClaim"]["claimName"]
        for each in pod["spec"].get("volumes", [])
        if "persistentVolumeClaim" in each and volume in (None, each["name"])
    ]


@contextmanager
def reader(cluster: Cluster, claim: str, image: str) -> Iterator[str]:
    """Run a pod that has the claim for as long as this block lasts, and yield its name."""
    found = cluster.get("persistentvolumeclaim", claim)
    if not found:
        cause = f"Namespace {cluster.namespace} has no pvc/{claim}."
        raise GpulabError(cause, "Check the name with `kubectl get pvc`, and --namespace.")
    if found["status"].get("phase") != "Bound":
        cause = f"pvc/{claim} has no volume yet, so it holds no traces."
        raise GpulabError(cause, "Start a pod that uses it. Is the CronJob still suspended?")
    # Most disks attach to one node at a time.
    users = [
        pod["spec"]["nodeName"]
        for pod in cluster.items("pods", fields="status.phase=Running")
        if claim in claims_of(pod)
    ]
    storage_class = found["spec"].get("storageClassName", "")
    pod = reader_pod(claim, image, users[0] if users else None, storage_class)
    name = pod["metadata"]["name"]
    with cluster.temporary("pods", f"{READER_LABEL}={name}", "within an hour"):
        with stage(f"Starting a pod that reads pvc/{claim}") as show:
            cluster.create(pod)
            await_running(cluster, name, show)
        yield name
