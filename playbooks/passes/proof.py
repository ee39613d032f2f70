"""The proof pass: what the first steps compute, with randomness held. It is never timed."""

from gpulab.remote.runner.job_types import Job
from playbooks.passes.kind import Context, PassKind, workload_run

STEPS = 9  # more than the probe records


def _job(context: Context, folder: str) -> Job:
    # Lesser steps would come first, and the probe would then start over.
    best = context.plan.best_steps
    source = best if best in ("generate", "optimizer steps") else None
    run = workload_run(context, folder, marks_steps=False, warmup=0, steps=STEPS, source=source)
    run["env"]["PYTHONHASHSEED"] = "0"
    return {"runs": [run]}


PROOF = PassKind(_job, read=lambda folder, tables: None, probes=["proof"])
