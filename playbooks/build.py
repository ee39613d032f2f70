"""invoke build: a tracer that loads on this host and, if it can be had, in any container."""

import platform

from gpulab.hosts.local import LocalHost
from playbooks.targets import portable
from playbooks.targets.connect import connect
from playbooks.targets.prepare import build_tracer


def build(host: str) -> dict[str, str]:
    with connect(host) as target:
        is_here = isinstance(target.agent.host, LocalHost) and platform.system() == "Linux"
        return build_tracer(target, portable.native_compiler() if is_here else None)
