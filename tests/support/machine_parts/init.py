"""Process 1 of a throw-away machine: it makes the root, then boots it, again and again.

The root is an overlay of this machine's, with every write kept in memory. Processes, /dev,
/proc/sys and apt's folders are its own, and it can neither load a module nor reboot for real.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

STATE = Path("/var/lib/standin")
OPTION = "NVreg_RestrictProfilingToAdminUsers="


def run(*argv):
    subprocess.run(list(map(str, argv)), check=True)


def empty(folder):
    folder.mkdir(parents=True, exist_ok=True)
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)


def enter_root(scratch, mounts):
    empty(scratch)
    root = scratch / "root"
    for number, mount in enumerate(sorted(mounts)):
        upper, work, target = (
            scratch / f"upper{number}",
            scratch / f"work{number}",
            f"{root}{mount}",
        )
        for folder in (upper, work, Path(target)):
            folder.mkdir(parents=True, exist_ok=True)
        options = f"lowerdir={mount},upperdir={upper},workdir={work}"
        run("mount", "-t", "overlay", "-o", options, "overlay", target)
    run("mount", "-t", "proc", "proc", root / "proc")
    for name in ("dev", "proc/sys", "proc/driver", "run", "dev/shm"):
        empty(root / name)
    for name in ("null", "zero", "random", "urandom", "tty"):
        (root / "dev" / name).touch()
        run("mount", "--bind", f"/dev/{name}", root / "dev" / name)
    (root / "dev/pts").mkdir()
    run("mount", "-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", root / "dev/pts")
    (root / "dev/ptmx").symlink_to("pts/ptmx")
    (root / "dev/fd").symlink_to("/proc/self/fd")
    os.chroot(root)
    os.chdir("/")


def install(plan):
    for folder in plan["emptied"]:
        empty(Path(folder))
    for archive in plan["archives"]:
        run("tar", "--extract", "--keep-directory-symlink", "--file", archive, "--directory", "/")
    for name, text in plan["files"].items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    for command in plan["commands"]:
        run(*command)


def load_driver():
    """Real kmod says which options the module would get; the last value wins, as in the kernel."""
    config = subprocess.run(["modprobe", "--showconfig"], capture_output=True, text=True).stdout
    lines = [line.split() for line in config.splitlines() if line.startswith("options nvidia ")]
    values = [word.removeprefix(OPTION) for line in lines for word in line if OPTION in word]
    write("/proc/driver/nvidia/params", f"RmProfilingAdminOnly: {(values or ['1'])[-1]}\n")
    run("nvidia-smi", "--standin-boot")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def boot(sshd):
    write("/run/systemd/system/state", "starting")
    write("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    write("/proc/sys/kernel/perf_event_paranoid", "4\n")
    for path in sorted(Path("/etc/sysctl.d").glob("*.conf")):
        key, _, value = path.read_text().partition("=")
        write(f"/proc/sys/{key.strip().replace('.', '/')}", value.strip())
    load_driver()
    subprocess.Popen(sshd)
    with (STATE / "console").open("a") as console:
        for program in sorted((STATE / "at-boot").iterdir()):
            subprocess.run([program], stdout=console, stderr=console)
    if not (STATE / "rebooting").exists():
        write("/run/systemd/system/state", "running")


def shut_down():
    time.sleep(float((STATE / "rebooting").read_text() or 0))
    os.kill(-1, signal.SIGKILL)  # every other process of this PID namespace
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    shutil.rmtree("/run/standin", ignore_errors=True)
    write("/run/systemd/system/state", "starting")
    (STATE / "rebooting").unlink()


def main():
    assert os.getpid() == 1, "this runs only in namespaces of its own"
    plan = json.loads(Path(sys.argv[1]).read_text())
    enter_root(Path(plan["scratch"]), plan["mounts"])
    install(plan)
    while True:
        boot(plan["sshd"])
        while not (STATE / "rebooting").exists():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
            time.sleep(0.02)
        shut_down()


main()
