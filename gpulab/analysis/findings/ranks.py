"""Time that ranks spend in collectives with nothing else to do."""

import statistics

from gpulab.analysis import causes, stragglers
from gpulab.analysis.findings.case import KERNELS, Case, Finding, heaviest, rule
from gpulab.analysis.model import collectives
from gpulab.analysis.names import COLLECTIVE
from gpulab.analysis.program_kind import is_training
from gpulab.analysis.stragglers import Rank, Reason
from gpulab.units import format_bytes, format_time

SHARDED = (
    "Gather the next layer's weights while this one runs, and send them in bf16: FSDP's "
    "prefetching and mixed precision. Shard within a machine only, or use a larger batch."
)
IN_TRAINING = {
    collectives.ALL_REDUCE: (
        "Communicate less often or sooner: accumulate gradients under `no_sync()`, use a larger "
        "batch on each GPU, or lower DDP's `bucket_cap_mb`."
    ),
    collectives.ALL_GATHER: SHARDED,
    collectives.REDUCE_SCATTER: SHARDED,
    collectives.ALL_TO_ALL: (
        "Run dense layers while the all-to-all does, and send it in 16 bits. Even out the experts "
        "or embedding shards, and keep their group within a machine."
    ),
    collectives.SEND_RECEIVE: (
        "Give the GPU other work meanwhile: more micro-batches in a pipeline, or dense layers "
        "beside an all-to-all. Even out the stages or shards."
    ),
    collectives.BROADCAST: (
        "Broadcast less. DDP sends the buffers before each forward pass, unless it is given "
        "`broadcast_buffers=False`."
    ),
}
IN_GENERAL = "Run fewer and larger collectives, and take barriers out of the step."
IN_INFERENCE = (
    "Split the model over fewer GPUs and run more copies of it, or give each step a larger batch."
)
ALWAYS = (
    "Start collectives of your own with `async_op=True`, and check the links with "
    "`nvidia-smi topo -m`."
)
# For each reason, what the slow rank does, and what to do about it.
REASONS = {
    stragglers.MORE_WORK: (
        "It computes for {time} longer.",
        "Give {name} no more work than the others: balance the batches by length, and the "
        "layers or shards by size.",
    ),
    stragglers.CLOCKS: (
        "It runs the same kernels, and they take {time} longer.",
        "Check the clocks, temperature and power limit of the GPU of {name}, and whether "
        "anything else uses it: `nvidia-smi -q -d PERFORMANCE`.",
    ),
    stragglers.LATE_START: (
        "All of that falls in the first collective: it starts late, and then keeps up.",
        "Look at what {name} does before the first of these steps. If that is only the start of "
        "its profiler, put a `barrier()` there and record again.",
    ),
    stragglers.UNKNOWN: (
        "Its GPU has no more to do than the others': it starts its work late.",
        "Look at what the CPU of {name} does before it launches. `invoke profile` samples that.",
    ),
    causes.DATA: (
        "It waits {time} longer for its input.",
        "Speed up the loader of {name}: give it as many cores and workers as the others have, "
        "and shards of the same cost.",
    ),
}
OTHER_REASON = (
    "It spends {time} more on this: {cause}.",
    "Take that out of the step of {name}, or do it in the background. Every rank pays for it.",
)


@rule("exposed-communication", needs=[KERNELS], tries=["batch=larger"])
def exposed_communication(case: Case) -> Finding | None:
    """Collectives of NCCL or vLLM run with no other work beside them, for 10% of the step.

    It saves: that time, less the wait for a slow rank.
    """
    ranks = [rank for rank in stragglers.ranks_of(case.session) if rank.lanes]
    if not ranks:
        return None
    # What the others spend waiting for a slow rank is that finding's.
    slow = stragglers.straggler(ranks)
    counted = [slow[0]] if slow and case.matters(slow[2]) else ranks
    saved = statistics.fmean(rank.exposed_ns for rank in counted)
    if counted is ranks and case.matters(in_turn := stragglers.waits_in_turn(case.session, ranks)):
        saved -= in_turn
    if not case.matters(saved):
        return None
    rows = case.kernels_named(COLLECTIVE.search)
    whole = statistics.fmean(rank.communicating_ns for rank in counted)
    main = max(case.collectives, key=lambda row: row["exposed_ns"] or 0)
    size = f", of {format_bytes(main['bytes'])} a step" if main["bytes"] else ""
    advice = IN_TRAINING.get(main["kind"], IN_GENERAL)
    return Finding(
        title="Communication is not hidden behind computation",
        evidence=(
            f"Collectives, above all {heaviest(rows)}, run for {format_time(whole)}. For "
            f"{case.part(saved)}, nothing else runs on the GPU. Most of that is "
            f"{main['kind']}{size}."
        ),
        advice=f"{advice if is_training(case.session) else IN_INFERENCE} {ALWAYS}",
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


@rule("slow-rank", needs=())
def slow_rank(case: Case) -> Finding | None:
    """One rank comes last to the collectives, or the ranks do so in turn, and the others wait for
    10% of the step.

    It saves: the time that the others wait.
    """
    found = stragglers.straggler(ranks := stragglers.ranks_of(case.session))
    if not (found and case.matters(found[2])):
        return _in_turn(case, stragglers.waits_in_turn(case.session, ranks))
    slow, other, waited = found
    name, reason = _name(case, slow), stragglers.why(case.session, slow, other, waited)
    if not slow.lanes and case.session.baselines:  # torch.profiler stretches a CPU's times
        waited = min(waited, reason.ns or waited)
    doing, advice = _worded(reason, name, bool(slow.lanes))
    return Finding(
        title="The other ranks wait for one",
        evidence=(
            f"{name[0].upper()}{name[1:]} comes last to the collectives: it spends "
            f"{format_time(slow.communicating_ns)} in them, and the others wait there for a "
            f"further {case.part(waited)}. {doing}"
        ).strip(),
        advice=advice,
        most_saved_ns=waited,
        source=reason.source,
        process=slow.process,
    )


def _in_turn(case: Case, waited_ns: float) -> Finding | None:
    if not case.matters(waited_ns):
        return None
    return Finding(
        title="The ranks wait for each other in turn",
        evidence=(
            "No rank is always the last to a collective, but the others wait for whichever is, "
            f"for {case.part(waited_ns)}."
        ),
        advice="Give the ranks equal work in each step: batch by length, or by a number of tokens.",
        most_saved_ns=waited_ns,
    )


def _worded(reason: Reason, name: str, has_gpu: bool) -> tuple[str, str]:
    cause = causes.TITLES.get(reason.cause, "")
    words = {"name": name, "time": format_time(reason.ns), "cause": cause[:1].lower() + cause[1:]}
    doing, advice = (text.format(**words) for text in REASONS.get(reason.cause, OTHER_REASON))
    if reason.cause == stragglers.UNKNOWN and not has_gpu:
        return "", f"Compare the timeline of {name} with the others'."
    return doing, advice


def _name(case: Case, rank: Rank) -> str:
    if rank.number is not None:
        return f"rank {rank.number}"
    if not rank.lanes:
        return f"process {rank.process}"
    return f"GPU {case.work.activity(rank.lanes[0].measured['activity'][0])['device']}"
