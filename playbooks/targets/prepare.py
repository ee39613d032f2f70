"""What a session needs in the host's cache: environments and the tracer. Each is made once."""

import base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpulab.common.cache import digest
from gpulab.errors import INVOKE, GpulabError, HostUnreachable
from gpulab.progress import stage, warn
from gpulab.project import read_sources
from gpulab.remote import files
from gpulab.remote.provision import apt, smoke_test, tracer_build
from gpulab.remote.workspace import venvs
from gpulab.session.manifest import Workload
from playbooks.targets import portable
from playbooks.targets.portable import TRACER_SOURCES
from playbooks.targets.target import Target, facts_of

SAMPLER_SOURCES = (
    *(f"src/{name}.cpp" for name in ("sampler*", "format", "guest", "recorder", "segments")),
    *("src/*.h", "exports.map"),
)
GET_HEADERS = f"`{INVOKE} setup` installs them; so does: sudo apt install python3-dev gcc"
T = TypeVar("T")


def workload_pins(on_gpu: bool) -> list[str]:
    return pins("cuda.txt" if on_gpu else "cpu.txt")


def pins(lock_file: str) -> list[str]:
    (lock,) = read_sources("workloads/requirements", lock_file).values()
    return [line for line in lock.splitlines() if line and not line.startswith("#")]


def workload_python(target: Target, pins: list[str]) -> str:
    with target.stage("Preparing the workload's environment (minutes, the first time)") as show:
        return target.agent.follow(show, venvs.make, name="workload", pins=pins)


def python_for(target: Target, workload: Workload) -> str:
    """Return --python, or else the pinned environment, with any versions that were recorded."""
    if workload.python:
        return target.agent.call(venvs.find_python, name=workload.python)
    if target.pod and _image_serves(target, workload):
        return target.agent.call(venvs.find_python, name="python3")
    usual = workload_pins(bool(target.facts.gpus))
    are_usual = _versions(usual).items() <= _versions(workload.packages).items()
    recorded = [] if are_usual else workload.packages
    return as_recorded(recorded, lambda versions: workload_python(target, versions or usual))


def _image_serves(target: Target, workload: Workload) -> bool:
    """Return whether the image's own packages will do: the pinned ones take minutes in each pod."""
    present = _versions(packages_of(target, "python3"))
    needed = {"torch", "numpy", *(["transformers"] if workload.weights else [])}
    return needed <= set(present) and _versions(workload.packages).items() <= present.items()


def complete_image(target: Target) -> Target:
    """Install in a pod what its image lacks. Without root, a later step names what is missing."""
    facts = target.facts
    wanted = {
        "python3-venv": not facts.has_venv,
        "python3-dev": facts.gpus and not facts.has_python_headers,
        "g++": facts.gpus and not facts.has_compiler,
    }
    if not (target.pod and (names := [name for name in wanted if wanted[name]])):
        return target
    try:
        with stage(f"Installing {', '.join(names)}") as show:
            target.agent.follow(show, apt.install, names=names)
    except HostUnreachable:
        raise
    except GpulabError as error:
        warn(f"{error.cause} That takes root in the pod, and apt with a network.")
    return replace(target, facts=facts_of(target.agent))


def without_triton(target: Target, python: str, path_first: Sequence[str] = ()) -> dict[str, str]:
    """Return the variables that keep plain PyTorch away from Triton, if that cannot compile."""
    if not target.facts.gpus or target.agent.call(venvs.can_run_triton, python, list(path_first)):
        return {}
    warn(f"The host lacks Python.h or gcc, so PyTorch will run without Triton. {GET_HEADERS}")
    return {"TORCH_DISABLE_NATIVE_JIT": "1"}


def as_recorded(versions: list[str], install: Callable[[list[str]], T]) -> T:
    """Install these versions, or if they cannot be had, whichever come by themselves."""
    try:
        return install(versions)
    except GpulabError as error:
        if isinstance(error, HostUnreachable) or not versions:
            raise
    warn("The recorded versions of the packages cannot be installed here. Using today's.")
    return install([])


def packages_of(
    target: Target, python: str, path_first: Sequence[str] = (), cwd: str | None = None
) -> list[str]:
    """List as NAME==VERSION what an interpreter on the host has, for `Workload.packages`."""
    return target.agent.call(venvs.installed, python, list(path_first), cwd)


def _versions(pins: Sequence[str]) -> dict[str, str]:
    """Return the versions, by name, of the packages that every platform has."""
    versions: dict[str, str] = {}
    for pin in pins:
        with suppress(InvalidRequirement):
            if not (parsed := Requirement(pin)).marker:
                versions[canonicalize_name(parsed.name)] = str(parsed.specifier)
    return versions


def build_tracer(target: Target, compiler: str | None = None) -> dict[str, str]:
    """Build the tracer if need be, and return its path on the host and what it was built from."""
    sources = read_sources("native", *TRACER_SOURCES)
    if target.pod:
        try:
            return _send_tracer(target) | {"source_hash": digest(sources)}
        except GpulabError as error:
            if isinstance(error, HostUnreachable) or not target.facts.has_compiler:
                raise
            warn(f"{error.cause} So the tracer is built in the pod.")
    with target.stage("Building the tracer") as show:
        return target.agent.follow(show, tracer_build.build, sources=sources, compiler=compiler)


def _send_tracer(target: Target) -> dict[str, str]:
    """Give a pod the tracer that this machine built, with a libcupti in case its image has none."""
    built = portable.payload(target.facts.machine)
    libraries = dict(built.libraries)
    drivers = [int(gpu.driver.partition(".")[0]) for gpu in target.facts.gpus]
    cuda = "13" if min(drivers) >= smoke_test.FIRST_CUDA_13_DRIVER else "12"
    try:
        libraries |= portable.libcupti(target.facts.machine, cuda)
    except GpulabError as error:
        warn(f"{error.cause} So the image needs a libcupti of its own, as PyTorch's has.")
    encoded = {name: base64.b64encode(content).decode() for name, content in libraries.items()}
    with stage("Sending the tracer"):
        folder = target.agent.call(files.store_binary, "tracer", encoded)
    return {"library": f"{folder}/{tracer_build.LIBRARY}", "compiler": built.compiler}


def build_sampler(target: Target) -> str | None:
    """Build the part of the tracer that needs no CUDA. Return its path, if the host can."""
    if not target.facts.has_compiler:
        return None
    sources = read_sources("native", *SAMPLER_SOURCES)
    try:
        with target.stage("Building the sampler") as show:
            built = target.agent.follow(show, tracer_build.build, sources=sources, with_cuda=False)
    except HostUnreachable:
        raise
    except GpulabError:
        return None
    return built["library"]
