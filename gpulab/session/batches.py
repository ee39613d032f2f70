"""How much a step of a session gets done."""

from typing import NamedTuple

from gpulab.session.database import Database

FROM_INPUTS = "the model's inputs"  # as the probe says it
COUNTED = """
SELECT sum(samples) AS samples, sum(tokens) AS tokens, max(each_call) AS each_call,
       min(read_from) AS read_from
FROM {}.batches
"""


class Batch(NamedTuple):
    """The samples and tokens of one step, over all ranks."""

    samples: float | None
    tokens: float | None
    read_from: str
    each_call: int | None = None  # the samples in one batch of one rank


def batch_of(session: Database) -> Batch | None:
    workload, details = session.manifest.workload, session.manifest.workload.details
    if workload.samples_per_step or workload.tokens_per_step:
        return Batch(workload.samples_per_step, workload.tokens_per_step, "the flags")
    if count := details.get("items_per_step"):
        size = details.get("switches", {}).get("batch", "")
        samples, tokens = (None, count) if details.get("item") == "token" else (count, None)
        return Batch(samples, tokens, "the workload", int(size) if size.isdecimal() else None)
    name = next((name for name in session.baselines if session.is_stored("batches", name)), None)
    return Batch(**session.query(COUNTED.format(name))[0]) if name else None
