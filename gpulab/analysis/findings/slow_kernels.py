"""Slow kernels that their names give away, with no counters."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from gpulab.analysis.findings.case import KERNELS, Case, Finding, heaviest, rule, total_ns
from gpulab.analysis.names import COLLECTIVE, ELEMENTWISE, TENSOR_CORES
from gpulab.analysis.program_kind import is_training
from gpulab.session.tables import BACKWARD

MATMUL = re.compile(r"gemm|gemv|nvjet|xmma|matmul", re.IGNORECASE)
PLAIN_FP32 = re.compile(
    r"sgemm|_ffma|_simt_|scudnn|(fprop|[dw]grad)\w*_f32f32_f32f32|[dw]grad\w*_engine\w*<float,"
)
SOFTMAX = re.compile(r"^(?!.*(backward|logsoftmax|log_softmax)).*softmax", re.IGNORECASE)

# Half precision on tensor cores has 8 to 16 times the peak of fp32 without them.
MOST_TENSOR_SPEEDUP = 16
# Scaling, masking, casting and dropout around a softmax.
LONGEST_ATTENTION = 14
BACKWARD_OF = """
SELECT stack, total_ns FROM measured_totals WHERE stack IN (
    SELECT frame FROM frames WHERE function = ? AND caller IN (SELECT unnest(?::BIGINT[]))
)
"""


@rule("tensor-cores-unused", needs=[KERNELS], tries=["dtype=tf32", "dtype=half"])
def tensor_cores_unused(case: Case) -> Finding | None:
    """Matrix products or convolutions run in plain fp32 on a GPU that has tensor cores.

    It saves: 15/16 of their time.
    """
    known = case.session.query("SELECT max(try_cast(capability AS DOUBLE)) AS best FROM devices")
    capability = known[0]["best"]
    measured = case.counters["kernels"] if case.counters else []
    uses_them = {kernel["name"] for kernel in measured if kernel["tensor_percent"]}
    rows = case.kernels_named(
        lambda name: (
            PLAIN_FP32.search(name)
            and not (TENSOR_CORES.search(name) or name in uses_them)
            and (capability >= 7 if capability else not re.search("maxwell|pascal", name))
        )
    )
    time = case.gpu_ns(total_ns(rows))
    saved = time * (1 - 1 / MOST_TENSOR_SPEEDUP)
    if not case.matters_on_gpu(saved):
        return None
    advice = 'Run the model under `torch.autocast("cuda", torch.float16)`.'
    if is_training(case.session):
        advice += " Scale the loss with `torch.amp.GradScaler`, or small gradients will vanish."
    if (capability or 8) >= 8:
        advice = (
            'Run the model under `torch.autocast("cuda", torch.bfloat16)`, or keep fp32 tensors '
            'and allow TF32 with `torch.set_float32_matmul_precision("high")`.'
        )
    return Finding(
        title="Matrix work runs in fp32, without the tensor cores",
        evidence=(
            f"Matrix products and convolutions in plain fp32 take {case.part(time)}. "
            f"The largest is {heaviest(rows)}."
        ),
        advice=f"{advice} Check the outputs afterwards.",
        most_saved_ns=saved,
        source=case.source_of(rows),
    )


class Attention(NamedTuple):
    total_ns: int
    softmaxes: Counter[int]  # by caller
    stacks: set[int]  # of its forward and backward work


@rule("unfused-attention", needs=[KERNELS], tries=["attention=sdpa"])
def unfused_attention(case: Case) -> Finding | None:
    """A softmax runs between two matrix products, with only elementwise kernels among them.

    It saves: the time of all those kernels, and of their backward pass.
    """
    total, softmaxes, _ = attention(case)
    saved = case.gpu_ns(total)
    if not case.matters_on_gpu(saved):
        return None
    return Finding(
        title="Attention runs as separate kernels",
        evidence=(
            f"A matrix product, a softmax and another product follow each other "
            f"{case.times(softmaxes.total())}, and take {case.part(saved)}. The whole score matrix "
            "goes to memory and back between them."
        ),
        advice=(
            "Call `torch.nn.functional.scaled_dot_product_attention`, or load a Hugging Face model "
            'with `attn_implementation="sdpa"`. Its fastest kernels need fp16 or bf16.'
        ),
        most_saved_ns=saved,
        source=case.source_of_callers(softmaxes),
    )


def attention(case: Case) -> Attention:
    """Find a softmax between two matrix products, with only elementwise kernels beside it."""
    total, softmaxes, callers = 0, Counter[int](), set[int]()
    if not case.kernels_named(SOFTMAX.search):
        return Attention(total, softmaxes, set())
    is_softmax, is_matmul, is_elementwise = (
        case.work.named(pattern) for pattern in (SOFTMAX, MATMUL, ELEMENTWISE)
    )
    is_landmark = case.work.where("kind", lambda kind: kind == "kernel") & ~is_elementwise
    is_landmark &= ~case.work.named(COLLECTIVE)
    for ran in (lane.measured for lane in case.work.lanes):
        places = np.flatnonzero(is_landmark[ran["activity"]])
        kinds = ran["activity"][places]
        found = np.flatnonzero(
            is_matmul[kinds[:-2]] & is_softmax[kinds[1:-1]] & is_matmul[kinds[2:]]
        )
        found = found[places[found + 2] - places[found] < LONGEST_ATTENTION]
        first, last = places[found], places[found + 2]
        for offset in range(LONGEST_ATTENTION):
            inside = (first + offset)[first + offset <= last]
            total += int(ran["duration_ns"][inside].sum())
            callers.update(np.unique(ran["caller"][inside]).tolist())
        softmaxes.update(ran["caller"][places[found + 1]].tolist())
    forward = {case.work.callers["stack"][caller].as_py() for caller in callers} - {None}
    backward = case.session.query(BACKWARD_OF, BACKWARD, list(forward))
    stacks = forward | {row["stack"] for row in backward}
    return Attention(total + total_ns(backward), softmaxes, stacks)
