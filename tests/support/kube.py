"""A real control plane on loopback: etcd, the API server, the scheduler and the controllers.

Its nodes are labelled and tainted as GKE's are. tests/support/kubelet.py runs their pods.
"""

import base64
import contextlib
import itertools
import json
import platform
import secrets
import subprocess
import time
from pathlib import Path

import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpulab.kube.kubectl import Cluster
from tests import cluster_programs
from tests.support import cloud
from tests.support.kubelet import Kubelet
from tests.support.machine import until
from tests.support.sshd import free_port

CONTEXT = "bed"
GKE = "cloud.google.com/gke-"
GPU = "nvidia.com/gpu"
GPU_TAINT = {"key": GPU, "value": "present", "effect": "NoSchedule"}
SPOT_TAINT = {"key": f"{GKE}spot", "value": "true", "effect": "NoSchedule"}
A100, L4, T4 = "nvidia-tesla-a100", "nvidia-l4", "nvidia-tesla-t4"
SHARED = {"gpu-sharing-strategy": "time-sharing", "max-shared-clients-per-gpu": "4"}
# Each is the one node of a pool of that name: its labels, its GPUs and its taints.
NODES = {
    "cpu": ({"cloud.google.com/machine-family": "e2"}, {}, []),
    "l4": ({"accelerator": L4}, {GPU: 2}, [GPU_TAINT]),
    "t4-spot": ({"accelerator": T4, "spot": "true"}, {GPU: 2}, [GPU_TAINT, SPOT_TAINT]),
    "a100-mig": ({"accelerator": A100, "gpu-partition-size": "1g.5gb"}, {GPU: 7}, [GPU_TAINT]),
    "a100-mixed": (
        {"accelerator": A100},
        {"nvidia.com/mig-3g.20gb": 1, "nvidia.com/mig-1g.5gb": 2},
        [GPU_TAINT],
    ),
    "l4-shared": ({"accelerator": L4, **SHARED}, {GPU: 4}, [GPU_TAINT]),
}
CONTROLLERS = [
    *("job", "cronjob", "deployment", "replicaset", "statefulset", "daemonset", "namespace"),
    *("garbagecollector", "ttl-after-finished", "serviceaccount", "resourcequota"),
    *("persistentvolume-binder", "pvc-protection", "pv-protection"),
]
NUMBERS = itertools.count()


class Api:
    """Without kubectl, which costs a tenth of a second each time."""

    def __init__(self, url, token, certificate):
        self.url, self.token, self.certificate = url, token, str(certificate)

    @property
    def as_gke_describes_it(self):
        certificate = base64.b64encode(Path(self.certificate).read_bytes()).decode()
        return {
            "endpoint": self.url.removeprefix("https://"),
            "masterAuth": {"clusterCaCertificate": certificate},
        }

    def request(self, verb, path, body=None, **options):
        kind = "strategic-merge-patch+json" if verb == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        return requests.request(
            verb, self.url + path, json=body, headers=headers, verify=self.certificate, **options
        )

    def __call__(self, verb, path, body=None):
        answer = self.request(verb, path, body)
        assert answer.ok, answer.text
        return answer.json()

    def tries(self, verb, path, body=None):
        with contextlib.suppress(OSError):
            if (answer := self.request(verb, path, body)).ok:
                return answer.json()
        return None

    def watch(self, path):
        """Until the server is gone. With no version, it would wait for its cache to be fresh."""
        with contextlib.suppress(OSError):
            while True:
                stream = self.request("GET", f"{path}?watch=1&resourceVersion=0", stream=True)
                lines = stream.iter_lines(chunk_size=None) if stream.ok else ()
                for event in map(json.loads, lines):
                    if event["type"] != "ERROR":
                        yield event["type"], event["object"]
                time.sleep(0.1)


