"""Pick the host for a session and get the agent onto it."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from gpulab.errors import GpulabError
from gpulab.hosts.agent import Agent
from gpulab.hosts.base import HostUnreachable, OnLine
from gpulab.hosts.local import LocalHost
from gpulab.lab.outputs import Lab
from gpulab.lab.stack import OR_LOCAL, selected_lab
from gpulab.progress import say, stage
from gpulab.session.manifest import HostFacts

# A VM this young may still be booting, or rebooting for the driver option.
BOOT_SECONDS = 600
STARTING = ("PROVISIONING", "STAGING", "REPAIRING")


@dataclass(frozen=True)
class Target:
    agent: Agent
    facts: HostFacts
    lab: Lab | None


@contextmanager
def connect(host: str | None) -> Iterator[Target]:
    """--host, else the selected stack's lab, else this machine."""
    stack_name, lab = (None if host else selected_lab()) or ("", None)
    if lab:
        name = f"lab {stack_name}"
        say(f"Host: {name} ({lab.gpu} in {lab.zone}, about ${lab.hourly_price_usd:.2f} an hour)")
        with stage("Connecting") as show:
            agent = _reach_lab(name, lab, show)
    elif host and host != "local":
        from gpulab.hosts.ssh import SshHost

        say(f"Host: {host}")
        agent = Agent(SshHost.from_target(host))
    else:
        say("Host: this machine" + ("" if host else " (no lab is up)"))
        agent = Agent(LocalHost())
    with closing(agent.host):
        yield Target(agent, HostFacts.model_validate(agent.call("facts")), lab)


def _reach_lab(name: str, lab: Lab, show: OnLine) -> Agent:
    from gpulab.hosts.ssh import LoginRefused, SshHost
    from gpulab.lab.google import Compute

    compute = Compute(lab)
    deadline = time.monotonic() + BOOT_SECONDS
    while True:
        vm = compute.vm()
        if vm is None:
            raise GpulabError(
                f"The VM of {name} is gone.", f"`pulumi up` makes another. {OR_LOCAL}"
            )
        if vm.status not in ("RUNNING", *STARTING):
            raise GpulabError(
                f"The VM of {name} is stopped: it was preempted, or reached its run limit.",
                f"`pulumi up` starts it again, with its disk. {OR_LOCAL}",
            )
        try:
            host_keys = compute.host_keys() if vm.status == "RUNNING" and vm.address else []
            if not host_keys:
                raise HostUnreachable("The VM has not published its host keys.", "")
            key = lab.ssh_private_key.get_secret_value()
            agent = Agent(SshHost.with_keys(name, f"{lab.ssh_user}@{vm.address}", key, host_keys))
            agent.call("await-boot", show)
            return agent
        except (HostUnreachable, LoginRefused) as error:
            is_old = vm.status == "RUNNING" and vm.seconds_since_start > BOOT_SECONDS
            if is_old or time.monotonic() > deadline:
                raise GpulabError(
                    f"The VM of {name} is running, and billing, but cannot be reached.",
                    f"Check that sshRanges includes your address, or `pulumi destroy`. {OR_LOCAL}",
                    error.cause,
                ) from error
            show("waiting for the VM to boot")
            time.sleep(2)
