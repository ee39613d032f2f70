"""A stand-in for every node's kubelet. It runs a pod's real commands as local processes.

A container has its own processes, host name and mounts, and otherwise this machine's files and
network. An image is a set of variables. Nothing is restarted, probed or limited.
"""

import base64
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.support import kubelet_server

CONTAINER = Path(__file__).with_name("kube_parts") / "container.py"
UNSHARE = ["unshare", "--map-root-user", "--uts", "--pid", "--mount-proc", "--kill-child"]
NSENTER = ["nsenter", "--user", "--preserve-credentials", "--uts", "--pid", "--mount", "--root"]
TICK_SECONDS = 0.05
ADDRESS = "127.0.0.1"  # of every pod


def expand(text, variables):
    """Kubernetes' own syntax: $(NAME) is replaced if it is known, and $$ is one dollar."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Container:
    def __init__(self, folder, plan):
        self.env, self.log = plan["env"], folder / "log"
        (folder / "root").mkdir(parents=True)
        reader, writer = os.pipe()
        plan |= {"root": str(folder / "root"), "started": writer}
        (folder / "plan.json").write_text(json.dumps(plan))
        with self.log.open("wb") as log, os.fdopen(reader) as started:
            self.process = subprocess.Popen(
                [*UNSHARE, sys.executable, "-IS", CONTAINER, folder / "plan.json"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                start_new_session=True,
            )
            os.close(writer)
            started.read(1)
        children = subprocess.run(
            ["ps", "-o", "pid=", "--ppid", str(self.process.pid)], capture_output=True
        )
        self.pid = int(children.stdout or 0)

    @property
    def exit_code(self):
        code = self.process.poll()
        return 128 - code if code and code < 0 else code

    def has(self, program):
        if "/" in program:
            return os.path.lexists(f"/proc/{self.pid}/root/{program}")
        return bool(shutil.which(program, path=self.env["PATH"]))

    def exec(self, argv):
        enter = [shutil.which("nsenter"), *NSENTER[1:], "--wd", f"--target={self.pid}"]
        pipe = subprocess.PIPE
        return subprocess.Popen([*enter, *argv], env=self.env, stdin=pipe, stdout=pipe, stderr=pipe)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.pid and self.exit_code is None:
                os.kill(self.pid if number == signal.SIGTERM else self.process.pid, number)


class Pod(threading.Thread):
    def __init__(self, kubelet, pod):
        super().__init__(daemon=True)
        self.kubelet, self.api, self.pod, self.spec = kubelet, kubelet.api, pod, pod["spec"]
        self.namespace, self.pod_name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.pod_name}"
        self.folder = kubelet.folder / pod["metadata"]["uid"]
        self.containers, self.waiting, self.reason = {}, {}, None
        self.kill_at, self.reported, self.has_vanished = None, None, False
        self.is_deleted = threading.Event()
        self.deadline = time.monotonic() + self.spec.get("activeDeadlineSeconds", float("inf"))

    def end(self, grace_seconds):
        kill_at = time.monotonic() + grace_seconds
        self.kill_at = min(self.kill_at or kill_at, kill_at)

    def vanish(self):
        """With its node: no SIGTERM, and no word of its end until it is deleted."""
        self.has_vanished = True
        for container in self.containers.values():
            container.signal(signal.SIGKILL)

    def volume(self, name):
        """Its folder on this machine."""
        volume = next(each for each in self.spec["volumes"] if each["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            return self.kubelet.claim_folder(self.namespace, claim["claimName"])
        folder = self.folder / "volumes" / name
        if not folder.exists():
            source = volume.get("configMap") or volume.get("secret") or volume.get("projected", {})
            kind, files = "secrets" if "secret" in volume else "configmaps", {}
            parts = [each["configMap"] for each in source.get("sources", [])]
            for part in parts or filter(None, [source]):
                with contextlib.suppress(*[FileNotFoundError] if part.get("optional") else []):
                    data = self._data(kind, part.get("name") or part["secretName"])
                    items = part.get("items") or [{"key": key, "path": key} for key in data]
                    files |= {item["path"]: data[item["key"]] for item in items}
            folder.mkdir(parents=True)
            for path, content in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
                (folder / path).chmod(source["defaultMode"])
        return folder

    def run(self):
        has_run = self._initialise() and all(map(self._start, self.spec["containers"]))
        main = [self.containers.get(each["name"]) for each in self.spec["containers"]]
        if has_run:
            stays = self.spec["restartPolicy"] == "Always"
            self._wait("Running", lambda: not stays and all(c.exit_code is not None for c in main))
        self._stop()
        if self.has_vanished:
            self.is_deleted.wait()
        has_succeeded = has_run and not self.reason and not any(c.exit_code for c in main)
        self._report("Succeeded" if has_succeeded else "Failed")
        self.is_deleted.wait()
        uid = {"uid": self.pod["metadata"]["uid"]}
        self.api.tries("DELETE", self.path, {"gracePeriodSeconds": 0, "preconditions": uid})
        shutil.rmtree(self.folder, ignore_errors=True)

    def _initialise(self):
        for each in self.spec.get("initContainers", []):
            if not self._start(each):
                return False
            container = self.containers[each["name"]]
            if each.get("restartPolicy") != "Always":
                self._wait("Pending", lambda c=container: c.exit_code is not None)
                if container.exit_code != 0:
                    return False
        return True

    def _wait(self, phase, condition):
        while not condition() and self.kill_at is None:
            self._report(phase)
            if time.monotonic() > self.deadline:
                self.reason = "DeadlineExceeded"
                self.end(0)
            time.sleep(TICK_SECONDS)
        return self.kill_at is None

    def _stop(self):
        """In the reverse of the order of starting, as sidecars are."""
        self.end(self.spec["terminationGracePeriodSeconds"])
        for container in reversed(self.containers.values()):
            container.signal(signal.SIGTERM)
            while container.exit_code is None and time.monotonic() < self.kill_at:
                time.sleep(TICK_SECONDS)
            container.signal(signal.SIGKILL)
            container.process.wait()

    def _start(self, container):
        name, plan = container["name"], {}

        def is_planned():
            image = container["image"]
            if self.kubelet.images.get(image, {}) is None:
                message = f'Back-off pulling image "{image}": not found'
                self.waiting[name] = {"reason": "ImagePullBackOff", "message": message}
                return False
            try:
                plan.update(self._plan(container))
            except FileNotFoundError as missing:
                self.waiting[name] = {"reason": "ContainerCreating", "message": str(missing)}
            return bool(plan)

        if self._wait("Pending", is_planned):
            self.containers[name] = Container(self.folder / "containers" / name, plan)
        return name in self.containers

    def _plan(self, container):
        own = self._variables(container)
        (self.folder / "home").mkdir(parents=True, exist_ok=True)
        hostname = self.spec.get("hostname") or self.pod_name
        usual = {"HOSTNAME": hostname, **dict.fromkeys(["HOME", "TMPDIR"], f"{self.folder}/home")}
        image = self.kubelet.images.get(container["image"], {})
        files = {"/etc/hosts": self._hosts(hostname)} | self.kubelet.mounts
        mounts = [[path, str(source), True] for path, source in files.items()]
        for mount in container.get("volumeMounts", []):
            if not mount["name"].startswith("kube-api-access"):
                part = mount.get("subPath") or expand(mount.get("subPathExpr", ""), own)
                source = self.volume(mount["name"]) / part
                if not source.exists():
                    source.mkdir(parents=True)
                mounts.append([mount["mountPath"], str(source), mount.get("readOnly", False)])
        argv = [*container.get("command", []), *container.get("args", [])]
        return {
            "argv": [expand(word, own) for word in argv],
            "env": self.kubelet.variables | usual | image | own,
            "cwd": container.get("workingDir") or usual["HOME"],
            "hostname": hostname,
            "mounts": mounts,
        }

    def _hosts(self, hostname):
        """A file in place of the cluster's DNS."""
        services = self.api.tries("GET", f"/api/v1/namespaces/{self.namespace}/services") or {}
        names = [each["metadata"]["name"] for each in services.get("items", [])]
        (self.folder / "hosts").write_text(f"{ADDRESS} localhost {hostname} {' '.join(names)}\n")
        return self.folder / "hosts"

    def _variables(self, container):
        variables = {}
        for source in container.get("envFrom", []):
            kind, key = ("secrets", "secretRef") if "secretRef" in source else ("configmaps", "")
            data = self._data(kind, source[key or "configMapRef"]["name"])
            variables |= {name: value.decode() for name, value in data.items()}
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {})
            if field := source.get("fieldRef"):
                value = self.pod | {"status": {"podIP": ADDRESS}}
                for plain, quoted in re.findall(r"(\w+)|\['(.*?)'\]", field["fieldPath"]):
                    value = value.get(plain or quoted, "")
            elif key := source.get("secretKeyRef") or source.get("configMapKeyRef"):
                kind = "secrets" if "secretKeyRef" in source else "configmaps"
                value = self._data(kind, key["name"])[key["key"]].decode()
            else:
                value = expand(variable.get("value", ""), variables)
            variables[variable["name"]] = value
        return variables

    def _data(self, kind, name):
        found = self.api.tries("GET", f"/api/v1/namespaces/{self.namespace}/{kind}/{name}")
        if not found:
            raise FileNotFoundError(f'{kind[:-1]} "{name}" not found')
        decode = base64.b64decode if kind == "secrets" else str.encode
        binary = {key: base64.b64decode(text) for key, text in found.get("binaryData", {}).items()}
        return binary | {key: decode(text) for key, text in found.get("data", {}).items()}

    def _report(self, phase):
        status = {"phase": phase, "reason": self.reason, "podIP": ADDRESS}
        status["conditions"] = [{"type": "Ready", "status": str(phase == "Running")}]
        for key, kind in [("initContainer", "initContainers"), ("container", "containers")]:
            status[f"{key}Statuses"] = [self._status(each) for each in self.spec.get(kind, [])]
        if status != self.reported:
            self.reported = status
            patch = {"metadata": {"uid": self.pod["metadata"]["uid"]}, "status": status}
            self.api.tries("PATCH", f"{self.path}/status", patch)

    def _status(self, spec):
        container = self.containers.get(spec["name"])
        state = {"waiting": self.waiting.get(spec["name"], {"reason": "PodInitializing"})}
        if container and (code := container.exit_code) is not None:
            state = {"terminated": {"exitCode": code, "reason": "Error" if code else "Completed"}}
        elif container:
            state = {"running": {}}
        fixed = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
        return fixed | {"state": state, "ready": "running" in state}


