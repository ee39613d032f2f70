"""The proof pass: what the first steps compute, with randomness held. It is never timed."""

from dataclasses import replace

from gpulab.remote.runner.job_types import Job
from playbooks.passes.kind import Context, PassKind, workload_run

STEPS = 9  # more than the probe records


def _job(context: Context, folder: str) -> Job:
    workload = context.manifest.workload.model_copy(update={"steps": STEPS})
    manifest = context.manifest.model_copy(update={"workload": workload})
    run = workload_run(replace(context, manifest=manifest), folder, marks_steps=False, warmup=0)
    run["env"]["PYTHONHASHSEED"] = "0"
    return {"runs": [run]}


PROOF = PassKind(_job, read=lambda folder, tables: None, probes=["proof"])
