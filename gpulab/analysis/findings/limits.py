"""What holds a kernel back inside the GPU, by its shape and Nsight Compute's counters."""

from gpulab.analysis.counters import KEY
from gpulab.analysis.findings.case import KERNELS, Case, Finding, heaviest, quoted, rule, total_ns
from gpulab.analysis.findings.fusion import STREAMING_NS, chains
from gpulab.analysis.findings.slow_kernels import attention
from gpulab.analysis.names import COLLECTIVE, ELEMENTWISE
from gpulab.session.roles import Role
from gpulab.session.tables import Row
from gpulab.units import format_time

# Nsight Compute's own line between a kernel that is bound by a unit and one bound by latency.
BOUND_PERCENT = 60
LOW_OCCUPANCY_PERCENT = 35
STREAMING_BLOCKS = 1000
MEMORY_BOUND_SHARE = 0.25
UNCOALESCED_SHARE = 0.25
# However many blocks a kernel has, it takes about this long.
SHORTEST_KERNEL_NS = 3000

MOVE_LESS = (
    "Move fewer bytes: fuse neighbouring operations with `torch.compile`, and keep tensors in "
    "bf16 or fp16. A matrix-vector product needs a larger batch, or quantised weights."
)
COALESCE = (
    "Have neighbouring threads touch neighbouring addresses. In PyTorch, pass contiguous tensors "
    "rather than transposed or strided views."
)

BLOCKS = "grid_x::DOUBLE * grid_y * grid_z"
LAUNCHES = f"SELECT {KEY}, activity, stack, count, total_ns"
SMALL = f"""
{LAUNCHES}, ({BLOCKS})::INTEGER AS blocks, room
FROM measured_totals JOIN (SELECT process, device, multiprocessors AS room FROM devices)
    USING (process, device)
WHERE {BLOCKS} BETWEEN 1 AND room / 2 AND NOT regexp_matches(name, ?)
ORDER BY activity, caller
"""
STREAMING = f"""
SELECT name, stack, sum(count)::BIGINT AS count, sum(total_ns)::BIGINT AS total_ns
FROM measured_totals
WHERE total_ns >= {STREAMING_NS} * count AND {BLOCKS} >= {STREAMING_BLOCKS}
  AND regexp_matches(name, ?) AND activity NOT IN (SELECT unnest(?::INTEGER[]))
GROUP BY ALL ORDER BY ALL
"""
SAMPLED = f"""
FROM ({LAUNCHES} FROM measured_totals)
SEMI JOIN (SELECT {KEY} FROM {{}}.kernels) USING (name, grid, block) ORDER BY activity, stack
"""


@rule("small-grids", needs=[KERNELS], tries=["batch=larger"])
def small_grids(case: Case) -> Finding | None:
    """Kernels have blocks for at most half of the GPU's multiprocessors, and nothing runs on other
    streams meanwhile.

    It saves: Nsight Compute's estimate. Without one, the idle multiprocessors' share of the
    kernels' time, less 3 µs a launch.
    """
    rows = _small_launches(case)
    measured = {_shape(kernel): kernel for kernel in _measured(case)}
    gains = [_spreading_gain(row, measured.get(_shape(row))) for row in rows]
    # Kernels on other streams may be filling the rest of the GPU.
    alone = case.exposed_ns(rows)
    saved = sum(gains) * alone / max(1, total_ns(rows))
    if not case.matters_on_gpu(saved):
        return None
    worst = rows[gains.index(max(gains))]
    return Finding(
        title="Kernels are too small to fill the GPU",
        evidence=(
            f"Kernels with blocks for at most half of the GPU's {worst['room']} multiprocessors "
            f"take {case.part(alone)}. {quoted(worst['name'])} runs for "
            f"{format_time(worst['total_ns'] / worst['count'])} on {worst['blocks']} of them."
        ),
        advice=(
            "Give each launch more work: use a larger batch, or turn a loop over items into one "
            "batched call. In a kernel of your own, split the work over more blocks."
        ),
        most_saved_ns=saved,
        source=case.source(zip((row["stack"] for row in rows), gains, strict=True)),
    )


@rule("low-occupancy", needs=[KERNELS, "counters"], tries=["batch=larger"])
def low_occupancy(case: Case) -> Finding | None:
    """Nsight Compute finds an occupancy under 35%, with neither compute nor memory at 60%. Fast
    matrix kernels have few warps by design, and do not meet that.

    It saves: Nsight Compute's estimate. Without one, the unused capacity of compute or memory,
    whichever is busier.
    """
    if not _measured(case):
        return None
    small = set(map(_shape, _small_launches(case)))
    starved = [
        kernel
        for kernel in _measured(case)
        if (kernel["occupancy_percent"] or 100) < LOW_OCCUPANCY_PERCENT
        and _busiest_percent(kernel) < BOUND_PERCENT
        and _shape(kernel) not in small
    ]
    saved = case.gpu_ns(sum(map(_occupancy_gain, starved)))
    if not case.matters_on_gpu(saved):
        return None
    worst = max(starved, key=_occupancy_gain)
    allowed = worst["most_occupancy_percent"]
    return Finding(
        title="Kernels keep too few warps running to hide their latency",
        evidence=(
            f"Such kernels take {case.part(case.gpu_ns(total_ns(starved)))}. "
            f"{quoted(worst['name'])} reaches {worst['occupancy_percent']:.0f}% occupancy"
            + (f", of the {allowed:.0f}% that its launch allows," if allowed else ",")
            + f" and no unit of the GPU is over {_busiest_percent(worst):.0f}% busy."
        ),
        advice=_occupancy_remedy(worst),
        most_saved_ns=saved,
        source=case.source_of(_launches_of(case, [worst])),
    )