class ControlPlane:
    def __init__(self, folder, variables):
        self.folder, self.processes = folder, []
        port, token = free_port(), secrets.token_hex(16)
        self.api = Api(f"https://127.0.0.1:{port}", token, folder / "apiserver.crt")
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(self.kubeconfig_for("default"))
        try:
            self._start_api(port, token)
            flags = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
            self._start("kube-scheduler", *flags)
            self._start("kube-controller-manager", *flags, f"--controllers={','.join(CONTROLLERS)}")
            keys = folder / "apiserver.crt", folder / "apiserver.key"
            self.kubelet = Kubelet(self.api, folder / "pods", variables, *keys)
            for name, shape in NODES.items():
                self.add_node(name, *shape)
        except BaseException:
            self.stop()
            raise

    def kubeconfig_for(self, namespace):
        cluster = {"server": self.api.url, "certificate-authority": self.api.certificate}
        context = {"cluster": CONTEXT, "user": CONTEXT, "namespace": namespace}
        parts = {"cluster": cluster, "user": {"token": self.api.token}, "context": context}
        lists = {f"{kind}s": [{"name": CONTEXT, kind: part}] for kind, part in parts.items()}
        return json.dumps(
            {"apiVersion": "v1", "kind": "Config", "current-context": CONTEXT} | lists
        )

    def add_node(self, name, labels, gpus, taints):
        """A label with no slash gets GKE's prefix."""
        labels = {"nodepool": name, "kubernetes.io/hostname": name, **labels}
        labels = {key if "/" in key else GKE + key: value for key, value in labels.items()}
        resources = {"cpu": 16, "memory": "64Gi", "ephemeral-storage": "100Gi", "pods": 110, **gpus}
        status = {
            "capacity": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.kubelet.server.server_port}},
        }
        architecture = "arm64" if platform.machine() == "aarch64" else "amd64"
        system = {"kubernetes.io/os": "linux", "kubernetes.io/arch": architecture}
        about = {"name": name, "labels": labels | system}
        node = {"metadata": about, "spec": {"taints": taints}, "status": status}
        self.api("POST", "/api/v1/nodes", node)

    def stop(self):
        for process in reversed(self.processes):
            process.kill()
            process.wait()

    def _start(self, program, *flags):
        path = cluster_programs.location("kubernetes") / "bin" / program
        # They end with this process, however that ends.
        argv = ["setpriv", "--pdeathsig=KILL", "env", "GOGC=300", path, *flags]
        with (self.folder / f"{program}.log").open("wb") as log:
            self.processes.append(subprocess.Popen(argv, stdout=log, stderr=log))

    def _start_api(self, port, token):
        folder, key = self.folder, self.folder / "accounts.key"
        logins = (f"{each},admin,admin,system:masters\n" for each in (token, cloud.TOKEN))
        (folder / "tokens").write_text("".join(logins))
        key.write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            *(f"--data-dir={folder}/etcd", f"--listen-peer-urls={peers}", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        )
        self._start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--secure-port={port}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=https://127.0.0.1", "--allow-privileged"),
            "--disable-admission-plugins=TaintNodesByCondition",
            "--kubelet-preferred-address-types=InternalIP",
            # So that `kubectl exec` reaches the kubelet as a WebSocket, and not as SPDY.
            "--feature-gates=TranslateStreamCloseWebsocketRequests=false",
        )
        until(self._is_ready, seconds=180)

    def _is_ready(self):
        assert all(process.poll() is None for process in self.processes), f"see {self.folder}"
        with contextlib.suppress(OSError):
            return self.api.request("GET", "/readyz").ok
        return False


