"""What to do about each kind of stall. The advice follows from what the profile shows of it."""

import itertools
import re
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpulab.analysis import causes
from gpulab.analysis.causes import Charge
from gpulab.analysis.findings.case import Case
from gpulab.analysis.names import CUDNN_ATTENTION
from gpulab.errors import INVOKE

Costs = Mapping[Charge, float]
SEE_THE_CPU = (
    f"Record the program with `{INVOKE} profile`, which samples what the CPU does, or with "
    "torch.profiler's `with_stack=True`. The timeline shows the longest gap."
)
SEE_THE_SERVER = (
    "Check that the server had requests waiting, and then see what its CPU does between two runs "
    "of the model: scheduling, preparing inputs or processing outputs. vLLM's `--async-scheduling` "
    "and SGLang's overlap scheduler do that while the GPU works."
)
RECOMPILES = """
SELECT detail, stack FROM {0}.events
WHERE kind = 'compile' AND detail <> '' ORDER BY start_ns DESC LIMIT 1
"""
# Dynamo puts a number before the guard that failed, and its source after it.
AROUND_A_GUARD = re.compile(r"^\d+/\d+: |\s+# .*", re.DOTALL)


class Remedy(NamedTuple):
    advice: str
    evidence: str = ""
    blamed: Costs | None = None  # if only some of the costs are at the line to change


def for_slow_code(case: Case, costs: Costs) -> Remedy:
    has_cudnn = any(re.search(CUDNN_ATTENTION, row["name"] or "") for row in case.kernels)
    if has_cudnn and share(costs, lambda charge: _is_in_attention(case, charge)) > 0.5:
        return Remedy(
            "Turn cuDNN's attention off with `torch.backends.cuda.enable_cudnn_sdp(False)`, or "
            "pad the inputs to a few lengths.",
            "That attention runs on cuDNN, which makes a plan for each new length.",
        )
    if case.is_serving:
        return Remedy(SEE_THE_SERVER)
    where = "on the GPU or in another process" if case.work.lanes else "in another process"
    if case.budget.schema == "torch" and share(costs, lambda charge: not charge.detail) > 0.5:
        # That profiler cannot tell a call that computes from one that sleeps.
        return Remedy(f"Make that line work or wait less, run it less often, or run it {where}.")
    return Remedy(f"Vectorise that code, run it only every few steps, or run it {where}.")


def for_blocking(case: Case, costs: Costs) -> Remedy:
    if share(costs, lambda charge: charge.cause == causes.SLEEP) > 0.5:
        return Remedy("Remove the sleep, or wait in another thread.", "It sleeps.")
    if share(costs, lambda charge: charge.cause == causes.IO) > 0.5:
        advice = "Do that less often, or in another thread while the step goes on."
        return Remedy(advice, "It waits for a file, a pipe or the network.")
    return Remedy(
        "If that line waits for a result, collect it once the next step has been started. If it "
        "waits for a lock, let the other thread hold that for less time."
    )


def for_logging(case: Case, costs: Costs) -> Remedy:
    return Remedy(
        "Log, and compute metrics, only every 50 or 100 steps. In between, add the values up "
        "where they are, without reading them."
    )


def for_checkpoints(case: Case, costs: Costs) -> Remedy:
    return Remedy(
        "Save less often, or in the background: `torch.distributed.checkpoint.async_save`, or "
        "Orbax's `AsyncCheckpointer`."
    )


def for_collections(case: Case, costs: Costs) -> Remedy:
    if share(costs, lambda charge: charge.detail == "explicit") > 0.5:
        return Remedy("Take `gc.collect()` out of the loop. A tensor is freed without it.")
    return Remedy(
        "Call `gc.freeze()` once the model and data are loaded, so that collections pass over "
        "them. Or make fewer objects in the step.",
        "Python starts these collections by itself, at whichever line makes an object.",
    )


