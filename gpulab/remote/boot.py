#!/usr/bin/python3
"""A lab's boot script: open the GPU's counters to every user, and make that take effect.

It runs as root at every boot, from the VM's metadata, and so stands alone.
"""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

OPTION = "options nvidia NVreg_RestrictProfilingToAdminUsers=0\n"
OPTION_FILE = "etc/modprobe.d/gpulab-profiling.conf"
REBOOTED_FILE = "var/lib/gpulab/rebooted"


def log(message: str) -> None:
    print(f"gpulab boot: {message}", flush=True)


def succeeds(*argv: str) -> bool:
    try:
        return subprocess.run(argv, stdin=subprocess.DEVNULL).returncode == 0
    except OSError as error:
        log(str(error))
        return False


def counters_are_open(root: Path) -> bool:
    parameters = root / "proc/driver/nvidia/params"
    if not parameters.exists():
        succeeds("modprobe", "nvidia")
    live = parameters.read_text() if parameters.exists() else ""
    return re.search(r"^RmProfilingAdminOnly: *0", live, re.MULTILINE) is not None


def write_option(root: Path) -> None:
    path = root / OPTION_FILE
    if path.exists() and path.read_text() == OPTION:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(OPTION)
    # The driver may be loaded from the initramfs, which has its own copy of the options.
    if not succeeds("update-initramfs", "-u", "-k", "all"):
        log("could not rebuild the initramfs; the option may still apply")


def main(root: Path) -> int:
    write_option(root)
    rebooted = root / REBOOTED_FILE
    if counters_are_open(root):
        rebooted.unlink(missing_ok=True)
        log("GPU counters are open to all users")
        return 0
    if rebooted.exists():
        log("GPU counters are still restricted after a reboot; not trying another")
        return 1

    # The driver reads its options only as it loads, which it did before this script ran.
    rebooted.parent.mkdir(parents=True, exist_ok=True)
    rebooted.touch()
    log("rebooting once to reload the driver")
    return 0 if succeeds("systemctl", "reboot") else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "/")))
