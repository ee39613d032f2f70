"""The running pods of a workload that have the tracer, or why there are none."""

import functools
import time
from dataclasses import dataclass

from gpulab.errors import INVOKE, GpulabError, HostUnreachable, suggest
from gpulab.hosts.launched import KEEP_VARIABLES
from gpulab.hosts.pod import PodHost
from gpulab.hosts.trace_files import TraceFile, output_of, trace_files
from gpulab.kube import delivery, owners, waiting
from gpulab.kube.claims import claims_of
from gpulab.kube.kubectl import Cluster, Forbidden, Object, UnknownKind
from gpulab.progress import OnLine, say, stage

TARGETS = "Give deployment/NAME, statefulset/NAME, job/NAME, pod/NAME or pvc/NAME, for example."
CANNOT_CHANGE = ("Pod", "Job")
LOG_LINES = 2000
CUDA_SECONDS, CUDA_POLL_SECONDS = 120, 2
NO_SPARE_GPU = (
    "The old pod keeps its GPU until the new one is ready. If the cluster has no other, give the "
    "Deployment `maxSurge: 0` and `maxUnavailable: 1`, at the price of a gap in service."
)


@dataclass
class TracedPod:
    host: PodHost
    has_schedule: bool  # else it records all the time, or when the program says
    host_name: str = ""  # in the files' names; several pods can share a folder
    cat = (delivery.COURIER, "send")

    def await_files(self, show: OnLine) -> list[TraceFile]:
        """Wait for the tracer's first files: a new server may still be loading its model."""
        deadline = time.monotonic() + CUDA_SECONDS
        while True:
            if found := trace_files(self._delivered_files()):
                self.host_name = self._ask("host")
                if own := [file for file in found if file.host == self.host_name]:
                    return own
            if self._tracer_message() or time.monotonic() > deadline:
                raise self.explain_silence("has not started CUDA yet", KEEP_VARIABLES)
            show("waiting for the program to start CUDA")
            time.sleep(CUDA_POLL_SECONDS)

    def request(self, seconds: int) -> None:
        self._ask("request", str(seconds))

    def requested_seconds(self) -> int:
        return int(self._ask("requested"))

    def files(self) -> list[TraceFile]:
        names = output_of(self.host, delivery.COURIER, "list")
        return [file for file in trace_files(names) if file.host == self.host_name]

    def explain_silence(self, guess: str, advice: str) -> GpulabError:
        if said := self._tracer_message():
            cause = f"The tracer in {self.host.name} gave up."
            return GpulabError(cause, "Put that right, and restart the pod.", said)
        return GpulabError(f"The program in {self.host.name} {guess}.", advice)

    def _ask(self, *words: str) -> str:
        return "".join(output_of(self.host, delivery.COURIER, *words))

    def _delivered_files(self) -> list[str]:
        try:
            return output_of(self.host, delivery.COURIER, "list")
        except (HostUnreachable, Forbidden):
            raise
        except GpulabError as error:
            raise GpulabError(
                f"The tracer did not reach {self.host.name}, so it runs untraced.",
                "It needs its ConfigMaps in the pod's namespace, an image with glibc 2.28, and "
                "on Arm nodes --arch arm64. Take it out, and add it again: "
                f"{INVOKE} inject FILE --undo | {INVOKE} inject -",
                error.evidence,
            ) from None

    def _tracer_message(self) -> str:
        log = self.host.cluster.logs_if_any(self.host.pod, self.host.container, LOG_LINES)
        ours = [line for line in log.splitlines() if "gpulab tracer:" in line]
        return ours[-1][:1000] if ours else ""


def find(cluster: Cluster, kind: str, name: str, container: str | None) -> list[TracedPod]:
    """Return every pod of a workload's newest run. Of replicas, that is the newest one."""
    target = f"{kind}/{name}"
    try:
        workload = cluster.get(kind, name)
    except UnknownKind:
        raise GpulabError(f"The cluster knows no kind named {kind}.", TARGETS) from None
    if not workload:
        cause = f"Namespace {cluster.namespace} has no {target}."
        raise GpulabError(cause, f"Check the name with `kubectl get {kind}`, and --namespace.")
    running = _await_running(cluster, target, workload)
    chosen = [pod for pod in running if owners.run_of(pod) == owners.run_of(running[-1])]
    if chosen != running:
        newest = ", ".join(pod["metadata"]["name"] for pod in chosen)
        say(f"Of {len(running)} pods, taking the newest, {newest}. pod/NAME picks another.")
    return [_traced_pod(cluster, pod, container) for pod in chosen]


