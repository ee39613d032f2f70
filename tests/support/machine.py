"""A throw-away Ubuntu host with real sshd, sudo, apt and kmod. The GPU and reboot are stand-ins.

Tests get one from machine_fixtures.py. See machine_parts/init.py for what confines it.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from gpulab.lab.stack_outputs import Lab
from gpulab.project import project_root
from playbooks.targets.connect import connect
from tests import host_programs, programs
from tests.support import sshd

PARTS = Path(__file__).with_name("machine_parts")
STATE = "/var/lib/standin"
USER, UID, HOME = "worker", 61234, "/home/a worker's"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
EMPTIED = [
    *("/etc/apt", "/var/lib/apt", "/var/cache/apt", "/var/lib/dpkg", "/etc/sudoers.d", STATE),
    *("/etc/modprobe.d", "/etc/sysctl.d", "/etc/systemd/system", "/var/lib/gpulab", "/opt/nvidia"),
    *("/usr/local/sbin", "/var/empty"),
]
APT_FOLDERS = [
    *(f"/etc/apt/{name}.d" for name in ("apt.conf", "preferences", "sources.list")),
    *("/var/lib/apt/lists/partial", "/var/cache/apt/archives/partial"),
    *("/var/lib/dpkg/info", "/var/lib/dpkg/updates", f"{STATE}/at-boot", f"{HOME}/.ssh"),
]


STARTUP_SCRIPT = f"{STATE}/at-boot/startup-script"


def until(condition, seconds=60):
    """The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


