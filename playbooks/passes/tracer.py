"""The passes that run our own library: baseline, trace, and sample for a host with no GPU."""

import json

from gpulab.readers.hook_files import read_pass
from gpulab.remote.runner.control import CONTROL
from gpulab.remote.runner.job_types import Job
from gpulab.remote.runner.stop_conditions import WINDOW
from playbooks.passes.kind import Context, PassKind, workload_run

SAMPLING_PROBES = ["samples", "events"]
NO_SAMPLER = "the sampler needs Linux and g++ on the host"
NO_SAMPLES = "It needs CPython 3.10 to 3.15, and steps that last some milliseconds in all."
WHOLE_RUN = "Check GPULAB_CAPTURE, or capture the whole run: --env GPULAB_CAPTURE=all"
ADVICE = {
    **dict.fromkeys(["was never entered", "Start was never called"], WHOLE_RUN),
    "already uses CUPTI": "Turn the program's own profiler off: CUPTI serves one in a process.",
}


def _baseline(context: Context, folder: str) -> Job:
    """Plan a run with NVTX alone: the library times the step marks and never loads CUPTI."""
    run, workload = workload_run(context, folder, marks_steps=False), context.manifest.workload
    if context.manifest.tracer:
        warmup = 1 if workload.warmup is None else workload.warmup
        run["env"] |= {
            "NVTX_INJECTION64_PATH": context.manifest.tracer["library"],
            "GPULAB_TRACE_DIR": folder,
            "GPULAB_CONTROL": f"{folder}/{CONTROL}",
            "GPULAB_STEPS": str(warmup + workload.steps if workload.steps else 0),
        }
    return {"runs": [run]}


def _sample(context: Context, folder: str) -> Job:
    """Plan a run with the sampler. The hook opens its window, or for a server the runner."""
    job = _baseline(context, folder)
    env = job["runs"][0]["env"]
    gate = f"{folder}/{CONTROL}/{WINDOW}"
    env["GPULAB_SAMPLER"] = json.dumps({"library": context.sampler, "folder": folder, "gate": gate})
    env.setdefault("GPULAB_HOOK", "{}")
    return job


def _trace(context: Context, folder: str) -> Job:
    job = _sample(context, folder)
    env = job["runs"][0]["env"]
    env["CUDA_INJECTION64_PATH"] = env["NVTX_INJECTION64_PATH"]
    if context.manifest.workload.ready:
        env["GPULAB_CAPTURE"] = f"file:{folder}/{CONTROL}/{WINDOW}"
    return job


def _nothing_to_sample(context: Context) -> str | None:
    if context.has("baseline") and not (context.program.built_in or context.found_steps):
        return "no steps of a PyTorch or JAX program were found"
    return None if context.sampler else NO_SAMPLER


BASELINE = PassKind(
    _baseline,
    read_pass,
    probes=["peak_memory", "batches", "fixes", "cpu_use"],
    usual_on=["gpu", "cpu"],
    uses_tracer=True,
)
TRACE = PassKind(
    _trace,
    read_pass,
    probes=[*SAMPLING_PROBES, "compiled_sources"],
    usual_on=["gpu"],
    uses_tracer=True,
    needs_gpu=True,
    advice=ADVICE,
)
SAMPLE = PassKind(
    _sample,
    read_pass,
    probes=SAMPLING_PROBES,
    obstacle=_nothing_to_sample,
    usual_on=["cpu"],
    not_for_servers="it follows steps, and a server has none",
    uses_sampler=True,
    is_extra=True,
    if_empty={"": NO_SAMPLES},
)
