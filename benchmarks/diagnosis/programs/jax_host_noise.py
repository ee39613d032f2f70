"""A JAX loop draws its noise with NumPy on the host, while the GPU waits.

The twin draws it on the GPU, inside the step.
"""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")  # starts sooner

import jax
import numpy as np
import optax

import common

SHAPE = (common.ROWS, 96)
optimizer = optax.sgd(1e-2)
rng = np.random.default_rng(0)


@jax.jit
def train_step(weights, state, x, labels, noise):
    if common.FIXED:
        noise = jax.random.gumbel(jax.random.key(noise), SHAPE)
    x += 0.1 * noise.astype(x.dtype)
    loss, grads = jax.value_and_grad(lambda w: common.jax_losses(w, x, labels).mean())(weights)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(weights, updates), state, loss


def noise_or_seed(step):
    if common.FIXED:
        return step
    return rng.gumbel(size=SHAPE).astype(np.float32)  # cause: cpu-bound


weights = common.jax_mlp(inputs=SHAPE[1])
state = optimizer.init(weights)
x, labels = common.jax_batch(SHAPE[1])
jax.block_until_ready(train_step(weights, state, x, labels, noise_or_seed(0)))

for step in range(common.STEPS):
    noise = noise_or_seed(step)
    weights, state, loss = train_step(weights, state, x, labels, noise)
print(f"loss {loss:.3f}")