class Machine:
    def __init__(self, folder, public_key, mirror, cuda, card, gpus, sudo, files, variables):
        self.port, self.mirror = sshd.free_port(), mirror
        self.target = f"{USER}@127.0.0.1:{self.port}"
        host_key, self.host_key = sshd.new_key()
        home, prefix = host_programs.GPULAB_HOME, programs.location("sshd")
        python, models = Path(sys.executable).resolve(), programs.location("models")
        variables = {
            **{k: v for k, v in os.environ.items() if k.lower().endswith("_proxy")},
            **{name: os.environ[name] for name in ("GCE_METADATA_HOST", "PIP_NO_INDEX")},
            "HF_HOME": str(models),
            "HF_HUB_OFFLINE": "1",
            "GPULAB_HOME": str(home),
            "GPULAB_CUPTI": f"{cuda}/libcupti.so.13",
            "LD_LIBRARY_PATH": str(cuda),
            "PATH": PATH,
            **variables,
        }
        gpu = {"mig": False, "pending": False, "slices": []}
        server = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": f"{STATE}/host_key",
            "AuthorizedKeysFile": f"{STATE}/authorized_keys",
            "PerSourcePenalties": "no",
            "StrictModes": "no",
            "PidFile": "none",
            "Subsystem": "sftp internal-sftp",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in variables.items()),
        }
        seen = [home, prefix, python, cuda, models]
        of_runs = ("notes", "sessions", "notebooks", "agents", "files", "code", "work")
        private = [home / name for name in of_runs]
        locks = [lock for lock in home.glob("*/.*.lock") if lock.parent not in private]
        owned = [HOME, home, *private, *home.glob("*/"), *locks]
        plan = {
            "scratch": str(folder / "scratch"),
            "mounts": sorted({"/", *(str(_mount_of(path)) for path in [*seen, project_root()])}),
            "emptied": [*EMPTIED, *map(str, private)],
            "archives": [str(path) for path in host_programs.debs().glob("*.tar")],
            "files": {
                "/etc/os-release": 'NAME="Ubuntu"\nID=ubuntu\nVERSION_ID="24.04"\n',
                "/etc/passwd": "root:x:0:0::/root:/bin/bash\nsshd:x:99:99::/:/bin/false\n"
                f"_apt:x:98:99::/:/bin/false\n{USER}:x:{UID}:{UID}::{HOME}:/bin/bash\n",
                "/etc/shadow": f"root:*:1::::::\n{USER}:*:1::::::\n",
                "/etc/hosts": f"127.0.0.1 localhost {socket.gethostname()}\n",
                "/etc/sudoers": f'Defaults secure_path="{PATH}"\n'
                + (f"{USER} ALL=(ALL) NOPASSWD: ALL\n" if sudo else ""),
                "/etc/apt/sources.list": f"deb [trusted=yes] {mirror}/ubuntu/ /\n",
                "/var/lib/dpkg/status": "",
                "/usr/local/sbin/systemctl": _script("systemctl.py"),
                "/usr/local/sbin/nvidia-smi": _script("nvidia_smi.py"),
                "/usr/local/sbin/update-initramfs": "#!/bin/sh\n"
                f'echo update-initramfs "$@" >> {STATE}/commands\n',
                f"{STATE}/gpus.json": json.dumps(
                    {"card": card, "driver": "580.95.05", "gpus": [gpu] * gpus}
                ),
                f"{STATE}/sshd_config": "".join(f"{k} {v}\n" for k, v in server.items()),
                f"{STATE}/host_key": host_key,
                f"{STATE}/authorized_keys": public_key,
                f"{STATE}/commands": "",
                **files,
            },
            "commands": [
                ["mkdir", "-p", *APT_FOLDERS],
                ["ln", "-s", str(python), "/usr/local/sbin/python3"],
                ["chmod", "600", f"{STATE}/host_key"],
                ["chmod", "o+rx", *{str(up) for path in seen for up in (path, *path.parents)}],
                ["chown", str(UID), *map(str, owned)],
                ["rm", "-f", "/usr/bin/nvtop", f"{home}/jupyter.log"],
            ],
            "sshd": [
                f"{prefix}/bin/sshd",
                "-D",
                "-f",
                f"{STATE}/sshd_config",
                "-E",
                f"{STATE}/log",
            ],
        }
        (folder / "plan.json").write_text(json.dumps(plan))
        self._env = {name: variables[name] for name in ("PATH", "GCE_METADATA_HOST")}
        self._powerless = ["setpriv", "--bounding-set", "-sys_boot,-sys_module"]
        argv = [*self._powerless, "unshare", "--mount", "--pid", "--ipc", "--kill-child"]
        argv += [python, "-IS", PARTS / "init.py", folder / "plan.json"]
        self._process = subprocess.Popen(argv, env=self._env, stdout=subprocess.DEVNULL)
        self._init = until(lambda: sshd.children(self._process.pid))[0]

    @contextlib.contextmanager
    def connect(self, as_lab=False):
        """To the playbooks, a lab differs from another host only in having a `lab`."""
        with connect(self.target) as target:
            yield replace(target, lab=Lab.model_construct()) if as_lab else target

    def await_boot(self):
        def is_up():
            assert self._process.poll() is None, "the machine's init has ended"
            with contextlib.suppress(OSError):
                if self.read("/run/systemd/system/state") == "running":
                    socket.create_connection(("127.0.0.1", self.port)).close()
                    return True
            return False

        until(is_up)
        return self

    def start(self, *argv, **options):
        """A program inside, as root."""
        enter = ["nsenter", f"--target={self._init}", "--mount", "--pid", "--ipc", "--root", "--wd"]
        return subprocess.Popen([*self._powerless, *enter, *argv], env=self._env, **options)

    def run(self, *argv, text=None, check=True):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.start(*argv, text=True, **pipes) as process:
            output = process.communicate(text)[0]
        assert not (check and process.returncode), output
        return output

    def read(self, path):
        return Path(f"/proc/{self._init}/root{path}").read_text()

    def write(self, path, text):
        self.run("tee", f"{path}.written", text=text)
        self.run("mv", f"{path}.written", path)

    def reboot(self):
        self.run("systemctl", "reboot", check=False)
        self.await_boot()

    def commands(self, word):
        """What the stand-ins for systemctl and update-initramfs were asked to do."""
        return [line for line in self.read(f"{STATE}/commands").splitlines() if word in line]

    def set_gpus(self, **changes):
        self.write(f"{STATE}/gpus.json", json.dumps(self._gpus() | changes))

    def slices(self):
        """For each GPU, the (profile ID, start) of its usable slices, or None with MIG off."""
        return [
            [(s["id"], s["start"]) for s in gpu["slices"] if s["usable"]] if gpu["mig"] else None
            for gpu in self._gpus()["gpus"]
        ]

    def counters_are_open(self):
        return self.read("/proc/driver/nvidia/params") == "RmProfilingAdminOnly: 0\n"

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _gpus(self):
        return json.loads(self.read(f"{STATE}/gpus.json"))


def _mount_of(path):
    return next(folder for folder in (path, *path.parents) if folder.is_mount())


def _script(name):
    return f"#!/usr/bin/python3 -IS\n{(PARTS / name).read_text()}"
