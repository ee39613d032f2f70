"""The summary's figures about the model."""

import math

from gpulab.analysis import basis, hotspots
from gpulab.analysis.measures import PEAK_MEMORY
from gpulab.analysis.model import flops
from gpulab.analysis.model.memory import memory_of
from gpulab.analysis.model.modules import gpu_modules, module_tree
from gpulab.analysis.model.operators import operator_times
from gpulab.analysis.scope import while_measuring
from gpulab.analysis.sources import Sources
from gpulab.session.batches import batch_of
from gpulab.session.session import Session
from gpulab.session.summary_format import (
    Flops,
    MemoryUse,
    ModuleTime,
    OperatorTime,
    Steps,
    Throughput,
)

SAMPLES_BY_STACK = f"""
SELECT stack, sum(duration_ns) AS ns FROM {while_measuring("{0}.samples", "{0}")}
SEMI JOIN {{0}}.steps USING (process, thread) GROUP BY ALL ORDER BY 1
"""


def gpu_by_operator(session: Session) -> list[OperatorTime]:
    times = operator_times(session)
    return times.listed(_basis(session, times.basis)) if times else []


def gpu_by_module(session: Session) -> list[ModuleTime]:
    if not (times := operator_times(session)):
        return []
    return gpu_modules(times, times.basis.mean(1) / _basis(session, times.basis).mean(1))


def cpu_by_module(session: Session) -> list[ModuleTime]:
    """Share out the stepping thread's time in a profile of operators, by samples of its stacks."""
    rows = session.query(SAMPLES_BY_STACK.format(session.profile))
    sources = Sources(session, session.profile)
    return module_tree(sources, ((row["stack"], row["ns"]) for row in rows))


def flop_figures(session: Session, steps: Steps) -> Flops | None:
    if times := operator_times(session):
        return flops.of_gpu(times, steps)
    return flops.of_cpu(session) if session.is_stored("operators") else None


def throughput(session: Session, steps: Steps) -> Throughput | None:
    batch = batch_of(session)
    if not (batch and steps["basis"] == "step" and steps["mean_ns"]):
        return None
    per_second = 1e9 / steps["mean_ns"]
    return {
        "samples_per_step": batch.samples,
        "tokens_per_step": batch.tokens,
        "samples_per_second": batch.samples and batch.samples * per_second,
        "tokens_per_second": batch.tokens and batch.tokens * per_second,
        "read_from": batch.read_from,
    }


def memory_figures(session: Session) -> MemoryUse | None:
    if not (memory := memory_of(session)) or not memory.peak_bytes:
        return None
    factor, batch = memory.largest_batch_factor(), batch_of(session)
    each = batch and batch.each_call
    return {
        "pass": memory.schema,
        "process": memory.process,
        "device": memory.device if memory.device >= 0 else None,
        "peak_bytes": memory.peak_bytes,
        "steps": len(memory.steps),
        "run_peak_bytes": memory.run_peak_bytes,
        "reserved_bytes": memory.reserved_bytes,
        "limit_bytes": memory.limit_bytes,
        "has_run_out": bool(memory.failure),
        "by_category": memory.by_category(),
        "by_line": hotspots.top_lines(session, PEAK_MEMORY),
        "batch": each,
        "largest_batch_factor": factor,
        "largest_batch": math.floor(each * factor) if each and factor else None,
    }


def _basis(session: Session, own: basis.Basis) -> basis.Basis:
    """Return the profile's steps, so that these totals can stand beside those of its kernels."""
    over = basis.of_work(session)
    return over if bool(over.steps) == bool(own.steps) else own
