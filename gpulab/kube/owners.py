"""Which pods belong to a workload of any kind, and which of them work together."""

import functools

from gpulab.errors import GpulabError
from gpulab.kube.delivery import RUNS
from gpulab.kube.kubectl import Cluster, Forbidden, Object, UnknownKind


def pods_of(cluster: Cluster, workload: Object) -> list[Object]:
    """Return the pods that a workload owns, through any number of other objects."""
    if workload["kind"] == "Pod":
        return cluster.items("pods", fields=f"metadata.name={workload['metadata']['name']}")
    refusals: list[GpulabError] = []

    @functools.cache
    def by_uid(kind: str, api: str) -> dict[str, Object]:
        try:
            listed = cluster.items(f"{kind}.{api.rpartition('/')[0]}".rstrip(".").lower())
        except (Forbidden, UnknownKind) as refusal:  # it may be another workload's
            refusals.append(refusal)
            return {}
        return {each["metadata"]["uid"]: each for each in listed}

    def is_ours(owned: Object, seen: frozenset[str] = frozenset()) -> bool:
        return any(
            owner["uid"] == workload["metadata"]["uid"]
            or (
                (above := by_uid(owner["kind"], owner["apiVersion"]).get(owner["uid"]))
                and is_ours(above, seen | {owner["uid"]})
            )
            for owner in owned["metadata"].get("ownerReferences", [])
            if owner["uid"] not in seen
        )

    pods = [pod for pod in cluster.items("pods") if is_ours(pod)]
    if refusals and not pods:
        raise refusals[0]
    return pods


def run_of(pod: Object) -> str:
    """Return what a pod shares with the other ranks of its run. A replica is a run by itself."""
    about = pod["metadata"]
    fields = {f"metadata.labels['{key}']": value for key, value in about.get("labels", {}).items()}
    runs = [fields[field] for field in RUNS.values() if field in fields]
    runs += [o["uid"] for o in about.get("ownerReferences", []) if o["apiVersion"] != "apps/v1"]
    return str([*runs, about["uid"]][0])
