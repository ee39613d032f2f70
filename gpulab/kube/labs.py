"""A GKE lab as a cluster."""

from gpulab.kube import delivery, gpu_pod
from gpulab.kube.kubectl import Cluster, Object
from gpulab.lab.stack_outputs import GPU_TOLERATION, WHOLE_GPU, GkeLab, Pool

PAUSE_IMAGE = "registry.k8s.io/pause:3.10"
SHELL_IMAGE = "busybox:1.37.0"
WAKING_SECONDS = 1200


def cluster_of(stack_name: str, lab: GkeLab, namespace: str | None = None) -> Cluster:
    kubeconfig = lab.kubeconfig.get_secret_value()
    return Cluster(f"lab {stack_name}", namespace or lab.namespace, kubeconfig=kubeconfig)


def wake(cluster: Cluster, pool: Pool) -> Object | None:
    """Create a Job that brings up a node of a pool with a mixed layout, and holds it meanwhile.

    The autoscaler cannot know an empty pool's slices, so its pod asks for nothing but the pool.
    """
    if set(pool.resources) == {WHOLE_GPU}:
        return None
    confined = delivery.confined(delivery.NOBODY)
    pod = {
        "restartPolicy": "Never",
        "nodeSelector": pool.selector,
        "tolerations": [GPU_TOLERATION],  # for the one taint, which GKE adds
        "containers": [{"name": "pause", "image": PAUSE_IMAGE, "securityContext": confined}],
    }
    spec = {
        "activeDeadlineSeconds": WAKING_SECONDS,
        "ttlSecondsAfterFinished": 0,
        "template": {"metadata": gpu_pod.metadata(delivery.labels("wake")), "spec": pod},
    }
    about = {"generateName": "gpulab-wake-"}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": about, "spec": spec}
    return cluster.create(job)
