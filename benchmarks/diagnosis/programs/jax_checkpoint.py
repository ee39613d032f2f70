"""A JAX loop pickles all of its weights every tenth step.

The twin saves every thousandth step.
"""

import os
import pickle

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")  # starts sooner

import jax
import optax

import common

SAVE_EVERY = 1000 if common.FIXED else 10
optimizer = optax.sgd(1e-2, momentum=0.9)
path = common.scratch() / "checkpoint.pkl"


@jax.jit
def train_step(weights, state, x, labels):
    loss, grads = jax.value_and_grad(lambda w: common.jax_losses(w, x, labels).mean())(weights)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, updates), state, loss


def save_checkpoint(weights):
    with path.open("wb") as file:  # cause: checkpoints
        pickle.dump(jax.device_get(weights), file)  # cause: checkpoints


weights = common.jax_mlp()
state = optimizer.init(weights)
x, labels = common.jax_batch()
jax.block_until_ready(train_step(weights, state, x, labels))

for step in range(1, common.STEPS + 1):
    weights, state, loss = train_step(weights, state, x, labels)
    if step % SAVE_EVERY == 0:
        save_checkpoint(weights)  # cause: checkpoints
print(f"loss {loss:.3f}")
