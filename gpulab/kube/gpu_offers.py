"""What a cluster offers a GPU pod, and what the pod must ask for to get it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpulab.errors import GpulabError, suggest
from gpulab.kube.delivery import ARCHITECTURE_LABEL, USUAL_ARCHITECTURE
from gpulab.kube.kubectl import Object
from gpulab.lab.stack_outputs import POOL_LABEL

GPU = "nvidia.com/gpu"
MIG = "nvidia.com/mig-"
GKE = "cloud.google.com/gke-"
# The first of these that a node has tells which nodes are like it.
GROUPING_LABELS = [
    *(POOL_LABEL, "eks.amazonaws.com/nodegroup", "kubernetes.azure.com/agentpool"),
    *("karpenter.sh/nodepool", "nvidia.com/gpu.product", "kubernetes.io/hostname"),
]
# These mark a kind of node. Any other taint reserves it for somebody.
USUAL_TAINTS = (GPU, f"{GKE}spot", f"{GKE}preemptible", "kubernetes.azure.com/scalesetpriority")
PASSING_TAINTS = re.compile(r"node\.(cloudprovider\.)?kubernetes\.io/|.*ClusterAutoscaler$")
SLICE = re.compile(r"\d+g\.\d+gb\S*")


@dataclass(frozen=True)
class Offer:
    """One kind of GPU in one pool. A pool with a mixed MIG layout has several."""

    pool: str | None = None
    selector: dict[str, str] = field(default_factory=dict)
    resource: str = GPU
    most: int | None = None  # for one pod
    slice: str | None = None
    is_shared: bool = False
    most_nodes: int | None = None
    taints: tuple[str, ...] = ()
    architecture: str = USUAL_ARCHITECTURE

    @property
    def kind(self) -> str:
        whole = f"{self.slice} slice" if self.slice else "whole GPU"
        return f"share of a {whole.removeprefix('whole ')}" if self.is_shared else whole

    @property
    def is_reserved(self) -> bool:
        return not set(self.taints) <= set(USUAL_TAINTS)

    @property
    def tolerations(self) -> list[Object]:
        keys = dict.fromkeys([*USUAL_TAINTS, *self.taints])
        return [{"key": key, "operator": "Exists"} for key in keys]

    def is_in(self, pool: str) -> bool:
        return str(self.pool).lower() == pool.lower()


def of_nodes(nodes: Sequence[Object]) -> list[Offer]:
    """List what the nodes of a cluster offer. A pool that has scaled to zero does not show."""
    offers = {(each.pool, each.resource): each for node in nodes for each in _of_node(node)}
    return sorted(offers.values(), key=lambda offer: (str(offer.pool), offer.resource))


def unseen(nodes: Sequence[Object], pool: str | None, device: str | None) -> Offer:
    """Return what to ask for where no node shows. An autoscaler may add one that has it."""
    used = {key for node in nodes for key in node["metadata"].get("labels", {})}
    key = next((key for key in GROUPING_LABELS if key in used), POOL_LABEL)
    size = _slice_in(device)
    selector = {key: pool} if pool else {}
    if size and not pool:
        selector[f"{GKE}gpu-partition-size"] = size
    return Offer(pool, selector, slice=size)


def choose(
    offers: Sequence[Offer], pool: str | None, gpus: int, device: str | None, nodes: int = 1
) -> Offer:
    """Return the first offer that fits: whole GPUs before slices, and those before shares."""
    named = [each for each in offers if (each.is_in(pool) if pool else not each.is_reserved)]
    if pool and not named:
        names = dict.fromkeys(str(offer.pool) for offer in offers)
        raise GpulabError(f"There is no GPU pool {pool!r}.", suggest(pool, names))
    wanted = _slice_in(device)
    fitting = [
        offer
        for offer in named
        if gpus <= (offer.most or gpus) and nodes <= (offer.most_nodes or nodes)
        if wanted in (None, offer.slice)
    ]
    if not fitting:
        what = f"{gpus} x {wanted or 'GPU'}" + (f" on each of {nodes} nodes" if nodes > 1 else "")
        more = " Or raise a lab's maxNodes." if nodes > 1 else ""
        raise GpulabError(
            f"{f'Pool {pool} cannot' if pool else 'No pool can'} give a pod {what}.",
            f"Ask for less, or name another pool with --pool.{more}",
            "\n".join(map(_describe, offers)),
        )
    return min(fitting, key=lambda offer: (offer.is_shared, bool(offer.slice)))


def _describe(offer: Offer) -> str:
    nodes = f", on at most {offer.most_nodes} of its nodes" if offer.most_nodes else ""
    reserved = f" (only by --pool: tainted {', '.join(offer.taints)})" if offer.is_reserved else ""
    return f"{offer.pool}: {offer.kind}, at most {offer.most} for a pod{nodes}{reserved}"


def _slice_in(device: str | None) -> str | None:
    found = SLICE.fullmatch((device or "").strip().lower())
    return found[0] if found else None


def _of_node(node: Object) -> Iterator[Offer]:
    labels = node["metadata"].get("labels", {})
    key = next((key for key in GROUPING_LABELS if key in labels), None)
    taints = tuple(
        taint["key"]
        for taint in node["spec"].get("taints", [])
        if taint["effect"] != "PreferNoSchedule" and not PASSING_TAINTS.match(taint["key"])
    )
    for resource, count in node["status"].get("allocatable", {}).items():
        if not (key and resource.startswith((GPU, MIG)) and count.isdecimal() and int(count)):
            continue
        size = labels.get(f"{GKE}gpu-partition-size") or labels.get("nvidia.com/gpu.product", "")
        in_name = SLICE.search(resource.removesuffix(".shared"))
        sliced = in_name or SLICE.search(size.removesuffix("-SHARED"))
        is_shared = (
            f"{GKE}gpu-sharing-strategy" in labels
            or labels.get("nvidia.com/gpu.sharing-strategy", "none") != "none"
        )
        yield Offer(
            pool=labels[key],
            selector={key: labels[key]},
            resource=resource,
            # GKE refuses a second slice or share, and CUDA would not use it.
            most=1 if sliced or is_shared else int(count),
            slice=sliced[0] if sliced else None,
            is_shared=is_shared,
            taints=taints,
            architecture=labels.get(ARCHITECTURE_LABEL, USUAL_ARCHITECTURE),
        )
