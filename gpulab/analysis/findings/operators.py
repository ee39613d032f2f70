"""Operators that do their work badly, by their shapes and by the GPU's peaks."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from gpulab.analysis import causes
from gpulab.analysis.findings.case import KERNELS, Case, Finding, quoted, rule
from gpulab.analysis.model.flops import MATRIX_KERNEL
from gpulab.analysis.model.operators import OperatorTimes, operator_times
from gpulab.analysis.model.peaks import HALF
from gpulab.analysis.names import COLLECTIVE
from gpulab.analysis.stack_meaning import Meanings
from gpulab.session.tables import Row
from gpulab.units import format_bytes, format_flops, format_share, format_time

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
# Tensor cores load 16 bytes at once, and work best on multiples of 64 elements.
ALIGNMENT, BEST_ALIGNMENT = {**dict.fromkeys(HALF, 8), "tf32": 4}, 64
SMALLEST_TO_PAD = 100
# The shares of its nearer roof that a good kernel reaches, and that a bad one stays below.
GOOD, POOR, FAR_BELOW = 0.65, 0.35, 0.1
# A shorter call is slow for being small, which other rules find.
SHORTEST_CALL_NS = 200_000
LARGE_SHARE = 0.2
OUTPUTS = """
SELECT sum(blocks.bytes) AS bytes FROM operator_calls
JOIN numbered_operators AS own ON own.rowid = operator
JOIN allocations AS blocks ON blocks.process = own.process AND blocks.thread = own.thread
 AND blocks.start_ns BETWEEN own.start_ns AND own.start_ns + own.duration_ns AND blocks.device >= 0
