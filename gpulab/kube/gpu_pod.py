"""The pod that `profile` and `submit` have in common: the user's image, on the GPU asked for."""

import copy
import json
from collections.abc import Mapping, Sequence

from gpulab.kube import delivery
from gpulab.kube.gpu_offers import Offer
from gpulab.kube.kubectl import Cluster, Forbidden, Object
from gpulab.progress import say
from gpulab.session.manifest import Pod

DEFAULT_IMAGE = "pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime"
CONTAINER = "workload"
HOME = "/gpulab/home"
# GKE mounts the driver here, and leaves it to the image to look.
WITH_DRIVER = [
    *("sh", "-c"),
    'export PATH="$PATH:/usr/local/nvidia/bin" '
    'LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"; exec "$@"',
    "gpulab",
]


def metadata(labels: Mapping[str, str]) -> Object:
    """Return a pod's metadata, which keeps the autoscaler from moving it to empty its node."""
    stay = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    return {"labels": dict(labels), "annotations": stay}


def spec(pod: Pod, offer: Offer, command: Sequence[str], env: Mapping[str, str]) -> Object:
    mounts = [{"name": "gpulab-home", "mountPath": HOME}, {"name": "shm", "mountPath": "/dev/shm"}]
    volumes: dict[str, Object] = {
        "gpulab-home": {"emptyDir": {}},
        "shm": {"emptyDir": {"medium": "Memory"}},  # the usual 64 MB starve loaders and NCCL
    }
    names: dict[str, str] = {}  # a claim that is listed twice never mounts
    for claim, path in claims(pod):
        name = names.setdefault(claim, f"claim-{len(names)}")
        volumes[name] = {"persistentVolumeClaim": {"claimName": claim}}
        mounts.append({"name": name, "mountPath": path})
    container: Object = {
        "name": CONTAINER,
        "image": pod.image or DEFAULT_IMAGE,
        "command": [_literal(word) for word in (*WITH_DRIVER, *command)],
        "env": [{"name": name, "value": _literal(value)} for name, value in env.items()],
        "resources": {
            "requests": {"cpu": "500m", "memory": "1Gi"},
            "limits": {offer.resource: str(pod.gpus)},
        },
        "volumeMounts": mounts,
    }
    if pod.is_admin:  # a capability reaches root alone
        container["securityContext"] = {"runAsUser": 0, "capabilities": {"add": ["SYS_ADMIN"]}}
    optional = {
        "nodeSelector": offer.selector,
        "serviceAccountName": pod.service_account,
        "imagePullSecrets": [{"name": name} for name in pod.pull_secrets],
    }
    return {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "tolerations": offer.tolerations,
        **{key: value for key, value in optional.items() if value},
        "containers": [container],
        "volumes": [{"name": name, **source} for name, source in volumes.items()],
    }


def claims(pod: Pod) -> list[tuple[str, str]]:
    """Return each --volume as its claim and its path."""
    return [(claim, path) for claim, _, path in (each.partition(":") for each in pod.volumes)]


def needs_confining(cluster: Cluster, pod: Object) -> bool:
    """Return whether the namespace takes this spec only once `confined`. Other refusals raise."""
    try:
        _create_as_dry_run(cluster, pod)
    except Forbidden as refusal:
        if "violates PodSecurity" not in refusal.evidence:
            raise
        if "securityContext" in pod["containers"][0]:
            refusal.next_step = "Leave out --sys-admin, or use a --namespace that allows it."
            raise
        _create_as_dry_run(cluster, confined(pod))
        say(f"The namespace allows only restricted pods, so this runs as user {delivery.NOBODY}.")
        return True
    return False


def confined(pod: Object) -> Object:
    pod = copy.deepcopy(pod)
    container = pod["containers"][0]
    writable = {"readOnlyRootFilesystem": False}
    container["securityContext"] = delivery.confined(delivery.NOBODY) | writable
    # That user is in no image's /etc/passwd, where PyTorch would look for these.
    container["env"][:0] = [{"name": "HOME", "value": HOME}, {"name": "USER", "value": "gpulab"}]
    return pod


def set_owner(cluster: Cluster, owner: Object, dependents: Sequence[Object]) -> None:
    """Make objects go when their owner does, whoever deletes it."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    patch = json.dumps({"metadata": {"ownerReferences": [reference]}})
    names = [f"{each['kind']}/{each['metadata']['name']}" for each in dependents]
    cluster.run("patch", *names, "--type=merge", f"--patch={patch}")


def _create_as_dry_run(cluster: Cluster, pod: Object) -> None:
    about = {"generateName": "gpulab-"}
    manifest = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": pod})
    cluster.run("create", "--dry-run=server", "--validate=false", "-f=-", stdin=manifest)


def _literal(text: str) -> str:
    """Escape text in which Kubernetes would replace $(NAME), and take $$ for one dollar."""
    return text.replace("$", "$$")
