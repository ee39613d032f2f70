"""A new lambda is jitted in every step, so JAX compiles in every step.

The twin jits one function once. After jax-ml/jax#9288.
"""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")  # starts sooner

import jax
import optax

import common

optimizer = optax.sgd(1e-2)


@jax.jit
def train_step(weights, state, x, labels):
    loss, grads = jax.value_and_grad(lambda w: common.jax_losses(w, x, labels).mean())(weights)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, updates), state, loss


@jax.jit
def scaled(x, gain):
    return x * gain


def augment(x, gain):
    if common.FIXED:
        return scaled(x, gain)
    return jax.jit(lambda x: x * gain)(x)  # cause: recompiles


weights = common.jax_mlp(depth=2)
state = optimizer.init(weights)
x, labels = common.jax_batch()
jax.block_until_ready(train_step(weights, state, augment(x, 0.5), labels))

for step in range(common.STEPS):
    batch = augment(x, 1 + step / 64)  # cause: recompiles
    weights, state, loss = train_step(weights, state, batch, labels)
print(f"loss {loss:.3f}")
