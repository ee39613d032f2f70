"""What a kind of pass is, and the run of the workload that each one builds on."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gpulab.project import read_sources
from gpulab.readers.hook_files import FOUND_STEPS, RESULT, found_steps
from gpulab.remote.runner.control import CONTROL
from gpulab.remote.runner.job_types import Job, Run, Server
from gpulab.session import step_names
from gpulab.session.folder import TABLES
from gpulab.session.manifest import Manifest, Plan
from gpulab.session.tables import Row, TableWriter
from playbooks.staging.program import Program

OF_JAX = ("gradient steps", "jit calls")
# How much longer than under our tracer a program may take to do as much under Nsight Systems.
SLOWER, EXTRA_SECONDS = 1.5, 5
NO_KERNELS = """Likely causes:
- The program did its work on the CPU, or CUDA_VISIBLE_DEVICES hid the GPU.
- It ran in a container, under sudo or through a job queue, where our variables do not reach.
- Another profiler held CUPTI, or libcupti is missing or does not suit the driver.
- It was killed, or left through _exit, within a second of its first kernel."""


class Tool(BaseModel):
    path: str = ""
    version: str | None = None
    options: list[str] = []
    problem: str | None = None
    preload: str | None = None  # a library on the host to load into it


@dataclass(frozen=True)
class Context:
    """All that a pass is planned from."""

    manifest: Manifest
    plan: Plan
    program: Program
    tools: dict[str, Tool]
    one_kernel: list[str]  # a command that launches a kernel and ends
    device: str | None
    sampler: str | None = None  # its library on the host
    probes: Sequence[str] = ()  # those of the pass that is being planned

    def has(self, name: str) -> bool:
        return (Path(self.plan.folder) / name / TABLES).is_dir()

    @property
    def steps_taken(self) -> list[Row]:
        """Those that the hook saw in one process, warm-up included, in the pass that had most."""
        files = sorted(Path(self.plan.folder).glob(f"*/{FOUND_STEPS}"))
        return max(map(found_steps, files), key=lambda s: (len(_measured(s)), len(s)), default=[])

    @property
    def found_steps(self) -> list[Row]:
        return _measured(self.steps_taken)

    @property
    def step_source(self) -> str | None:
        """What was taken for steps, which a pass of fewer steps might not get to see."""
        return next((step["source"] for step in self.found_steps), None)

    @property
    def can_start_profilers(self) -> bool:
        """Whether the program will call cudaProfilerStart for us once it is warm."""
        return self.program.built_in or self.step_source not in (None, *OF_JAX)


@dataclass(frozen=True)
class PassKind:
    """How to run a pass. Its role and tables are its entry in gpulab.session.roles.SOURCES."""

    job: Callable[[Context, str], Job]  # given its folder on the host
    read: Callable[[Path, TableWriter], None]
    obstacle: Callable[[Context], str | None] = lambda context: None
    probes: Sequence[str] = ()  # modules of workloads/gpulab_hook/probes
    options: Sequence[str] = ()  # the fields of Plan that only this pass reads
    usual_on: Collection[Literal["gpu", "cpu"]] = ()  # the hosts where it runs without --passes
    not_for_servers: str | None = None  # why it does not, for a server
    runs: int = 1  # of the workload
    uses_tracer: bool = False
    uses_sampler: bool = False
    needs_gpu: bool = False
    is_extra: bool = False  # the report can do without it
    is_short: bool = False  # so that the first report can wait for it
    partial_results: str | None = None  # a pattern for files that are of use after a failure
    spent_file: str | None = None  # one to delete once it is read
    advice: Mapping[str, str] = field(default_factory=dict)  # for a log that holds this text
    # More of it, for a pass that ended well and captured nothing. Every log holds "".
    if_empty: Mapping[str, str] = field(default_factory=dict)


def workload_run(
    context: Context,
    folder: str,
    most_steps: int | None = None,
    marks_steps: bool = True,
    warmup: int | None = None,
    steps: int | None = None,
    source: str | None = None,
) -> Run:
    """Plan a run that warms the workload up, measures it with the pass's probes, and ends it.

    `warmup` and `steps` take the place of the workload's own, and `source` of the steps that
    earlier passes found.
    """
    workload, program, probes = context.manifest.workload, context.program, context.probes
    is_timed = not (most_steps or steps)
    steps, duration = steps or workload.steps, workload.duration_seconds
    warmup = workload.warmup if warmup is None else warmup
    if most_steps:
        steps = min(steps or most_steps, most_steps)

    if program.built_in:
        flags = ["--result", f"{folder}/{RESULT}"]
        if steps or duration:
            flags += ["--steps", str(steps)] if steps else ["--duration", str(duration)]
        flags += [] if warmup is None else ["--warmup", str(warmup)]
        return {"argv": [*program.argv, *flags, *(f"--probe={name}" for name in probes)], "env": {}}

    if workload.ready:
        server: Server = {"ready": workload.ready, "load": str(program.load), "opener": []}
        return {"argv": program.argv, "env": {}, "server": server}
    hook = {
        "folder": folder,
        "control": f"{folder}/{CONTROL}",
        "warmup": warmup,
        "outlasts_loaders": is_timed and warmup != 0,
        "steps": steps,
        "duration_seconds": None if steps else duration,
        "source": source or context.step_source,
        "best": context.plan.best_steps,
        "probes": probes,
        "marks_steps": marks_steps,
        "step_name": step_names.STEP,
        "warmup_name": step_names.WARMUP,
    }
    env = {"GPULAB_HOOK": json.dumps(hook)}
    return {"argv": program.argv, "env": env, "steps_or_seconds": duration}


def _measured(steps: list[Row]) -> list[Row]:
    return [step for step in steps if step["name"] == step_names.FOUND_STEP]


def hook_files() -> dict[str, str]:
    """Return what goes first on the PYTHONPATH of a user's program."""
    start = {"sitecustomize.py": "import gpulab_hook.startup\n"}
    return start | read_sources("workloads", "gpulab_hook/**/*.py")


def time_limit(context: Context) -> Run:
    """Limit a run by the trace pass's time, if only our tracer can count the program's steps."""
    traced = context.manifest.passes.get("trace")
    workload = context.manifest.workload
    if context.can_start_profilers or workload.ready or not (traced and traced.wall_ns):
        return {}
    was_ended = traced.state == "finished"
    return {"seconds": traced.wall_ns / 1e9 * SLOWER + EXTRA_SECONDS} if was_ended else {}


def with_options(
    tool: Tool, ours: dict[str, str], theirs: list[str], aliases: dict[str, str]
) -> list[str]:
    """Join our options to the user's, less those that repeat theirs or that this version lacks."""
    named = {word.partition("=")[0] if word.startswith("--") else word[:2] for word in theirs}
    named |= {aliases[name] for name in named & aliases.keys()}
    kept = [name for name in ours if name in tool.options and name not in named]
    return [*(f"{name}={ours[name]}" for name in kept), *theirs]
