"""Waiting for a pod to start, and saying why it has not."""

import itertools
import re
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpulab.errors import INVOKE, GpulabError, HostUnreachable
from gpulab.kube import driver, new_nodes
from gpulab.kube.kubectl import Cluster, Forbidden, Object
from gpulab.progress import OnLine, say

FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.3, 5
# A new node, its driver and a large image can take a quarter of an hour.
PATIENCE_SECONDS = 1800
LOOK = "`kubectl get events` has the details."


@dataclass(frozen=True)
class Obstacle:
    sign: str  # a pattern for "[CONTAINER] REASON: MESSAGE"
    cause: str
    next_step: str = LOOK  # it may hold the pattern's groups, as \1
    patience_seconds: float = PATIENCE_SECONDS


FIRST = r"\1"
WITHOUT_INSTALLER = (
    f"Its log: kubectl -n {driver.NAMESPACE} logs ds/{driver.installer_name(FIRST)} "
    f"-c {driver.INSTALL_STEP}\n"
    f"To have GKE install the driver instead: {INVOKE} up --set pools.{FIRST}.profiling=false"
)
# The first that matches explains a sign.
OBSTACLES = [
    Obstacle(
        "InvalidImageName|ImagePullBackOff|ErrImage",
        "its image cannot be pulled",
        "Check --image. A private registry needs --pull-secret, or nodes that may read it.",
        60,
    ),
    Obstacle("CreateContainer(Config)?Error", "its container cannot be made", LOOK, 60),
    Obstacle(
        "persistentvolumeclaim .* (not found|is being deleted)",
        "a volume claim does not exist in this namespace",
        "Check --volume against `kubectl get pvc`.",
        0,
    ),
    Obstacle(
        "unbound immediate PersistentVolumeClaims|available persistent volumes|VolumeBinding",
        "a volume claim is not bound to a disk",
        "`kubectl describe pvc` says why; the cluster may have no default storage class.",
        300,
    ),
    Obstacle(
        "volume node affinity conflict|PersistentVolume's node affinity",
        "a volume is in another zone than the GPUs",
        "Use a pool in the volume's zone.",
        600,
    ),
    Obstacle(
        "FailedAttachVolume|FailedMount",
        "a volume is not mounted yet",
        "A ReadWriteOnce claim serves one node at a time: stop the pod that holds it.",
        600,
    ),
    Obstacle(
        r"^DriverFailed: .*? of pool (\S+)",
        "its node is up and bills, but the GPU driver's installer keeps failing",
        WITHOUT_INSTALLER,
        120,
    ),
    Obstacle(
        r"FailedScaleUp.*(quota|QUOTA)",
        "the project's quota does not allow another node",
        "Ask for more at https://console.cloud.google.com/iam-admin/quotas, or use another --pool.",
        60,
    ),
    Obstacle(
        "FailedScaleUp.*(out of resources|RESOURCE_POOL_EXHAUSTED)",
        "the zone has run out of this GPU; the autoscaler keeps trying",
        "Try again later, or use another --pool or zone.",
    ),
    Obstacle("FailedScaleUp", "a node could not be added"),
    Obstacle(
        r"^DriverInstalling: .*? of pool (\S+)",
        "its node is up, and the GPU driver is being installed",
        WITHOUT_INSTALLER,
    ),
    Obstacle(
        r"^NoGpu: node (\S+)",
        "its node is up, and offers no GPU until its driver and any slices are ready",
        f"See what waits there: kubectl get pods -A --field-selector spec.nodeName={FIRST}",
    ),
    Obstacle("TriggeredScaleUp", "a node is being added, which takes minutes"),
    Obstacle(
        "max node group size reached|max cluster .* limit reached",
        "the pool is busy, and at its largest size",
        "Wait for other pods to end, or let the pool grow.",
    ),
    Obstacle(
        "Insufficient nvidia.com",
        "no node has such a GPU free; a new node has none until its driver is installed",
        f"Wait for other pods to end, or use another --pool. `{INVOKE} audit` lists idle ones.",
    ),
    Obstacle("Insufficient (cpu|memory)", "the nodes have too little CPU or memory free"),
    Obstacle(
        "pod anti-affinity",
        "it needs another node, since each of its pods has one to itself",
        "Check that the pool can grow to --nodes.",
    ),
    Obstacle(
        "untolerated taint",
        "no node fits: those that are there are in other pools, or have a taint",
        "Check --pool against `kubectl get nodes`. Naming a pool tolerates its taints.",
    ),
    Obstacle(
        "node affinity/selector|no nodes available",
        "the pool has no node",
        "Check --pool against `kubectl get nodes`, and that the pool can scale up.",
    ),
    Obstacle("FailedCreate", "its pod was refused", LOOK, 120),
    Obstacle("^Pulling", "its image is being pulled"),
    Obstacle("^Unschedulable", "no node fits"),
]


