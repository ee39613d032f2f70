"""What a session runs: a built-in model, or the user's command."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from gpulab.errors import GpulabError, suggest
from gpulab.progress import say
from gpulab.project import read_sources
from gpulab.session.manifest import Workload
from playbooks import prepare
from playbooks.connect import Target

MODELS = ["flan-t5", *(f"flan-t5-{size}" for size in ("small", "base", "large", "xl", "xxl"))]
WEIGHTS = ["pretrained", "random"]
DEFAULT_STEPS = 10


@dataclass(frozen=True)
class Program:
    argv: list[str]
    path_first: list[str]
    built_in: bool


def describe(
    model: str | None,
    command: str | None,
    weights: str | None,
    steps: str | None,
    python: str | None,
) -> Workload:
    """Check the flags, before anything costs time."""
    if bool(model) == bool(command and command.strip()):
        raise GpulabError(
            "Give either --model or --command.",
            'For example: --model flan-t5, or --command "python train.py".',
        )
    if not model:
        if weights or steps:
            raise GpulabError("--weights and --steps apply to --model only.", "Leave them out.")
        return Workload(command=command, python=python)

    name, weights = model.strip().lower().removeprefix("google/"), (weights or WEIGHTS[0]).lower()
    if name not in MODELS:
        raise GpulabError(f"There is no built-in model {model!r}.", suggest(name, MODELS))
    if weights not in WEIGHTS:
        raise GpulabError(f"--weights cannot be {weights!r}.", suggest(weights, WEIGHTS))
    steps = steps or str(DEFAULT_STEPS)
    if not steps.isdecimal() or int(steps) < 1:
        raise GpulabError(f"--steps cannot be {steps!r}.", "Give a whole number, such as 10.")
    return Workload(model=name, weights=weights, steps=int(steps), python=python)


def install(target: Target, workload: Workload) -> Program:
    """Put the workload on the host, and note in `workload` what was chosen for it."""
    on_gpu = bool(target.facts.gpus)
    if workload.model == "flan-t5":
        workload.model = "flan-t5-large" if on_gpu else "flan-t5-small"
    if not on_gpu:
        outcome = "this will be a CPU profile" if workload.model else "the command is only timed"
        say(f"No GPU here, so {outcome}.")

    python = None
    if workload.python:
        python = target.agent.call("find-python", name=workload.python)
    elif workload.model or target.lab:  # a command on the user's own host has its own Python
        workload.packages = prepare.workload_pins(on_gpu)
        python = prepare.workload_python(target, workload.packages)
    path_first = [str(PurePosixPath(python).parent)] if python else []
    if not workload.model:
        return Program(["sh", "-c", str(workload.command)], path_first, built_in=False)

    folder = target.agent.call("store", name="workloads", files=read_sources("workloads", "*.py"))
    argv = [str(python), f"{folder}/flan_t5.py", "--size", workload.model.rpartition("-")[2]]
    argv += ["--weights", str(workload.weights), "--steps", str(workload.steps)]
    return Program([*argv, "--device", "cuda" if on_gpu else "cpu"], path_first, built_in=True)
