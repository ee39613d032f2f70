"""A stand-in for Google Cloud: it keeps resources, answers the Compute API, and its VMs are sshds.

It also makes the keys of pulumi-tls, whose plugin cannot be installed without GitHub.
"""

import itertools
import json
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import sshd

INSTANCE = "gcp:compute/instance:Instance"
SERVICE = "gcp:projects/service:Service"
KEY = "tls:index/privateKey:PrivateKey"
TOKEN = "stand-in-token"
INSTANCE_URL = re.compile(r"/compute/v1/projects/(.+)/zones/(.+)/instances/([^/?]+)(/getGuest)?")


class Cloud:
    def __init__(self, folder, project, vm_variables):
        self.folder, self.project, self.vm_variables = folder, project, vm_variables
        self.resources = {}
        self.api_enabled = False
        self.ssh_port = sshd.free_port()
        self.vm = self.address = self.started = None
        self.requests_until_host_keys = 0
        self._addresses = (f"127.0.0.{last}" for last in itertools.count(2))
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.cloud = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        if self.vm:
            self.vm.stop()

    def only(self, kind):
        (found,) = [outputs for (k, _), outputs in self.resources.items() if k.endswith(kind)]
        return found

    def preempt(self):
        self.vm.stop()
        self.address = None
        self.only(INSTANCE).update(currentStatus="TERMINATED", desiredStatus="TERMINATED")

    def create(self, kind, inputs):
        outputs = self.resources[kind, inputs["name"]] = dict(inputs)
        self.api_enabled |= kind == SERVICE
        assert self.api_enabled or not kind.startswith("gcp:compute"), "the API is not enabled"
        if kind == KEY:
            private, public = sshd.new_key()
            outputs.update(privateKeyOpenssh=private, publicKeyOpenssh=public + "\n")
        if kind == INSTANCE:
            user, key = inputs["metadata"]["ssh-keys"].split(":")
            assert user == sshd.USER
            self.vm = sshd.Sshd(self.folder / inputs["name"], key, self.vm_variables, self.ssh_port)
            self.boot()
        return outputs

    def read(self, kind, name):
        return self.resources.get((kind, name))

    def update(self, kind, inputs):
        outputs = self.resources[kind, inputs["name"]]
        outputs.update(inputs)
        if outputs.get("currentStatus") == "TERMINATED" and inputs["desiredStatus"] == "RUNNING":
            self.boot()
        return outputs

    def delete(self, kind, name):
        outputs = self.resources.pop((kind, name))
        if kind == INSTANCE:
            self.vm.stop()
        if kind == SERVICE and outputs.get("disableOnDestroy", True):
            self.api_enabled = False

    def boot(self):
        """Like Google, it hands out a new address at each start."""
        self.address, self.started = next(self._addresses), datetime.now(UTC)
        self.vm.start(self.address)
        self.only(INSTANCE)["currentStatus"] = "RUNNING"

    def compute_api(self, path):
        project, zone, name, guest_attributes = INSTANCE_URL.match(path).groups()
        instance = self.resources.get((INSTANCE, name))
        if not instance or (project, zone) != (self.project, instance["zone"]):
            return None
        if not guest_attributes:
            access = {"natIP": self.address} if self.address else {}
            return {
                "status": instance["currentStatus"],
                "lastStartTimestamp": self.started.isoformat(timespec="milliseconds"),
                "networkInterfaces": [{"accessConfigs": [access]}],
            }
        self.requests_until_host_keys -= 1
        if (
            instance["metadata"].get("enable-guest-attributes") != "TRUE"
            or self.requests_until_host_keys >= 0
        ):
            return None
        algorithm, key = self.vm.host_key.split()
        return {
            "queryValue": {"items": [{"namespace": "hostkeys", "key": algorithm, "value": key}]}
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(200, getattr(self.server.cloud, self.path.split("/")[-1])(**arguments))

    def do_GET(self):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(401, {"error": {"message": "Invalid Credentials"}})
        found = self.server.cloud.compute_api(self.path)
        return self._answer(200 if found else 404, found)

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