class Kubelet:
    def __init__(self, api, folder, variables, certificate, key):
        self.api, self.folder, self.variables = api, folder, variables
        self.images = {}  # name: its variables, or None for one that cannot be pulled
        self.mounts = {}  # what every container sees: path there, path here
        self.namespaces = set()  # elsewhere, pods are scheduled and never started
        self.pods = {}
        self.server = kubelet_server.serve(self, certificate, key)
        threading.Thread(target=self._watch, daemon=True).start()

    def pod(self, namespace, name):
        wanted, pods = (namespace, name), reversed([*self.pods.values()])
        return next((pod for pod in pods if (pod.namespace, pod.pod_name) == wanted), None)

    def container(self, namespace, pod, name):
        found = self.pod(namespace, pod)
        return found and found.containers.get(name)

    def claim_folder(self, namespace, claim):
        folder = self.folder / "claims" / namespace / claim
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def kill_all(self):
        for pod in list(self.pods.values()):
            pod.end(0)
            for container in list(pod.containers.values()):
                container.signal(signal.SIGKILL)

    def _watch(self):
        for change, pod in self.api.watch("/api/v1/pods"):
            about = pod["metadata"]
            is_ours = pod["spec"].get("nodeName") and about["namespace"] in self.namespaces
            if is_ours and about["uid"] not in self.pods:
                self.pods[about["uid"]] = Pod(self, pod)
                self.pods[about["uid"]].start()
            if about["uid"] in self.pods and (change == "DELETED" or "deletionTimestamp" in about):
                self.pods[about["uid"]].end(about.get("deletionGracePeriodSeconds", 0))
                self.pods[about["uid"]].is_deleted.set()
