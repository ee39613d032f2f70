"""Debian packages, for hosts that we are allowed to change."""

from __future__ import annotations

import os
import time

from gpulab.errors import GpulabError
from gpulab.remote.commands import report, run

LOCK_WAIT_SECONDS = 600
UPDATE_ATTEMPTS = 20


def install(names: list[str]) -> None:
    sudo = ["sudo", "--non-interactive"] if os.geteuid() else []
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1", "apt-get"]
    apt += ["-o", f"DPkg::Lock::Timeout={LOCK_WAIT_SECONDS}"]
    advice = "Check the host's network and run this again."

    # A new VM's own updates hold the package lists, and `update` does not wait for that lock.
    for attempts_left in reversed(range(UPDATE_ATTEMPTS)):
        try:
            run([*apt, "update"], "apt-get update failed.", advice)
            break
        except GpulabError as error:
            if not attempts_left or "lock" not in error.evidence:
                raise
            report("waiting for another program to finish with apt")
            time.sleep(6)
    run(
        [*apt, "install", "--yes", "--no-install-recommends", *names],
        f"Could not install {', '.join(names)}.",
        advice,
    )