WHERE own.name = $1 AND own.inputs = $2
"""
INPUTS = "SELECT sum(bytes) AS bytes FROM operator_calls WHERE name = $1 AND inputs = $2"


@rule("misaligned-shapes", needs=[KERNELS, "operators"])
def misaligned_shapes(case: Case) -> Finding | None:
    """Matrix products in 16 bits or TF32 reach under 35% of the roofline, and a dimension of 100 or
    more is not a multiple of 16 bytes.

    It saves: their time, less what they would take at 65% of the roofline.
    """
    if not ((times := operator_times(case.session)) and (found := _misaligned(times))):
        return None
    size, rows = max(found.items(), key=lambda item: sum(map(_gain, item[1])))
    saved = times.basis.mean(sum(map(_gain, rows)))
    if not case.matters_on_gpu(saved):
        return None
    worst = max(rows, key=_gain)
    padded = -(-size // BEST_ALIGNMENT) * BEST_ALIGNMENT
    return Finding(
        title="A dimension misses the tensor cores' alignment",
        evidence=(
            f"{size:,} is no multiple of {ALIGNMENT[worst['dtype']]}. The matrix products that "
            f"have it take {case.part(times.basis.mean(sum(row['gpu_ns'] for row in rows)))}, "
            f"and the largest reaches {format_flops(worst['flops_per_second'])}/s, "
            f"{format_share(worst['flops_of_peak'])} of the GPU's peak."
        ),
        advice=(
            f"Pad that dimension from {size:,} to {padded:,}. For a vocabulary or a set of "
            "classes, the extra outputs are simply never the target."
        ),
        most_saved_ns=saved,
        source=times.sources.costliest((p["stack"], p["ns"]) for r in rows for p in r["work"]),
    )


@rule("slow-operator", needs=[KERNELS, "operators"])
def slow_operator(case: Case) -> Finding | None:
    """An operator of 200 µs or more a call reaches under a tenth of both peak compute and peak
    bandwidth, for 20% of the GPU's busy time, and no other finding says why.

    It saves: its time, less what it would take at 65% of the roofline.
    """
    if not ((times := operator_times(case.session)) and times.peaks):
        return None
    explained = [id(row) for rows in _misaligned(times).values() for row in rows]
    slow: dict[str, list[Row]] = defaultdict(list)
    for row in times.rows:
        is_large = row["gpu_ns"] >= max(0.02 * times.total_ns, SHORTEST_CALL_NS * row["count"])
        if is_large and id(row) not in explained and (rated := _with_traffic(times, row)):
            slow[row["name"]] += [rated] * (_reached(rated) < FAR_BELOW)
    rows = max(slow.values(), key=lambda rows: sum(map(_gain, rows)), default=[])
    saved = times.basis.mean(sum(map(_gain, rows)))
    if saved < LARGE_SHARE * case.busy_ns or not case.matters_on_gpu(saved):
        return None
    worst = max(rows, key=_gain)
    meanings = Meanings(times.sources)
    stack = max(worst["work"], key=lambda part: part["ns"])["stack"]
    role = ", the backward of that line," * (meanings.of(stack).phase == causes.BACKWARD)
    arithmetic = worst["flops"] and (
        f" and {format_share(worst['flops_of_peak'])} of its arithmetic"
    )
    return Finding(
        title="An operator runs far below what the GPU can do",
        evidence=(
            f"{quoted(worst['name'].removeprefix('aten::'))}{role} takes "
            f"{case.part(times.basis.mean(sum(row['gpu_ns'] for row in rows)))}. On "
            f"`{worst['shapes'][:150]}` a call moves "
            f"{format_bytes(worst['bytes'] / worst['count'])} in "
            f"{format_time(worst['gpu_ns'] / worst['count'])}, which is "
            f"{format_share(worst['bytes_of_peak'])} of the GPU's bandwidth{arithmetic or ''}."
        ),
        advice=(
            "Compute that line with other operators, or along another dimension. Repeated indices "
            "and strided inputs are the usual reasons: `F.embedding` or `index_select` has a "
            "faster backward than `table[indices]`. `torch.compile` may write a better kernel."
        ),
        most_saved_ns=saved,
        source=times.sources.costliest((p["stack"], p["ns"]) for r in rows for p in r["work"]),
    )


def _misaligned(times: OperatorTimes) -> dict[int, list[Row]]:
    """Group the slow products by an odd size. The rows of a forward product need no alignment."""
    meanings, slow, culprits = Meanings(times.sources), defaultdict(list), set()
    for row in times.rows:
        is_rated = row["name"] in PRODUCTS and row["dtype"] in ALIGNMENT and row["flops_of_peak"]
        if not is_rated or _reached(row) >= POOR:
            continue
        *_, left, right = _shapes(row["shapes"])
        odd = {
            size
            for size in (left[-2], *right[-2:])
            if size >= SMALLEST_TO_PAD and size % ALIGNMENT[row["dtype"]]
        }
        if any(meanings.of(part["stack"]).phase != causes.BACKWARD for part in row["work"]):
            culprits |= odd & set(right[-2:])
        for size in odd:
            slow[size].append(row)
    return {size: rows for size, rows in slow.items() if size in culprits}


def _with_traffic(times: OperatorTimes, row: Row) -> Row | None:
    """Rate a row. Without FLOPs, its traffic is taken for its inputs and all that it allocates."""
    if row["flops"]:
        return row if row["flops_of_peak"] else None
    kernels = [part["kernel"] or "" for part in row["work"]]
    computes = any(MATRIX_KERNEL.search(k) or COLLECTIVE.search(k) for k in kernels)
    if computes or not (times.peaks and row["name"].startswith("aten::")):
        return None
    if re.search("linalg|fft|rnn|lstm|dist|ctc|sort|topk|foreach|fused|cat|stack", row["name"]):
        return None  # which do much arithmetic, make many passes, or list their inputs
    if not (row["shapes"] and times.session.is_stored("allocations")):
        return None
    parts = (times.session.query(sql, row["name"], row["shapes"]) for sql in (INPUTS, OUTPUTS))
    moved = sum(part[0]["bytes"] or 0 for part in parts)
    share = 1e9 * moved / row["gpu_ns"] / times.peaks.bytes
    return row | {"bytes": moved, "bytes_of_peak": share} if moved else None


def _reached(row: Row) -> float:
    return float(max(row["flops_of_peak"] or 0, row["bytes_of_peak"] or 0))


def _gain(row: Row) -> float:
    return float(row["gpu_ns"] * max(0, 1 - _reached(row) / GOOD))


def _shapes(inputs: str) -> Iterator[list[int]]:
    return map(json.loads, re.findall(r"\[\d+(?:, \d+)+\]", inputs))
