"""The GPU idles because the CPU cannot launch its work far enough ahead."""

from collections import Counter

from gpulab.analysis import causes
from gpulab.analysis.findings.case import KERNELS, Case, Finding, rule
from gpulab.analysis.findings.copies import wasteful_copies
from gpulab.analysis.names import ELEMENTWISE
from gpulab.analysis.program_kind import is_jax
from gpulab.units import format_time

FEWEST_LAUNCHES = 50
GAPS_SHARE = 0.2
# A kernel that is this short does little but start and end.
TINY_NS = 5000

LARGER_BATCH = "give each launch more work with a larger batch. A faster GPU will not help."
BATCH_THE_LOOP = "If that line is in a loop over items, make the loop one batched call."
LOOPS = f"""
SELECT stack FROM measured_kernels WHERE stack IS NOT NULL AND NOT coalesce(in_graph, false)
GROUP BY stack, name HAVING sum(count) >= ? AND sum(total_ns) <= {TINY_NS} * sum(count)
"""
GRAPH_BREAKS = "SELECT stack, detail FROM events WHERE kind = 'graph break' ORDER BY start_ns"
# By the work that the CPU waited for: what the wait is for, and what to do.
SYNC_REMEDIES = {
    "DtoH": (
        ", above all to read a value back",
        "Keep values on the GPU and read them once, at the end or every few steps. `.item()`, "
        "`.cpu()`, `print(tensor)`, `if tensor:` and indexing with a mask all wait.",
    ),
    "HtoD": (
        ", above all to upload a value",
        "Create such tensors on the GPU, or upload them from pinned memory with "
        "`non_blocking=True`. A plain `.to(device)` waits for all queued work.",
    ),
    "other": (
        "",
        "Remove the `synchronize()` call. Work on one stream runs in order without it, and "
        "`stream.wait_event` orders two streams without stopping the CPU.",
    ),
}


@rule("launch-bound", needs=[KERNELS], tries=["graphs=on", "batch=larger"])
def launch_bound(case: Case) -> Finding | None:
    """A step launches 50 or more kernels, and the GPU waits for the next launch during 20% of it.

    It saves: those waits, plus the time of your own loops of tiny kernels.
    """
    accounts, kernels = case.budget.accounts, case.steps["kernels"] or 0
    sampled = (c for c in accounts.idle if c.cause == causes.LAUNCH and c.occasion is not None)
    gaps_ns = accounts.before_launches_ns + sum(accounts.idle[charge] for charge in sampled)
    saved = case.idle_ns(gaps_ns, causes.LAUNCH)
    launches = min(kernels, accounts.launches / case.step_count)
    loop_ns = case.cost_at(_in_loops(case), (causes.COMPUTE, causes.LATENCY, causes.CPU))
    if launches < FEWEST_LAUNCHES or saved + loop_ns < GAPS_SHARE * case.seen_ns or not saved:
        return None
    evidence = (
        f"{case.scope.capitalize()} launches {kernels:,} kernels, one every "
        f"{format_time(case.step_ns / kernels)}, and each keeps the GPU busy for "
        f"{format_time(case.busy_ns / kernels)}. The short gaps between them add up to "
        f"{case.part(saved)}."
    )
    if loop_ns:
        evidence += f" Loops of tiny kernels take another {format_time(loop_ns)}."
    advice = 'replay CUDA graphs (`torch.compile(mode="reduce-overhead")`)'
    if is_jax(case.session):
        advice = "put the whole step under one `jax.jit`"
    elif launches < kernels / 2:
        advice = "capture the rest of the step in its graph too"
    return Finding(
        title="The GPU waits for the CPU to launch kernels",
        evidence=evidence,
        advice=f"Launch less often: {advice}, or {LARGER_BATCH} {BATCH_THE_LOOP}",
        most_saved_ns=saved + loop_ns,
        source=case.source((row["stack"], row["count"]) for row in case.kernels),
    )