@rule("memory-bound", needs=[KERNELS], tries=["dtype=half", "compile=on"])
def memory_bound(case: Case) -> Finding | None:
    """A quarter of the GPU's busy time is in kernels whose memory throughput is at least 60%, and
    1.5 times their compute. Without counters, elementwise kernels of 20 µs and 1,000 blocks or more
    count.

    It saves: their time, less that of their arithmetic.
    """
    measured = _measured(case)
    bound = [
        kernel
        for kernel in measured
        if kernel["memory_percent"] >= max(BOUND_PERCENT, 1.5 * kernel["compute_percent"])
    ]
    counted = [row["activity"] for row in _launches_of(case, measured)]
    streaming = case.session.query(STREAMING, ELEMENTWISE.pattern, counted)
    # Those that have a cause of their own are its finding's.
    fusible = chains(case)
    claimed = attention(case).stacks | (fusible.stacks if fusible else set())
    has_breaks = case.session.query("FROM events WHERE kind = 'graph break' LIMIT 1")
    streaming = [
        row
        for row in streaming
        if not (row["stack"] in claimed or (has_breaks and case.is_compiled(row["stack"])))
    ]
    time = case.gpu_ns(total_ns(bound) + total_ns(streaming))
    # With no traffic at all, a kernel would still take as long as its arithmetic.
    arithmetic = sum(k["total_ns"] * k["compute_percent"] / 100 for k in bound)
    saved = time - case.gpu_ns(arithmetic)
    if time < MEMORY_BOUND_SHARE * case.busy_ns or not case.matters_on_gpu(saved):
        return None
    advice = MOVE_LESS
    if total_ns(bound) > total_ns(streaming):
        worst = bound[0]
        detail = (
            f"{quoted(worst['name'])} uses {worst['memory_percent']:.0f}% of the memory system's "
            f"throughput and {worst['compute_percent']:.0f}% of the compute units'."
        )
        if (wasted := _estimate(worst, "UncoalescedGlobalAccess")) >= UNCOALESCED_SHARE:
            detail += f" Nsight Compute puts {wasted:.0%} of its time down to uncoalesced accesses."
            advice = COALESCE
    else:
        mean = total_ns(streaming) / sum(row["count"] for row in streaming)
        detail = (
            f"Elementwise ones, above all {heaviest(streaming)}, each pass over a whole tensor, "
            f"in {format_time(mean)} on average."
        )
    return Finding(
        title="Kernels spend their time moving data",
        evidence=f"Kernels that are limited by memory take {case.part(time)}. {detail}",
        advice=advice,
        most_saved_ns=saved,
        source=case.source_of(streaming + _launches_of(case, bound)),
    )


def _measured(case: Case) -> list[Row]:
    kernels = case.counters["kernels"] if case.counters else []
    return [k for k in kernels if None not in (k["compute_percent"], k["memory_percent"])]


def _busiest_percent(kernel: Row) -> float:
    return float(max(kernel["compute_percent"], kernel["memory_percent"]))


def _small_launches(case: Case) -> list[Row]:
    return case.session.query(SMALL, COLLECTIVE.pattern)


def _spreading_gain(row: Row, measured: Row | None) -> float:
    """Return Nsight Compute's estimate, or else the time if every multiprocessor took a part."""
    if measured and (estimate := _estimate(measured, "LaunchConfiguration")):
        return float(row["total_ns"] * estimate)
    spreadable = max(0, row["total_ns"] - row["count"] * SHORTEST_KERNEL_NS)
    return float(spreadable * (1 - row["blocks"] / row["room"]))


def _occupancy_gain(kernel: Row) -> float:
    """Return Nsight Compute's estimate, or else the time until the busiest unit is at its limit."""
    share = _estimate(kernel, "Occupancy") or 1 - _busiest_percent(kernel) / 100
    return float(kernel["total_ns"] * share)


def _estimate(kernel: Row, topic: str) -> float:
    """Return the largest share of the kernel's time that a rule on this topic expects to save."""
    hints = (hint for hint in kernel["rules"] if hint["saved_ns"] and topic in (hint["rule"] or ""))
    return float(max((hint["speedup_percent"] for hint in hints), default=0) / 100)


def _occupancy_remedy(kernel: Row) -> str:
    if (kernel["waves"] or 1) < 1:
        return "Give each launch more work, with a larger batch: its blocks do not fill the GPU."
    if (kernel["most_occupancy_percent"] or 0) >= 2 * LOW_OCCUPANCY_PERCENT:
        return "Even out the work among warps and blocks, so that they end together."
    return (
        "Fit more warps on a multiprocessor: use blocks of 128 to 256 threads, and fewer "
        "registers (`__launch_bounds__`) or less shared memory for each."
    )


def _launches_of(case: Case, measured: list[Row]) -> list[Row]:
    shapes = {_shape(kernel) for kernel in measured}
    sampled = case.session.with_role(Role.COUNTERS)[:1] if shapes else []
    rows = (row for name in sampled for row in case.session.query(SAMPLED.format(name)))
    return [row for row in rows if _shape(row) in shapes]


def _shape(kernel: Row) -> tuple[object, ...]:
    return (kernel["name"], *kernel["grid"], *kernel["block"])
