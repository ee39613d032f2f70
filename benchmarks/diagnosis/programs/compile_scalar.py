"""A compiled function takes a Python number that changes, and is compiled again in every step.

The twin passes it as a tensor. After pytorch/pytorch#171320.
"""

import torch
import torch._dynamo
import torch.nn.functional as F

import common

torch._dynamo.config.recompile_limit = 200


def add_noise(x, level):
    return x + level * torch.randn_like(x)


def noise_level(step):
    level = 0.5 * 0.99**step
    return torch.tensor(level) if common.FIXED else level


augment = torch.compile(add_noise, backend="aot_eager", dynamic=False)
model = common.mlp(depth=2)
optimizer = common.adamw(model)
data = common.batches()
common.warm_up(model, augment(data[0][0], noise_level(0)))

for step, (x, labels) in enumerate(data, 1):
    x = augment(x, noise_level(step))  # cause: recompiles
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