def for_recompiles(case: Case, costs: Costs) -> Remedy:
    latest = case.session.query(RECOMPILES.format(case.budget.schema))
    reason = " ".join(AROUND_A_GUARD.sub("", latest[0]["detail"]).split())[:200] if latest else ""
    advice = (
        "Keep what the compiled function depends on the same from step to step: pad to a few "
        "shapes, pass numbers as tensors, and compile once, outside the loop."
    )
    if share(costs, lambda charge: passes(case, charge, "torch/_")) > 0.5:
        advice += " `torch.compile(dynamic=True)` lets shapes vary."
    return Remedy(advice, reason and f"The latest reason: `{reason.replace('`', '')}`.")


def for_allocations(case: Case, costs: Costs) -> Remedy:
    emptying = {c: ns for c, ns in costs.items() if passes(case, c, " empty_cache$")}
    if emptying:
        advice = (
            "Take `torch.cuda.empty_cache()` out of the loop. It waits for the GPU, and the next "
            "step must get the same memory back from the driver."
        )
        return Remedy(advice, blamed=emptying)
    if share(costs, lambda charge: "Host" in charge.detail) > 0.5:
        return Remedy("Pin one buffer once and reuse it, or let the loader pin its batches.")
    if share(costs, lambda charge: "Free" in charge.detail or not charge.detail) > 0.1:
        return Remedy(
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or use less memory. An "
            "allocator that runs out gives back all that it has cached, and tries again."
        )
    return Remedy("Keep the tensors' sizes the same from step to step, or run the largest first.")


def for_loading(case: Case, costs: Costs) -> Remedy:
    return Remedy("Capture each graph once and replay it, and pad inputs to a few shapes.")


def for_anomaly_mode(case: Case, costs: Costs) -> Remedy:
    return Remedy(
        "Remove `set_detect_anomaly(True)` or `detect_anomaly()`: they are for debugging."
    )


def for_the_gil(case: Case, costs: Costs) -> Remedy:
    return Remedy(
        "Move that thread's work to another process, or into code that lets go of the GIL, such "
        "as NumPy's. After each operator the step waits up to 5 ms to get the GIL back."
    )


def for_cores(case: Case, costs: Costs) -> Remedy:
    busy, cpus = cpu_load(case)
    if 0 < busy < cpus / 2:
        return Remedy(
            "Let the program use more cores: check `taskset`, `sched_setaffinity` and any CPU "
            "limit of its container. Or give it fewer threads and workers.",
            f"Only {busy:.1f} of the host's {cpus:g} CPUs are busy.",
        )
    return Remedy(
        "Run fewer threads and workers (`OMP_NUM_THREADS`, `num_workers`), stop what else runs on "
        f"the host, or use {larger_machine(case)}."
    )


def larger_machine(case: Case) -> str:
    return case.hardware.larger_machine or "a machine with more CPUs"


def cpu_load(case: Case) -> tuple[float, float]:
    """Return how many CPUs were busy, and how many there are. Both are 0 if that is not known."""
    rows = [row for row in case.samples("cpu_load") if row["cpus"] and row["busy_cpus"]]
    busy, cpus = (statistics.fmean([r[k] for r in rows] or [0]) for k in ("busy_cpus", "cpus"))
    return busy, cpus


def passes(case: Case, charge: Charge, pattern: str, frames: int | None = None) -> bool:
    """Say whether a frame of the stack matches, or one of so many innermost `frames`."""
    looked_at = itertools.islice(case.budget.sources.outwards(charge.stack), frames)
    return any(re.search(pattern, f"{frame['file']} {frame['function']}") for frame in looked_at)


def _is_in_attention(case: Case, charge: Charge) -> bool:
    """Say whether the innermost frame is a library's call of PyTorch's fused attention."""
    frame = next(iter(case.sources.outwards(charge.stack)), None)
    return bool(frame and re.search("sdpa|multi_head_attention_forward", frame["function"] or ""))


def share(costs: Costs, test: Callable[[Charge], bool]) -> float:
    return sum(ns for charge, ns in costs.items() if test(charge)) / max(1, sum(costs.values()))
