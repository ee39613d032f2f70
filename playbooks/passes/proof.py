"""The proof pass: what the first steps compute, with randomness held. It is never timed."""

from gpulab.remote.runner.job_types import Job
from playbooks.passes.kind import Context, PassKind, workload_run

STEPS = 9  # more than the probe records


def _job(context: Context, folder: str) -> Job:
    run = workload_run(context, folder, marks_steps=False, warmup=0, steps=STEPS)
    run["env"]["PYTHONHASHSEED"] = "0"
    return {"runs": [run]}


PROOF = PassKind(_job, read=lambda folder, tables: None, probes=["proof"])
