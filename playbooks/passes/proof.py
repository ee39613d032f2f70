"""The proof pass: what the first steps compute, with randomness held. It is never timed."""

import json

from gpulab.remote.runner.job_types import Job
from playbooks.passes.kind import Context, PassKind, workload_run

STEPS = 9  # more than the probe records


def _job(context: Context, folder: str) -> Job:
    run = workload_run(context, folder, marks_steps=False, warmup=0, steps=STEPS)
    run["env"]["PYTHONHASHSEED"] = "0"
    # Lesser steps would come first, and the probe would then start over.
    if "GPULAB_HOOK" in run["env"] and context.plan.best_steps in ("generate", "optimizer steps"):
        hook = json.loads(run["env"]["GPULAB_HOOK"]) | {"source": context.plan.best_steps}
        run["env"]["GPULAB_HOOK"] = json.dumps(hook)
    return {"runs": [run]}


PROOF = PassKind(_job, read=lambda folder, tables: None, probes=["proof"])