def _await_running(cluster: Cluster, target: str, workload: Object) -> list[Object]:
    """Return the running pods, oldest first. A new one may still be starting."""
    wait, tell_once = waiting.Wait(cluster, target), functools.cache(say)
    with stage(f"Finding the pods of {target}") as show:
        for _ in waiting.polls():
            pods = owners.pods_of(cluster, workload)
            pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
            traced = [pod for pod in pods if _traced_containers(pod)]
            if not traced:
                raise _untraced(cluster, target, workload, pods)
            if running := [pod for pod in traced if _is_running(pod)]:
                break
            pod = traced[-1]
            if pod["status"]["phase"] != "Pending":
                raise _not_running(cluster, target, pod)
            if workload["kind"] == "Deployment" and traced != pods and _has_no_node(pod):
                tell_once(NO_SPARE_GPU)
            try:
                wait.look_at(pod, show)
            except GpulabError as error:  # its advice is about the flags of our own pods
                error.next_step = _see_why(cluster, pod)
                raise
    return running


def _has_no_node(pod: Object) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any(each.get("reason") == "Unschedulable" for each in conditions)


def _traced_containers(pod: Object) -> dict[str, Object]:
    return {
        container["name"]: container
        for container in pod["spec"]["containers"]
        if any(variable.get("value") == delivery.LIBRARY for variable in container.get("env", []))
    }


def _is_running(pod: Object) -> bool:
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", [])}
    is_up = any("running" in states.get(name, {}) for name in _traced_containers(pod))
    return is_up and "deletionTimestamp" not in pod["metadata"]


def _traced_pod(cluster: Cluster, pod: Object, wanted: str | None) -> TracedPod:
    name, containers = pod["metadata"]["name"], _traced_containers(pod)
    if wanted and wanted not in containers:
        raise GpulabError(f"pod/{name} traces no container {wanted}.", suggest(wanted, containers))
    container = containers[wanted or next(iter(containers))]
    has_schedule = any(each["name"] in delivery.SCHEDULE for each in container["env"])
    return TracedPod(PodHost(f"pod/{name}", cluster, name, container["name"]), has_schedule)


def _untraced(cluster: Cluster, target: str, workload: Object, pods: list[Object]) -> GpulabError:
    if not pods:
        return GpulabError(
            f"{target} has no pods.",
            "For pods that ended, capture their pvc/NAME; for a runtime, the job that uses it. "
            f"Else see why: {cluster.typed('kubectl', 'describe', target)}",
        )
    if delivery.LIBRARY in str(workload.get("spec")):
        status = cluster.typed("kubectl", "rollout", "status", target)
        rolls = workload["apiVersion"] == "apps/v1"
        advice = f"Wait: {status}" if rolls else "Wait for new ones, or delete these."
        return GpulabError(f"The pods of {target} are older than its tracer.", advice)
    advice = f"Make it anew, from: {INVOKE} inject FILE"
    if workload["kind"] not in CANNOT_CHANGE:
        get = cluster.typed("kubectl", "get", target, "--output=yaml")
        apply = cluster.typed("kubectl", "apply", "--filename=-")
        advice = f"Add it, which replaces the pods once: {get} | {INVOKE} inject - | {apply}"
    return GpulabError(f"{target} does not have the tracer.", advice)


def _not_running(cluster: Cluster, target: str, pod: Object) -> GpulabError:
    if pod["status"]["phase"] not in ("Succeeded", "Failed"):
        return GpulabError(f"pod/{pod['metadata']['name']} is not running.", _see_why(cluster, pod))
    advice = f"Its traces ended with it. Next time, keep them: {INVOKE} inject --claim NAME"
    if claims := claims_of(pod, delivery.TRACES_VOLUME):
        advice = f"Fetch its traces: {cluster.typed('invoke', 'capture', f'pvc/{claims[0]}')}"
    return GpulabError(f"{target} has ended.", advice)


def _see_why(cluster: Cluster, pod: Object) -> str:
    return f"See why: {cluster.typed('kubectl', 'describe', 'pod', pod['metadata']['name'])}"
