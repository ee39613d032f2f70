"""The torch pass: torch.profiler's operators, shapes and memory."""

from pathlib import Path

from gpulab.readers.pytorch_trace import read_pytorch_ranks
from gpulab.remote.runner.job_types import Job
from gpulab.session.tables import TableWriter
from playbooks.passes.kind import Context, PassKind, workload_run

# It writes tens of megabytes for each step.
MOST_STEPS = 3
NO_STEPS_IN_A_SERVER = "torch.profiler follows steps, and a server has none"
NO_STEPS = """It covers the steps of a PyTorch program: docs/steps.md says how they are found.
A program that ends within its warm-up needs a smaller --warmup."""


def _job(context: Context, folder: str) -> Job:
    steps = min(MOST_STEPS, len(context.found_steps) or MOST_STEPS)
    return {"runs": [workload_run(context, folder, steps)]}


def _read(folder: Path, tables: TableWriter) -> None:
    if traces := sorted(folder.glob("torch-trace*.json.gz")):
        read_pytorch_ranks(traces, tables)


def _obstacle(context: Context) -> str | None:
    if context.manifest.workload.ready:
        return NO_STEPS_IN_A_SERVER
    if context.has("baseline") and not context.can_start_profilers:
        return "no steps of a PyTorch program were found"
    return None


TORCH = PassKind(
    _job,
    _read,
    probes=["torch_profiler"],
    obstacle=_obstacle,
    usual_on=["cpu"],
    not_for_servers=NO_STEPS_IN_A_SERVER,
    is_extra=True,
    if_empty={"": NO_STEPS},
)