class Bed:
    """One test's namespace."""

    def __init__(self, plane):
        self.plane, self.api, self.kubelet = plane, plane.api, plane.kubelet
        self.namespace = f"test-{next(NUMBERS)}"
        self.path = f"/api/v1/namespaces/{self.namespace}"
        self._seen_by_all = []
        self.kubeconfig = plane.kubeconfig_for(self.namespace)
        self.cluster = Cluster(f"context {CONTEXT}", self.namespace, CONTEXT)
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        until(lambda: self.api.tries("GET", f"{self.path}/serviceaccounts/default"), seconds=180)
        self.kubelet.namespaces.add(self.namespace)
        # On a system that it knows, gpulab would install packages in the container.
        self.kubelet.mounts["/etc/os-release"] = plane.folder / "os-release"
        (plane.folder / "os-release").write_text("ID=standin\n")

    def only_schedule(self):
        self.kubelet.namespaces.remove(self.namespace)

    def validate(self, *manifests):
        """Strictly, by the server, admission included. Returns its warnings."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        argv = self.cluster.command("create", "--dry-run=server", "--validate=strict", "-f", "-")
        done = subprocess.run(argv, input=listed, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def restrict(self):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.api("PATCH", self.path, {"metadata": {"labels": labels}})

    def pods(self):
        return self.api("GET", f"{self.path}/pods")["items"]

    def pod_in(self, phase, prefix=""):
        """Waits for one that is not being deleted."""

        def is_wanted(pod):
            about = pod["metadata"]
            is_named = about["name"].startswith(prefix) and "deletionTimestamp" not in about
            return is_named and pod["status"]["phase"] == phase

        return until(lambda: next(filter(is_wanted, self.pods()), None), seconds=180)

    def node_of(self, name):
        """Where the scheduler puts a pod, or None once it has found no place."""

        def decided():
            pod = self.api("GET", f"{self.path}/pods/{name}")
            return pod["status"].get("conditions") and pod

        return until(decided)["spec"].get("nodeName")

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api("POST", f"{self.path}/pods/{name}/eviction", eviction)

    def add_disk(self, claim, mode="ReadWriteOnce"):
        """What a provisioner would make for a claim of this name. Returns its folder."""
        spec = {
            "accessModes": [mode],
            "capacity": {"storage": "10Ti"},
            "csi": {"driver": "standin", "volumeHandle": f"{self.namespace}-{claim}"},
            "claimRef": {"namespace": self.namespace, "name": claim},
        }
        disk = {"metadata": {"name": f"{self.namespace}-{claim}"}, "spec": spec}
        self.api("POST", "/api/v1/persistentvolumes", disk)
        return self.kubelet.claim_folder(self.namespace, claim)

    def add_claim(self, name, mode="ReadWriteOnce"):
        """A bound one. Returns its folder."""
        folder, claims = self.add_disk(name, mode), f"{self.path}/persistentvolumeclaims"
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        self.api("POST", claims, {"metadata": {"name": name}, "spec": spec})
        until(lambda: self.api("GET", f"{claims}/{name}")["status"]["phase"] == "Bound")
        return folder

    def add_volume(self, disk, claim=None, policy="Delete", **source):
        """A PersistentVolume for one of Google's disks. That of pvc-UID is its claim's own."""
        handle = f"projects/p/zones/z/disks/{disk}"
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "20Gi"},
            "persistentVolumeReclaimPolicy": policy,
            **(source or {"csi": {"driver": "pd.csi.storage.gke.io", "volumeHandle": handle}}),
        }
        if claim:
            namespace, name = claim.split("/")
            spec["claimRef"] = {"namespace": namespace, "name": name, "uid": disk[len("pvc-") :]}
        made = {"pv.kubernetes.io/provisioned-by": spec.get("csi", {}).get("driver", "other.io/pd")}
        volume = {"metadata": {"name": disk, "annotations": made}, "spec": spec}
        self._seen_by_all.append(f"/api/v1/persistentvolumes/{disk}")
        self.api("POST", "/api/v1/persistentvolumes", volume)

    def add_load_balancer(self, name, **about):
        spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
        self._seen_by_all.append(f"{self.path}/services/{name}")
        self.api(
            "POST", f"{self.path}/services", {"metadata": {"name": name, **about}, "spec": spec}
        )

    def close(self):
        """The next test finds every GPU free, the usual nodes, and no disk or load balancer."""
        for path in self._seen_by_all:
            self.api.tries("DELETE", path)
            self.api.tries("PATCH", path, {"metadata": {"finalizers": None}})
        self.api("DELETE", self.path)
        self.kubelet.kill_all()
        self.kubelet.images.clear()
        self.kubelet.mounts.clear()
        self.api("DELETE", f"{self.path}/pods", {"gracePeriodSeconds": 0})
        for node in self.api("GET", "/api/v1/nodes")["items"]:
            if node["metadata"]["name"] not in NODES:
                self.api("DELETE", f"/api/v1/nodes/{node['metadata']['name']}")
