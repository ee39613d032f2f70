"""What a trace shows of the kind of program, so that advice can fit it."""

import re

from gpulab.session.session import Session

TRAINING_KERNEL = re.compile(r"(?i)backward|[dw]grad|_bwd|adam|multi_tensor_apply")
SERVING_KERNEL = re.compile(
    r"vllm::|sglang|sgl_kernel|tensorrt_llm|flashinfer|paged_attention|reshape_and_cache"
)
# Autograd runs a GPU's backward pass on a thread of its own.
BACKWARD_THREADS = """
SELECT process, thread FROM threads WHERE name LIKE '%pt_autograd%'
UNION SELECT process, thread FROM operators WHERE name LIKE 'autograd::engine::evaluate_function%'
UNION SELECT process, thread FROM ranges WHERE name LIKE 'autograd::engine::evaluate_function%'
"""


def is_training(session: Session) -> bool:
    return bool(session.work.named(TRAINING_KERNEL).any() or session.query(BACKWARD_THREADS))


def is_jax(session: Session) -> bool:
    return bool(session.query("FROM frames WHERE file LIKE '%/jax%' LIMIT 1"))


def is_serving(session: Session) -> bool:
    """Say whether this is an inference server, by its load or by its engine's kernels."""
    has_engine = session.work.named(SERVING_KERNEL).any() and not is_training(session)
    return bool(has_engine or session.is_stored("load"))