class Wait:
    """Tells of each obstacle once, and gives up on one that outlasts its patience."""

    def __init__(self, cluster: Cluster, what: str) -> None:
        self._cluster, self._what = cluster, what
        self._began = time.monotonic()
        self._since: dict[Obstacle, float] = {}

    def look_at(self, waiting: Object, show: OnLine) -> None:
        """Diagnose a pod that is Pending, or a job that has no pod, and raise if it is overdue."""
        events: list[Object] = []
        with suppress(Forbidden):
            about = f"involvedObject.uid={waiting['metadata']['uid']}"
            events = self._cluster.items("events", fields=about)
        of_nodes: list[str] = []
        with suppress(Forbidden):  # what was found until then is kept
            of_nodes.extend(new_nodes.signs(self._cluster, waiting))
        obstacle, sign = diagnose(waiting, events, of_nodes)
        now = time.monotonic()
        if obstacle and obstacle not in self._since:
            self._since[obstacle] = now
            quoted = textwrap.indent(sign, "  | ")
            say(f"{self._what} is waiting: {obstacle.cause}.\n{quoted}", "dim")
        show(obstacle.cause if obstacle else "")
        is_overdue = now - self._began >= PATIENCE_SECONDS
        if obstacle and (is_overdue or now - self._since[obstacle] >= obstacle.patience_seconds):
            cause = f"{self._what} did not start: {obstacle.cause}."
            raise GpulabError(cause, obstacle.next_step, sign)
        if is_overdue:
            raise GpulabError(f"{self._what} did not start in {PATIENCE_SECONDS // 60} min.", LOOK)


def await_running(cluster: Cluster, name: str, show: OnLine) -> Object:
    """Return the pod once it is no longer Pending. It may have ended already."""
    wait = Wait(cluster, f"Pod {name}")
    for _ in polls():
        pod = cluster.get("pod", name)
        if not pod:
            raise HostUnreachable(f"Pod {name} was removed before it started.", "Run this again.")
        if pod["status"]["phase"] != "Pending":
            break
        wait.look_at(pod, show)
    assert pod
    return pod


def polls() -> Iterator[None]:
    pause = FIRST_POLL_SECONDS
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.3, LONGEST_POLL_SECONDS)


def diagnose(
    waiting: Object, events: Sequence[Object], of_nodes: Sequence[str] = ()
) -> tuple[Obstacle | None, str]:
    """Return what holds it up now, and the words that show it."""
    for obstacle, sign in itertools.product(OBSTACLES, [*_signs(waiting, events), *of_nodes]):
        if found := re.search(obstacle.sign, sign):
            return replace(obstacle, next_step=found.expand(obstacle.next_step)), sign
    return None, ""


def _signs(waiting: Object, events: Sequence[Object]) -> Iterator[str]:
    """Yield its states, and the latest event of the present stage: events stay for an hour."""
    status = waiting.get("status", {})
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    for each in containers:
        for name, state in each["state"].items():
            reason, message = state.get("reason", name), state.get("message", "")
            yield f"{each['name']} {reason}: {message}".strip(": ")
    states = [each for each in status.get("conditions", []) if each["status"] == "False"]

    in_order = sorted(events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or "")
    if waiting["kind"] != "Pod":
        states += in_order[-1:]
    elif waiting["spec"].get("nodeName"):
        states += [each for each in in_order if "Schedul" not in each["reason"]][-1:]
        states = [each for each in states if "ScaleUp" not in each.get("reason", "")]
    else:
        # After a failure, the autoscaler says only that it is backing off.
        scaling = [each for each in in_order if "ScaleUp" in each["reason"]]
        states += [each for each in scaling if "in backoff" not in each["message"]][-1:]
    yield from (f"{each.get('reason')}: {each.get('message', '')}" for each in states)
