"""What a session needs in the host's cache: environments and the tracer. Each is made once."""

from gpulab.progress import stage
from gpulab.project import read_sources
from playbooks.connect import Target

TRACER_SOURCES = ("src/*", "exports.map")


def workload_pins(on_gpu: bool) -> list[str]:
    return pins("cuda.txt" if on_gpu else "cpu.txt")


def pins(lock_file: str) -> list[str]:
    (lock,) = read_sources("workloads/requirements", lock_file).values()
    return [line for line in lock.splitlines() if line and not line.startswith("#")]


def workload_python(target: Target, pins: list[str]) -> str:
    with stage("Preparing the workload's environment (minutes, the first time)") as show:
        return str(target.agent.call("environment", show, name="workload", pins=pins))


def build_tracer(target: Target) -> dict[str, str]:
    """The library's path on the host, and what it was built from."""
    with stage("Building the tracer") as show:
        sources = read_sources("native", *TRACER_SOURCES)
        return dict(target.agent.call("build", show, sources=sources))
