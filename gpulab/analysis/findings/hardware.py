"""The GPU's clocks and memory."""

import statistics
from collections import Counter
from math import inf

from gpulab.analysis.findings.case import KERNELS, Case, Finding, rule
from gpulab.errors import INVOKE
from gpulab.session.tables import Row
from gpulab.units import format_bytes, format_share

FEWEST_SAMPLES = 3
THROTTLED_SHARE = 0.25
NOTICEABLE_SLOWING = 0.05
NEARLY_FULL = 0.9
# A slice has a little less memory than its name says, and a run's peak varies.
SLICE_MARGIN = 1.2

POWER = (
    "its power limit",
    "Lower the power that each step needs, with bf16 or fewer passes over memory, or use a GPU "
    "with a higher limit. `nvidia-smi -q -d POWER` shows whether this one's is set below its most.",
)
HEAT = ("heat", "Check the cooling, or move to another machine. Timings will drift until then.")
FAULT = ("a hardware brake", "Check the power supply and cooling, or move to another machine.")
THROTTLES = {
    "sw_power_cap": POWER,
    "sw_thermal_slowdown": HEAT,
    "hw_thermal_slowdown": HEAT,
    "hw_power_brake_slowdown": FAULT,
    "hw_slowdown": FAULT,
}


@rule("throttled", needs=[KERNELS, "telemetry"])
def throttled(case: Case) -> Finding | None:
    """Heat, a hardware brake or a lowered power limit holds the GPU's clock down, in a quarter of
    the samples and by 5% on average. It needs three samples inside the measured steps, and ten are
    taken a second.

    It saves: the busy time, times the share of the clock that was lost.
    """
    by_gpu: dict[str, list[Row]] = {}
    for sample in _ours(case, case.samples("telemetry")):
        if (
            sample["sm_clock_mhz"]
            and sample["sm_clock_max_mhz"]
            and sample["utilization_percent"] != 0
        ):
            by_gpu.setdefault(sample["uuid"], []).append(sample)
    samples = max(by_gpu.values(), key=_slowing, default=[])
    held = [sample for sample in samples if _reasons(sample)]
    is_frequent = len(held) >= max(FEWEST_SAMPLES, THROTTLED_SHARE * len(samples))
    if not is_frequent or _slowing(samples) < NOTICEABLE_SLOWING:
        return None
    cause, advice = Counter(r for sample in held for r in _reasons(sample)).most_common(1)[0][0]
    clock = statistics.fmean(sample["sm_clock_mhz"] for sample in held)
    return Finding(
        title=f"The GPU is slowed by {cause}",
        evidence=(
            f"In {len(held):,} of {len(samples):,} samples its clock was held down, to "
            f"{clock:,.0f} MHz on average from a top speed of {held[0]['sm_clock_max_mhz']:,.0f}."
        ),
        advice=advice,
        most_saved_ns=case.busy_ns * _slowing(samples),
    )


@rule("memory-nearly-full", needs=[KERNELS], tries=["checkpointing=on", "dtype=half"])
def memory_nearly_full(case: Case) -> Finding | None:
    """The peak use of GPU memory is 90% or more.

    It saves: no time.
    """
    used, total = max(_peaks(case), key=lambda peak: peak[0] / peak[1], default=(0, 1))
    if used < NEARLY_FULL * total:
        return None
    return Finding(
        title="GPU memory is nearly full",
        evidence=(
            f"Use peaked at {format_bytes(used)} of {format_bytes(total)} "
            f"({format_share(used / total)}). A slightly larger input may not fit."
        ),
        advice=(
            "Make room with bf16, activation checkpointing or a smaller batch. "
            "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` cuts what fragmentation wastes. "
            "vLLM and JAX reserve most of the memory on purpose."
        ),
    )


@rule("fits-mig-slice", needs=[KERNELS])
def fits_mig_slice(case: Case) -> Finding | None:
    """A MIG slice of this GPU has 1.2 times the peak memory, and at least the share of compute that
    the program uses.

    It saves: no time.
    """
    peaks, busy = _peaks(case), case.steps["gpu_busy_share"]
    # The start-up of a whole process says nothing of how busy its real work keeps a GPU.
    if len(peaks) != 1 or busy is None or case.steps["basis"] == "whole-process":
        return None
    ((used, total),) = peaks
    fitting = [
        one
        for one in case.hardware.slices
        if one.memory_bytes >= SLICE_MARGIN * used and busy <= one.compute_share
    ]
    if not fitting:
        return None
    smallest = min(fitting, key=lambda one: (one.compute_share, one.memory_bytes))
    return Finding(
        title=f"This would fit a {smallest.name} MIG slice",
        evidence=(
            f"It uses at most {format_bytes(used)} of {format_bytes(total)}, and keeps the GPU "
            f"busy for {format_share(busy)} of {case.scope}."
        ),
        advice=(
            f"Cut the GPU into {smallest.name} slices with `{INVOKE} setup --mig`, and run a copy "
            f"on each. That saves money and not time: `{INVOKE} sweep --vary device=slices --goal "
            "latency=...` names the cheapest size that is fast enough."
        ),
    )


def _reasons(sample: Row) -> list[tuple[str, str]]:
    """A well-used GPU runs at the power that it was made for, which is no fault."""
    reasons = (sample["throttled_by"] or "").split(",")
    is_as_made = (sample["power_limit_watts"] or 0) >= (sample["default_power_limit_watts"] or inf)
    found = (THROTTLES[reason] for reason in reasons if reason in THROTTLES)
    return [reason for reason in found if not (reason == POWER and is_as_made)]


def _slowing(samples: list[Row]) -> float:
    lost = (1 - s["sm_clock_mhz"] / s["sm_clock_max_mhz"] if _reasons(s) else 0 for s in samples)
    return statistics.fmean(lost)


def _ours(case: Case, samples: list[Row]) -> list[Row]:
    """Keep the samples of the GPUs that this workload used."""
    uuids = {lane.gpu for lane in case.work.lanes}
    is_only_one = len({sample["uuid"] for sample in samples}) == 1
    return [sample for sample in samples if is_only_one or sample["uuid"] in uuids]


def _peaks(case: Case) -> list[tuple[int, int]]:
    """Return each GPU's bytes used and in all, untraced if possible: a profiler takes some."""
    name = next(iter(case.session.baselines), "main")
    sampled = case.session.query(
        "SELECT uuid, max(memory_used_bytes) AS used, max(memory_total_bytes) AS total"
        f" FROM {name}.telemetry GROUP BY uuid"
    )
    peaks = _ours(case, sampled) or case.session.query(
        "SELECT max(reserved_bytes) AS used, max(memory_bytes) AS total"
        " FROM memory JOIN devices USING (process, device) GROUP BY process, device"
    )
    return [(peak["used"], peak["total"]) for peak in peaks if peak["used"] and peak["total"]]
