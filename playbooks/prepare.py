"""Make a host ready for a session. Whatever is already there is left as it is."""

from gpulab.errors import GpulabError
from gpulab.progress import stage, warn
from gpulab.project import read_sources
from playbooks.connect import Target

TRACER_SOURCES = ("src/*", "exports.map")


def check_host(target: Target) -> None:
    facts = target.facts
    if facts.gpu_problem and target.lab:
        raise GpulabError(
            "The lab's GPU driver does not work.",
            "Restart the VM, or replace it: pulumi destroy, then pulumi up.",
            facts.gpu_problem,
        )
    if facts.gpu_problem:
        warn(f"nvidia-smi fails here, so no GPU is used: {facts.gpu_problem.splitlines()[0]}")
    elif target.lab and not facts.gpus:
        warn("The lab has no NVIDIA driver, so its GPU is not used. Check its `image` setting.")
    if target.lab and facts.counters_restricted:
        warn("The boot script could not open the GPU's counters. Tracing does not need them.")


def install_tools(target: Target) -> None:
    """Only on our own labs. Elsewhere, the step that misses a tool names the fix."""
    present = {"g++": target.facts.has_compiler, "python3-venv": target.facts.has_venv}
    missing = [package for package, there in present.items() if not there]
    if target.lab and missing:
        with stage(f"Installing {' and '.join(missing)}") as show:
            target.agent.call("install-packages", show, names=missing)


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