def _in_loops(case: Case) -> list[int]:
    """List the user's own lines that launch one tiny kernel again and again, outside a graph."""
    return [
        row["stack"]
        for row in case.session.query(LOOPS, FEWEST_LAUNCHES * case.step_count)
        if case.sources.is_users(case.sources.frames[row["stack"]])
    ]


@rule("blocking-sync", needs=[KERNELS], tries=["graphs=on", "pinned=on"])
def blocking_sync(case: Case) -> Finding | None:
    """The CPU waits for the GPU, as in `.item()`, and the GPU then idles for 10% of the step. A
    synchronize that ends a step does not count.

    It saves: the idle time until the CPU is ahead again. If the wait is inside a loop over items,
    that loop's other costs too.
    """
    accounts, wasteful = case.budget.accounts, wasteful_copies(case)
    costs = {
        wait: ns
        for wait, ns in accounts.after_waits.items()
        if wait.charge.cause == causes.SYNC and wait.activity not in wasteful
    }
    idle = case.idle_ns(sum(costs.values()), causes.SYNC)
    count = sum(accounts.waits[wait] for wait in costs)
    often = FEWEST_LAUNCHES * case.step_count
    # Waits in a loop over items go only when the loop is batched, and its other costs with them.
    looping = [wait.charge.stack for wait in costs if accounts.waits[wait] >= often]
    functions = set(map(case.sources.function, looping))
    beside = [stack for stack in _in_loops(case) if case.sources.function(stack) in functions]
    saved = idle + case.cost_at([*looping, *beside], (causes.COPIES, causes.LAUNCH, causes.CPU))
    saved += case.cost_at(beside, [causes.COMPUTE])
    if not (idle and case.matters(saved)):
        return None
    before = case.work.activity(max(costs, key=costs.__getitem__).activity)
    purpose, advice = SYNC_REMEDIES.get(before["name"], SYNC_REMEDIES["other"])
    in_a_loop = f" The rest of that loop takes {format_time(saved - idle)}." * (saved > idle)
    return Finding(
        title="The CPU stops to wait for the GPU, which then runs dry",
        evidence=(
            f"The CPU waits for the GPU {case.times(count)} in {case.scope}{purpose}. With "
            f"nothing queued, the GPU then idles for {case.part(idle)}.{in_a_loop}"
        ),
        advice=f"{advice} {BATCH_THE_LOOP}" if in_a_loop else advice,
        most_saved_ns=saved,
        source=case.source((wait.charge.stack, ns) for wait, ns in costs.items()),
    )


@rule("graph-breaks", needs=[KERNELS, "events"])
def graph_breaks(case: Case) -> Finding | None:
    """`torch.compile` cut its graph at a line, which costs 10% of the step.

    It saves: the idle time and the unfused kernels inside the compiled function.
    """
    if not (breaks := case.session.query(GRAPH_BREAKS)):
        return None
    between_graphs = (causes.LAUNCH, causes.SYNC, causes.CPU)
    costs = (item for item in case.budget.costs.items() if item[0].cause in between_graphs)
    idle = sum(ns for charge, ns in costs if case.is_compiled(charge.stack))
    eager = (row for row in case.kernels_named(ELEMENTWISE.search))
    unfused = case.gpu_ns(sum(row["total_ns"] for row in eager if case.is_compiled(row["stack"])))
    if not case.matters(saved := idle + unfused):
        return None
    stack, _ = Counter(row["stack"] for row in breaks).most_common(1)[0]
    reason = next(row["detail"] for row in breaks if row["stack"] == stack).replace("`", "")
    effect = "idles" if idle > unfused else "runs kernels that were left unfused"
    return Finding(
        title="The compiled graph is cut into pieces",
        evidence=(
            f"Dynamo cannot trace this line: `{reason[:200]}`. That costs up to "
            f"{case.part(saved)}, in most of which the GPU {effect}."
        ),
        advice=(
            "Move that line out of the compiled function, or rewrite it with tensor operations "
            "such as `torch.where`. `torch.compile(fullgraph=True)` then names any other break."
        ),
        most_saved_ns=saved,
        source=case.sources.line(stack),
    )
