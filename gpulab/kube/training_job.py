"""The objects of a training job: a Job and a claim for each node, and a Service to meet by.

One Indexed Job would not do: its pods share a template, so they could not each keep a disk.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import BaseModel

from gpulab.kube import delivery, gpu_pod
from gpulab.kube.gpu_offers import Offer
from gpulab.kube.kubectl import Object
from gpulab.project import read_sources, workload_sources
from gpulab.remote.pod.training_pod import PREEMPTED, Settings
from gpulab.session.manifest import Pod, Workload

JOB = "jobs.batch"
JOB_LABEL, NODE_LABEL = "gpulab/job", "gpulab/node"
RECORD, FORMAT_VERSION = "gpulab/submitted", 1
CHECKPOINTS, WORKLOADS = "/checkpoints", "/gpulab/workloads"
RENDEZVOUS_PORT, HEARTBEAT_PORT, METRICS_PORT = 29500, 9401, 9400
DISK_GB = 20
GRACE_SECONDS = 30
KEPT_SECONDS = 7 * 86400
KILLED = 137
SILENCE_SECONDS = 60
PATIENCE_SECONDS = 3600
WINDOWS = {"GPULAB_DURATION": "10s", "GPULAB_EVERY": "2m"}
FEW_STEPS = 1000


class Record(BaseModel):
    """What a job carries, so that anybody can follow it and make its session."""

    workload: Workload
    pod: Pod
    nodes: int
    seconds: int
    lab: Object | None = None


@dataclass(frozen=True)
class Training:
    name: str
    record: Record
    program: list[str]  # what torchrun starts
    offer: Offer
    payload: delivery.Payload
    is_confined: bool = False
    storage_class: str | None = None
    began: int = field(default_factory=lambda: int(time.time()))

    def jobs(self) -> list[Object]:
        """Return each node's Job. The first has the job's name, and its record."""
        first, *others = (self._job(node) for node in range(self.record.nodes))
        stored = {"format_version": FORMAT_VERSION} | self.record.model_dump(exclude_defaults=True)
        first["metadata"]["annotations"] = {RECORD: json.dumps(stored)}
        return [first, *others]

    def services(self) -> list[Object]:
        """Return the headless Service by which any other nodes find the first."""
        spec = {
            "clusterIP": "None",
            "selector": {JOB_LABEL: self.name, NODE_LABEL: "0"},
            "ports": [{"name": "heartbeat", "port": HEARTBEAT_PORT}],
        }
        return [self._object("Service", self._leader, spec=spec)] if self.record.nodes > 1 else []

    def claims(self) -> list[Object]:
        """Return a claim for each node, since a disk serves only one. They outlive the job."""
        size = {"requests": {"storage": f"{DISK_GB}Gi"}}
        spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": size}
        if self.storage_class:
            spec["storageClassName"] = self.storage_class
        return [
            self._object("PersistentVolumeClaim", claim_of(self.name, node), spec=spec)
            for node in range(self.record.nodes)
        ]

    def config_maps(self) -> list[Object]:
        code = {_key(path): text for path, text in workload_sources().items()}
        built_in = self._object("ConfigMap", f"{self.name}-code", data=code)
        return [*self._tracer_maps(), *([built_in] if self.record.workload.model else [])]

    def secret(self, values: Mapping[str, str]) -> Object:
        return self._object("Secret", f"{self.name}-secrets", stringData=dict(values))

    def pod_spec(self, node: int) -> Object:
        workload, pod = self.record.workload, self.record.pod
        env = {"PYTHONUNBUFFERED": "1", "GPULAB_SAMPLES": f"{gpu_pod.HOME}/samples"}
        spec = gpu_pod.spec(pod, self.offer, self._command(node), env | workload.env)
        tracer = delivery.Tracer(self._tracer_maps(), claim=claim_of(self.name, node))
        spec = tracer.add_to(spec, _tracer_settings(workload))
        spec["terminationGracePeriodSeconds"] = GRACE_SECONDS

        container = spec["containers"][0]
        container["ports"] = [{"name": "gpulab-metrics", "containerPort": METRICS_PORT}]
        address = {"fieldRef": {"fieldPath": "status.podIP"}}
        container["env"].append({"name": "GPULAB_POD_IP", "valueFrom": address})
        if workload.secrets:
            container["envFrom"] = [{"secretRef": {"name": f"{self.name}-secrets"}}]
        if CHECKPOINTS not in (path for _, path in gpu_pod.claims(pod)):
            folder = {"mountPath": CHECKPOINTS, "subPath": "checkpoints"}
            container["volumeMounts"].append({"name": delivery.TRACES_VOLUME, **folder})
        if workload.model:
            items = [{"key": _key(path), "path": path} for path in workload_sources()]
            code = {"name": f"{self.name}-code", "items": items}
            spec["volumes"].append({"name": "code", "configMap": code})
            container["volumeMounts"].append({"name": "code", "mountPath": WORKLOADS})
        if not pod.volumes:  # it would change the group of every file on the user's own
            spec["securityContext"] = {"fsGroup": delivery.NOBODY}
        if self.record.nodes > 1:
            peers = {"matchLabels": {JOB_LABEL: self.name}}
            apart = [{"labelSelector": peers, "topologyKey": "kubernetes.io/hostname"}]
            rule = {"requiredDuringSchedulingIgnoredDuringExecution": apart}
            spec["affinity"] = {"podAntiAffinity": rule}
        return gpu_pod.confined(spec) if self.is_confined else spec

    def _tracer_maps(self) -> list[Object]:
        config_maps = self.payload.config_maps(f"{self.name}-tracer")
        for each in config_maps:
            each["metadata"]["labels"] = self._labels
        return config_maps

    def _job(self, node: int) -> Object:
        def on_exit(operator: str, code: int) -> Object:
            codes = {"containerName": gpu_pod.CONTAINER, "operator": operator, "values": [code]}
            return {"onExitCodes": codes}

        disrupted = [{"type": "DisruptionTarget", "status": "True"}]
        rules = [
            {"action": "Ignore", "onPodConditions": disrupted},
            {"action": "Ignore", **on_exit("In", int(PREEMPTED))},
            {"action": "FailJob", **on_exit("NotIn", KILLED)},
        ]
        labels = self._labels | {NODE_LABEL: str(node)}
        spec = {
            "activeDeadlineSeconds": self.record.seconds,
            "backoffLimit": 3,  # for the pods that were killed, or that a node turned away
            "podFailurePolicy": {"rules": rules},
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "template": {"metadata": gpu_pod.metadata(labels), "spec": self.pod_spec(node)},
        }
        return self._object("Job", job_of(self.name, node), spec=spec) | {"apiVersion": "batch/v1"}

    def _command(self, node: int) -> list[str]:
        settings = Settings(
            job=f"{self.name}-{self.began}",
            node=node,
            nodes=self.record.nodes,
            leader=self._leader,
            heartbeat_port=HEARTBEAT_PORT,
            metrics_port=METRICS_PORT,
            silence_seconds=SILENCE_SECONDS,
            patience_seconds=PATIENCE_SECONDS,
        )
        (source,) = read_sources("gpulab/remote/pod", "training_pod.py").values()
        return [
            *("python3", "-c", source, json.dumps(settings._asdict())),
            *(f"--nproc-per-node={self.record.pod.gpus}", f"--master-port={RENDEZVOUS_PORT}"),
            *self.program,
        ]

    @property
    def _leader(self) -> str:
        return f"{self.name}-node0"

    @property
    def _labels(self) -> dict[str, str]:
        return delivery.labels("training") | {JOB_LABEL: self.name}

    def _object(self, kind: str, name: str, **content: Object) -> Object:
        about = {"name": name, "labels": self._labels}
        return {"apiVersion": "v1", "kind": kind, "metadata": about, **content}


def _tracer_settings(workload: Workload) -> dict[str, str]:
    """Choose the settings. A short job is traced throughout: start-up would fill its one window."""
    own = workload.env.keys()
    is_short = workload.steps and workload.steps <= FEW_STEPS and not own & WINDOWS.keys()
    settings = {"GPULAB_MAX_DISK": "500MB"}
    if not (is_short or "GPULAB_CAPTURE" in own):
        settings |= WINDOWS
    return {name: value for name, value in settings.items() if name not in own}


def claim_of(job: str, node: int) -> str:
    return f"{job}-{node}"


def job_of(job: str, node: int) -> str:
    return f"{job}-node{node}" if node else job


def outcome(job: Object) -> tuple[bool, str] | None:
    """Return whether a Job succeeded, and the reason, or None until it has ended."""
    for condition in job.get("status", {}).get("conditions", []):
        if condition["type"] in ("Complete", "Failed") and condition["status"] == "True":
            return condition["type"] == "Complete", condition.get("message", "")
    return None


def _key(path: str) -> str:
    """Turn a path into a ConfigMap's key, which may hold no slash."""
    return path.replace("/", ".")
