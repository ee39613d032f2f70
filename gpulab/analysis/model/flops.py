"""A step's arithmetic, and the share of the GPU's peak that it reaches: its MFU."""

import re

from gpulab.analysis import basis
from gpulab.analysis.model.operators import OperatorTimes
from gpulab.analysis.scope import while_measuring
from gpulab.session.session import Session
from gpulab.session.summary_format import Flops, Steps

MATRIX_KERNEL = re.compile(
    r"(?i)gemm|nvjet|xmma|matmul|conv(?!ert)|[dw]grad|cudnn_|flash|fmha|attention|attn|triton_tem"
)
# Where more of the matrix kernels' time has no count, an MFU would be far too low.
MOST_UNCOUNTED = 0.2


def of_gpu(times: OperatorTimes, steps: Steps) -> Flops | None:
    counted = [row for row in times.rows if row["flops"]]
    if not counted:
        return None
    kernels = [part for row in times.rows for part in row["work"] if part["kind"] == "kernel"]
    matrix = [part for part in kernels if MATRIX_KERNEL.search(part["kernel"] or "")]
    uncounted_ns = sum(part["ns"] for part in matrix if not part["is_counted"])
    covered_ns = sum(part["ns"] for part in kernels if part["is_counted"])
    is_whole = uncounted_ns <= MOST_UNCOUNTED * (uncounted_ns + covered_ns)
    peaks = [times.peaks and times.peaks.flops_for(row["dtype"]) for row in counted]
    is_known = is_whole and all(peaks) and steps["mean_ns"]
    is_alike = (steps["basis"] == "step") == bool(times.basis.steps)
    at_peak = sum(row["flops"] / peak for row, peak in zip(counted, peaks, strict=True) if peak)
    by_dtype = {row["dtype"]: 0.0 for row in counted}
    for row in counted:
        by_dtype[row["dtype"]] += row["flops"]
    return {
        "per_step": round(times.basis.mean(sum(by_dtype.values()))),
        "mfu": times.basis.mean(at_peak) * 1e9 / steps["mean_ns"]
        if is_known and is_alike
        else None,
        "coverage": covered_ns / max(1, times.total_ns),
        "is_whole": is_whole,
        "dtype": max(by_dtype, key=by_dtype.__getitem__),
    }


def of_cpu(session: Session) -> Flops | None:
    (found,) = session.query(
        "SELECT sum(flops)::DOUBLE AS flops, sum(duration_ns) FILTER (flops > 0) AS ns,"
        " sum(self_ns) FILTER (regexp_matches(name, 'rnn|lstm|gru')) AS uncounted_ns,"
        " sum(self_ns) AS all_ns, arg_max(dtype, flops) AS dtype"
        f" FROM {while_measuring('operators')}"
    )
    if not found["flops"]:
        return None
    return {
        "per_step": round(basis.of_host(session, "operators").mean(found["flops"])),
        "mfu": None,
        "coverage": min(1, found["ns"] / max(1, found["all_ns"])),
        "is_whole": (found["uncounted_ns"] or 0) <= MOST_UNCOUNTED * found["ns"],
        "dtype": found["dtype"],
    }
