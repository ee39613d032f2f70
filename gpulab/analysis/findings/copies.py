"""Copies between the host and the GPU that are slower, or more frequent, than they need be."""

from collections import Counter

from gpulab.analysis.causes import COPIES, FORWARD, SYNC
from gpulab.analysis.findings.case import KERNELS, Case, Finding, rule, total_ns
from gpulab.session.tables import Row
from gpulab.units import format_bytes

# Below this, a copy's cost is the wait for it, and pinning gains nothing.
LARGE_BYTES = 64_000
FEWEST_REPEATS = 8
COPY_BOUND_SHARE = 0.5
REPEATED, PAGEABLE = "repeated", "pageable"


def wasteful_copies(case: Case) -> dict[int, str]:
    """Return the one fault that each wasteful copy's activity is charged to."""
    faults = {
        row["activity"]: PAGEABLE
        for row in case.copies
        if row["host_memory"] == "pageable" and (row["bytes"] or 0) >= LARGE_BYTES
    }
    uploads = [row for row in case.copies if row["name"] == "HtoD" and row["bytes"]]
    counts: Counter[tuple[int, int | None]] = Counter()
    for row in uploads if case.work.is_in_steps else ():
        counts[row["bytes"], row["stack"]] += row["count"]
    return faults | {
        row["activity"]: REPEATED
        for row in uploads
        if counts[row["bytes"], row["stack"]] >= FEWEST_REPEATS * case.step_count
    }


@rule("pageable-copies", needs=[KERNELS, "copies"], tries=["pinned=on"])
def pageable_copies(case: Case) -> Finding | None:
    """Copies of 64 kB or more go to or from pageable memory, and take 10% of the step.

    It saves: the time in which only they run, plus the idle time that they cause.
    """
    rows, saved = _cost(case, PAGEABLE)
    if not case.matters(saved):
        return None
    advice = (
        "Pin the host memory (`DataLoader(pin_memory=True)` or `tensor.pin_memory()`) and copy "
        "with `non_blocking=True`. On a stream of its own, the copy then overlaps the kernels."
    )
    if rows[0]["name"] == "HtoD" and case.meanings.of(rows[0]["stack"]).phase == FORWARD:
        advice = (
            "If this is the same tensor in every forward pass, move it to the GPU once, as with "
            f"`register_buffer`. Otherwise, {advice[0].lower()}{advice[1:]}"
        )
    return Finding(
        title="Copies go through pageable memory",
        evidence=(
            f"{_traffic(case, rows, 'pageable host memory')} The CPU waits for such copies, and "
            f"they cost {case.part(saved)}."
        ),
        advice=advice,
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


@rule("repeated-copies", needs=[KERNELS, "copies"])
def repeated_copies(case: Case) -> Finding | None:
    """One line uploads the same number of bytes 8 or more times a step, which takes 10% of the
    step. A trace has no contents, so the data may differ.

    It saves: the time in which only they run, plus the idle time that they cause.
    """
    rows, saved = _cost(case, REPEATED)
    if not case.matters(saved):
        return None
    size = rows[0]["bytes"]
    count = sum(row["count"] for row in rows if row["bytes"] == size)
    return Finding(
        title="An upload of one size is repeated within a step",
        evidence=(
            f"A step uploads {format_bytes(size)} {case.times(count)}. Repeated uploads cost "
            f"{case.part(saved)}."
        ),
        advice=(
            "If it is the same tensor, move it to the GPU once, outside the loop. If they are "
            "pieces of something larger, stack them on the host and upload them together."
        ),
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


@rule("copy-bound", needs=[KERNELS, "copies"])
def copy_bound(case: Case) -> Finding | None:
    """Other copies of 64 kB or more, to or from the host, take half of the step.

    It saves: the time in which only they run.
    """
    wasteful = wasteful_copies(case)
    rows = [
        row
        for row in case.copies
        if row["name"] in ("HtoD", "DtoH")
        and (row["bytes"] or 0) >= LARGE_BYTES
        and row["activity"] not in wasteful
    ]
    least = max(1, COPY_BOUND_SHARE * case.seen_ns)
    if case.gpu_ns(total_ns(rows)) < least or (saved := case.exposed_ns(rows)) < least:
        return None
    return Finding(
        title="The GPU spends its time on copies to and from the host",
        evidence=(
            f"{_traffic(case, rows, 'the host')} For {case.part(saved)}, nothing else runs on "
            "the GPU."
        ),
        advice=(
            "Copy less: keep weights on the GPU rather than offloading them, and send inputs in "
            "their smallest type. Copy the rest ahead of time, on a stream of its own."
        ),
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


def _traffic(case: Case, rows: list[Row], place: str) -> str:
    moved = sum(row["bytes"] * row["count"] for row in rows)
    return (
        f"{case.scope.capitalize()} copies {format_bytes(moved / case.step_count)} to or from "
        f"{place}, at {format_bytes(moved / max(1, total_ns(rows)) * 1e9)}/s."
    )


def _cost(case: Case, fault: str) -> tuple[list[Row], float]:
    """Return a fault's copies, and their time plus the idle time that waiting for them caused."""
    activities = {a for a, its_fault in wasteful_copies(case).items() if its_fault == fault}
    rows = [row for row in case.copies if row["activity"] in activities]
    waits = case.budget.accounts.after_waits.items()
    idle = sum(ns for w, ns in waits if w.activity in activities and w.charge.cause == SYNC)
    stretch = max(1, case.budget.scales[COPIES] * case.step_count)
    return rows, case.exposed_ns(rows) * stretch + case.idle_ns(idle, SYNC)
