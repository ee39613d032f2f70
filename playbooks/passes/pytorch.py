"""The torch pass: operators, shapes, modules and memory, from torch.profiler and our probes."""

import json
import statistics
from pathlib import Path

from gpulab.analysis.steps import step_figures
from gpulab.readers.hook_files import OWN_PROFILER
from gpulab.readers.pytorch_trace import read_pytorch_ranks
from gpulab.remote.runner.job_types import Job, Run
from gpulab.session.session import Session
from gpulab.session.tables import TableWriter
from playbooks.passes.kind import Context, PassKind, workload_run

# It writes tens of megabytes for each step.
MOST_STEPS, MOST_KERNELS = 3, 25_000
MOST_LATER_STEPS, LONGEST_WAIT_NS = 300, 3e9
NO_STEPS_IN_A_SERVER = "torch.profiler follows steps, and a server has none"
NO_STEPS = """It covers the steps of a PyTorch program. See docs/reference/steps.md.
A program that ends within its warm-up needs a smaller --warmup."""


def _job(context: Context, folder: str) -> Job:
    plan = _until_it_dies if context.manifest.has_run_out_of_memory else _a_few_steps
    run, settings = plan(context, folder)
    settings["on_cpu"] = not (context.manifest.host and context.manifest.host.gpus)
    run["env"]["GPULAB_MODEL"] = json.dumps(settings)
    return {"runs": [run]}


def _a_few_steps(context: Context, folder: str) -> tuple[Run, dict[str, int]]:
    """Go on after the recorded steps, to tell a leak from a buffer that only fills up."""
    found = context.found_steps
    steps = min(MOST_STEPS, len(found) or MOST_STEPS, _affordable_steps(context))
    if not found:
        return workload_run(context, folder, steps), {}
    step_ns = statistics.fmean(step["duration_ns"] for step in found)
    later = min(MOST_LATER_STEPS, int(LONGEST_WAIT_NS / max(1, step_ns)))
    return workload_run(context, folder, steps=steps + later), {"steps": steps}


def _until_it_dies(context: Context, folder: str) -> tuple[Run, dict[str, int]]:
    taken = len(context.steps_taken)
    if taken <= MOST_STEPS:
        return workload_run(context, folder), {"from_start": True}
    return workload_run(context, folder, steps=2 * MOST_STEPS + 1, warmup=taken - MOST_STEPS), {}


def _affordable_steps(context: Context) -> int:
    if not context.has("trace"):
        return MOST_STEPS
    kernels = step_figures(Session(context.plan.folder, only="trace"))["kernels"] or 1
    return max(1, MOST_KERNELS // kernels)


def _read(folder: Path, tables: TableWriter) -> None:
    if traces := sorted(folder.glob("torch-trace*.json.gz")):
        read_pytorch_ranks(traces, tables, is_ours=True)


def _obstacle(context: Context) -> str | None:
    if context.manifest.workload.ready:
        return NO_STEPS_IN_A_SERVER
    for path in Path(context.plan.folder).glob(f"*/{OWN_PROFILER}"):
        return f"the program starts a profiler of its own at {path.read_text()}; turn that off"
    has_looked = context.has("baseline") or context.has("trace")
    if has_looked and not context.can_start_profilers:
        return "no steps of a PyTorch program were found"
    return None


TORCH = PassKind(
    _job,
    _read,
    probes=["torch_profiler"],
    obstacle=_obstacle,
    usual_on=["gpu", "cpu"],
    not_for_servers=NO_STEPS_IN_A_SERVER,
    is_extra=True,
    is_short=True,
    if_empty={"": NO_STEPS},
)
