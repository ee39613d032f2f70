"""Passes over memory that a fused kernel, or another layout, would spare."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from gpulab.analysis import causes
from gpulab.analysis.findings.case import Case, Finding, heaviest, rule, total_ns
from gpulab.analysis.findings.slow_kernels import attention
from gpulab.analysis.names import ELEMENTWISE
from gpulab.analysis.program_kind import is_jax
from gpulab.session.arrays import run_starts
from gpulab.units import format_time

CONVERSION = re.compile(r"nchwToNhwc|nhwcToNchw")
# The optimizers that take `fused=True`, and the share of their kernels' time that it saves.
FUSIBLE = {"adam": 0.5, "adamw": 0.5, "adagrad": 0.5, "sgd": 0.4}
OPTIMIZER = re.compile(r"torch/optim/(\w+)\.py |^ Optimizer\.step#(\w+)\.step")
FUSED = re.compile(r"Fused(Adam|Sgd|Adagrad|Optimizer)|^triton")
SHORTEST_CHAIN = 4
# A shorter kernel spends its time on starting, and not on its tensor.
STREAMING_NS = 20_000
CHAINS_SHARE = 0.25


class Chains(NamedTuple):
    saved_ns: float  # over all steps
    runs: int
    kernels: int
    callers: Counter[int]
    stacks: set[int | None]


@rule("layout-conversions")
def layout_conversions(case: Case) -> Finding | None:
    """cuDNN transposes tensors to channels last and back, for 5% of the GPU's busy time.

    It saves: the time of those kernels.
    """
    rows = case.kernels_named(CONVERSION.search)
    saved = case.gpu_ns(total_ns(rows))
    if not case.matters_on_gpu(2 * saved) or is_jax(case.session):
        return None
    return Finding(
        title="Convolutions convert their tensors' layout, there and back",
        evidence=(
            f"The tensor cores want channels last, so cuDNN transposes the tensors "
            f"{case.times(sum(row['count'] for row in rows))}, in {heaviest(rows)} and its like. "
            f"That takes {case.part(saved)}."
        ),
        advice=(
            "Call `.to(memory_format=torch.channels_last)` on the model and on its input. "
            "Normalisation and pooling often gain from it too."
        ),
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


@rule("unfused-optimizer")
def unfused_optimizer(case: Case) -> Finding | None:
    """Adam, AdamW, Adagrad or SGD runs without `fused=True`, and fusing it would save 10% of the
    step.

    It saves: up to half of the time of its kernels and of the gaps between them.
    """
    kinds = {row["stack"]: _optimizer(case, row["stack"]) for row in case.kernels}
    rows = [row for row in case.kernels if kinds[row["stack"]]]
    if not rows or any(FUSED.search(row["name"] or "") for row in rows):
        return None
    kind, time = kinds[rows[0]["stack"]], case.gpu_ns(total_ns(rows))
    costs = (item for item in case.budget.costs.items() if item[0].phase == causes.OPTIMIZER)
    between = (causes.LAUNCH, causes.LATENCY)
    idle = sum(ns for c, ns in costs if c.cause in between and _optimizer(case, c.stack))
    if not case.matters(saved := FUSIBLE[kind] * (time + idle)):
        return None
    gaps = f", and the GPU idles between them for {format_time(idle)}" * (idle > time / 20)
    return Finding(
        title="The optimizer makes many passes over the weights",
        evidence=(
            f"Its step launches a kernel {case.times(sum(row['count'] for row in rows))}. They "
            f"take {case.part(time)}{gaps}."
        ),
        advice="Give the optimizer `fused=True`, which does all of it in one pass.",
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


@rule("elementwise-chain", tries=["compile=on"])
def elementwise_chain(case: Case) -> Finding | None:
    """Four or more elementwise kernels of at least 20 µs run in a row, outside compiled code, for
    25% of the GPU's busy time.

    It saves: the time of all but the longest kernel of each chain.
    """
    if not (found := chains(case)):
        return None
    saved = case.gpu_ns(found.saved_ns)
    return Finding(
        title="Elementwise kernels follow each other, each over a whole tensor",
        evidence=(
            f"Runs of {round(found.kernels / found.runs)} such kernels on average come "
            f"{case.times(found.runs)} in {case.scope}. Each kernel reads back what the one "
            f"before wrote, which wastes {case.part(saved)}."
        ),
        advice=(
            "Put that function, or the model, under `torch.compile`, which fuses a run into one "
            "kernel. Or use a fused operator, such as `F.gelu` or `F.rms_norm`."
        ),
        most_saved_ns=saved,
        source=case.source_of_callers(found.callers),
    )


def chains(case: Case) -> Chains | None:
    """Find runs of large elementwise kernels, if they matter and no other rule explains them."""
    elementwise = case.kernels_named(ELEMENTWISE.search)
    if case.gpu_ns(total_ns(elementwise)) < CHAINS_SHARE * case.busy_ns:
        return None
    claimed, stacks = attention(case).stacks, case.work.callers["stack"].to_pylist()
    meanings = map(case.meanings.of, stacks)
    is_free = np.array(
        [
            not (m.cause or m.phase == causes.OPTIMIZER or s in claimed or case.is_compiled(s))
            for s, m in zip(stacks, meanings, strict=True)
        ]
    )
    is_elementwise = case.work.named(ELEMENTWISE)
    saved, count, kernels, callers = 0.0, 0, 0, Counter[int]()
    for ran in (lane.measured for lane in case.work.lanes):
        fits = is_elementwise[ran["activity"]] & is_free[ran["caller"]]
        fits &= ran["duration_ns"] >= STREAMING_NS
        firsts = run_starts(fits)
        lengths = np.diff(firsts, append=len(fits))
        is_chain = fits[firsts] & (lengths >= SHORTEST_CHAIN)
        times = ran["duration_ns"] * np.repeat(is_chain, lengths)
        # The fused kernel takes about as long as the longest of them.
        saved += times.sum() - np.maximum.reduceat(times, firsts).sum()
        count, kernels = count + is_chain.sum(), kernels + lengths[is_chain].sum()
        callers.update(dict(enumerate(np.bincount(ran["caller"], times).astype(int).tolist())))
    if case.gpu_ns(saved) < CHAINS_SHARE * case.busy_ns or not case.matters(case.gpu_ns(saved)):
        return None
    return Chains(saved, int(count), int(kernels), +callers, {stacks[c] for c in +callers})


def _optimizer(case: Case, stack: int | None) -> str:
    """Name the optimizer of PyTorch's that a stack is in, if it could be fused."""
    if case.meanings.of(stack).phase != causes.OPTIMIZER:
        return ""
    frames = (f"{f['file'] or ''} {f['function']}" for f in case.sources.outwards(stack))
    names = ((m[1] or m[2]).lower() for frame in frames if (m := OPTIMIZER.search(frame)))
    return next((name for name in names if name in FUSIBLE), "")
