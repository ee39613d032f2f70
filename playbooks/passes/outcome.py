"""Whether a pass worked. A profiler that captured nothing has failed, whatever its exit code."""

import re
from collections.abc import Mapping
from pathlib import Path

from gpulab.errors import DiskFull, GpulabError, last_lines
from gpulab.remote.runner.control import DISK_FULL, LOG
from gpulab.session.database import Database
from gpulab.session.manifest import OUT_OF_MEMORY, Manifest, Pass
from gpulab.session.roles import is_untraced, source_of
from playbooks.passes import kind_of
from playbooks.passes.kind import NO_KERNELS
from playbooks.passes.output import end_of, first_error
from playbooks.staging.unsent import missing_file
from playbooks.targets.prepare import GET_HEADERS

# PyTorch's words, its words on a MIG slice, and vLLM's.
OUT_OF_GPU_MEMORY = (
    "CUDA out of memory|NVML_SUCCESS == r INTERNAL ASSERT|No available memory for the cache blocks"
)
OUT_OF_HOST_MEMORY = r"DefaultCPUAllocator: (can't allocate|not enough) memory"
EXPLAINS_MEMORY = "torch"  # the pass
CAPTURED = {"kernels": "GPU work", "operators": "operator", "samples": "Python stack"}


class NothingCaptured(GpulabError):
    """The program ended well, and the profiler saw none of its work."""


class FailedUnderProfiler(GpulabError):
    """The program failed in this pass, though it ran well in the baseline."""


class OutOfMemory(GpulabError):
    """The program died of it, and not only under a profiler."""


def require_success(name: str, manifest: Manifest, folder: Path) -> None:
    outcome = manifest.passes[name]
    if outcome.exit_code == 0:
        return
    if manifest.has_run_out_of_memory and name == EXPLAINS_MEMORY and outcome.state == "exited":
        outcome.problem = "It ran the program again, until its memory ran out."
        return
    if outcome.state == DISK_FULL:
        raise DiskFull(str(outcome.problem), str(outcome.advice))
    if outcome.exit_code is None:
        what = "was ended on the host"
        if outcome.state == "timed out":
            what = "reached its time limit (raise it with --timeout)"
    elif outcome.exit_code < 0:
        what = f"was killed by signal {-outcome.exit_code}"
    else:
        what = f"failed with exit code {outcome.exit_code}"

    kind, log = kind_of(name), end_of(folder / LOG)
    if kind.partial_results and any(folder.glob(kind.partial_results)):
        outcome.problem, outcome.exit_code = f"It {what}, so it is partial.", 0
        return
    who = "The run" if kind.is_extra else "The workload"
    cause = outcome.problem or f"{who} {what} in the {name} pass."
    of_the_tool = _advice(kind.advice, log)
    advice = outcome.advice or of_the_tool or _model_trouble(log) or missing_file(manifest, log)
    ran_well = manifest.passes.get("baseline", Pass()).exit_code == 0
    has_crashed = outcome.exit_code is not None and not (outcome.advice or of_the_tool)
    is_the_profilers = ran_well and has_crashed and not is_untraced(name)
    if is_the_profilers and kind.is_extra:  # which may run for more steps
        tool = source_of(name).tool
        cause += f" It ran well in the baseline pass, so the cause is {tool} or a later step."
    elif is_the_profilers:
        cause += f" It ran well in the baseline pass, and failed only under {source_of(name).tool}."
    outcome.problem = " ".join(filter(None, [cause, advice]))
    next_step = "\n".join(filter(None, [advice, f"Its output is in {folder / LOG}"]))
    if is_the_profilers:
        raise FailedUnderProfiler(cause, next_step, first_error(folder / LOG))
    is_memory = re.search(f"{OUT_OF_GPU_MEMORY}|{OUT_OF_HOST_MEMORY}", log)
    if is_memory and has_crashed and not kind.is_extra:
        outcome.state = OUT_OF_MEMORY
        raise OutOfMemory(cause, next_step, first_error(folder / LOG))
    raise GpulabError(cause, next_step, first_error(folder / LOG))


def _advice(by_sign: Mapping[str, str], log: str) -> str | None:
    return next((advice for sign, advice in by_sign.items() if sign in log), None)


def _model_trouble(log: str) -> str | None:
    """Advise on a model that could not be fetched, compiled or fitted, by the program's output."""
    if gated := re.search(r"Access to model (\S+) is restricted", log):
        return (
            f"{gated[1]} is gated. Accept its terms on Hugging Face, export HF_TOKEN, "
            "and add --secret HF_TOKEN."
        )
    if re.search("Python.h: No such file|Failed to find C compiler", log):
        return f"Triton compiles with Python.h and gcc, which the host lacks. {GET_HEADERS}"
    if re.search(OUT_OF_GPU_MEMORY, log):
        return (
            "The model or its batch is too large for this GPU's memory. Use a smaller batch, "
            "16 bits, or a larger GPU or slice."
        )
    return None


def require_work(name: str, session_folder: Path, on_gpu: bool) -> None:
    kind, log = kind_of(name), session_folder / name / LOG
    tables = [table for table in source_of(name).tables if on_gpu or table != "kernels"]
    session = Database(session_folder)
    if not tables or session.query(f"FROM {name}.{tables[0]} LIMIT 1"):
        return
    warnings = [row["message"] for row in session.query(f"SELECT message FROM {name}.warnings")]
    told = "\n".join(warnings) or last_lines(end_of(log))
    advice = _advice({**kind.advice, **kind.if_empty}, told + end_of(log))
    advice = advice or (NO_KERNELS if tables[0] == "kernels" else "")
    raise NothingCaptured(
        f"No {CAPTURED.get(tables[0], f'row of {tables[0]}')} was captured in the {name} pass.",
        f"{advice}\nThe program's output is in {log}",
        told,
    )
