"""What puts the tracer in a pod, as plain Kubernetes data.

The pod gains variables and volumes, and no container: Kubernetes has no optional one. The tracer
comes built, in optional ConfigMaps, so the pod starts without them too. CUDA and NVTX pass over a
library that they cannot load, and the program then runs untraced.

A ConfigMap holds 1 MiB, but `kubectl apply` copies it into an annotation, which holds 256 KiB. So
libraries come in parts, which native/delivery/loader.cpp joins when the program starts CUDA.
"""

import base64
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpulab.common.cache import digest
from gpulab.kube.kubectl import Object

NOBODY = 65532
PART_BYTES = 180_000  # 240,000 in base64
LONGEST_PREFIX = 230  # of a name's 253 characters
COMPONENT = "installer"  # users select the ConfigMaps by this label
USUAL_ARCHITECTURE, ARCHITECTURE_LABEL = "amd64", "kubernetes.io/arch"

TRACER_VOLUME, TRACER = "gpulab-tracer", "/gpulab/tracer"
UNPACKED_VOLUME, UNPACKED = "gpulab-unpacked", "/gpulab/unpacked"
TRACES_VOLUME, TRACES = "gpulab-traces", "/gpulab/traces"
TRACER_FILE = "libgpulab.so"
LIBRARY = f"{TRACER}/{TRACER_FILE}"  # the loader, under the tracer's name
COURIER = f"{TRACER}/courier"
FOLDER = "gpulab-traces"  # on the traces' volume, with a folder for each container

INJECTION = dict.fromkeys(["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"], LIBRARY)
CONTINUOUS = {"GPULAB_DURATION": "1s", "GPULAB_EVERY": "20s", "GPULAB_MAX_DISK": "500MB"}
SCHEDULE = {"GPULAB_DURATION", "GPULAB_EVERY"}
# The field of a pod that is the same throughout one run of its workload, by the workload's API.
# A JobSet's pods also have a Job's label, so the wider run comes first.
POD_RUN = "metadata.uid"
RUNS = {
    "jobset.x-k8s.io": "metadata.labels['jobset.sigs.k8s.io/jobset-uid']",
    "trainer.kubeflow.org": "metadata.labels['jobset.sigs.k8s.io/jobset-uid']",
    "kubeflow.org": "metadata.labels['training.kubeflow.org/job-name']",
    "leaderworkerset.x-k8s.io": "metadata.labels['leaderworkerset.sigs.k8s.io/group-key']",
    "ray.io": "metadata.labels['ray.io/cluster']",
    "batch": "metadata.labels['batch.kubernetes.io/controller-uid']",
    "batch.volcano.sh": "metadata.annotations['scheduling.k8s.io/group-name']",
}


@dataclass(frozen=True)
class Payload:
    """The files that a traced pod is given."""

    loader: bytes
    courier: bytes
    libraries: Mapping[str, bytes]  # by name: the tracer, and perhaps a libcupti
    compiler: str = ""

    def config_maps(self, prefix: str, namespace: str | None = None) -> list[Object]:
        """Pack the files. The names follow the content, so no pod mixes parts of two builds."""
        contents = "".join(f"{name} {len(whole)}\n" for name, whole in self.libraries.items())
        groups = [
            {TRACER_FILE: self.loader, "courier": self.courier, "contents": contents.encode()}
        ]
        groups += [
            {f"{name}.{number}": whole[start : start + PART_BYTES]}
            for name, whole in self.libraries.items()
            for number, start in enumerate(range(0, len(whole), PART_BYTES))
        ]
        encoded = [{k: base64.b64encode(v).decode() for k, v in each.items()} for each in groups]
        stem = f"{prefix[:LONGEST_PREFIX].rstrip('-.')}-{digest(encoded)[:10]}"
        place = {"namespace": namespace} if namespace else {}
        return [
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": f"{stem}-{number}", **place, "labels": labels(COMPONENT)},
                "immutable": True,
                "binaryData": files,
            }
            for number, files in enumerate(encoded)
        ]


@dataclass(frozen=True)
class Tracer:
    config_maps: Sequence[Object]  # of a Payload
    claim: str | None = None  # keeps the traces beyond the pod's life
    run_field: str = POD_RUN

    def for_pod(self) -> dict[str, list[Object]]:
        """Return what to append to the lists of a traced pod's spec."""
        names = [each["metadata"]["name"] for each in self.config_maps]
        sources = [{"configMap": {"name": name, "optional": True}} for name in names]
        claim = {"persistentVolumeClaim": {"claimName": self.claim}}
        volumes: list[Object] = [
            {"name": TRACER_VOLUME, "projected": {"defaultMode": 0o555, "sources": sources}},
            {"name": UNPACKED_VOLUME, "emptyDir": {}},
            {"name": TRACES_VOLUME, **(claim if self.claim else {"emptyDir": {}})},
        ]
        return {"volumes": volumes}

    def for_container(self, name: str, settings: Mapping[str, str]) -> dict[str, list[Object]]:
        """Return what to append to a traced container's lists. `settings` are the tracer's."""
        values = {**INJECTION, "GPULAB_TRACE_DIR": f"{TRACES}/{FOLDER}/{name}", **settings}
        env: list[Object] = [{"name": key, "value": value} for key, value in values.items()]
        if self.claim:
            run = {"fieldRef": {"fieldPath": self.run_field}}
            env.append({"name": "GPULAB_RUN", "valueFrom": run})
        mounts: list[Object] = [
            {"name": TRACER_VOLUME, "mountPath": TRACER, "readOnly": True},
            {"name": UNPACKED_VOLUME, "mountPath": UNPACKED},
            {"name": TRACES_VOLUME, "mountPath": TRACES},
        ]
        return {"env": env, "volumeMounts": mounts}

    def add_to(self, pod: Object, settings: Mapping[str, str] = CONTINUOUS) -> Object:
        """Copy a pod's spec with its first container traced."""
        pod = copy.deepcopy(pod)
        container = pod["containers"][0]
        own = self.for_container(container["name"], settings)
        for owner, lists in [(pod, self.for_pod()), (container, own)]:
            for key, items in lists.items():
                owner[key] = [*owner.get(key, []), *items]
        return pod


def labels(component: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "gpulab", "app.kubernetes.io/component": component}


def confined(user: int) -> Object:
    """Return a container's security context that restricted Pod Security accepts in any pod."""
    return {
        "runAsNonRoot": True,
        "runAsUser": user,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def user_of(pod: Object, container: Object) -> int | None:
    contexts = [owner.get("securityContext") or {} for owner in (container, pod)]
    return next((each["runAsUser"] for each in contexts if each.get("runAsUser") is not None), None)
