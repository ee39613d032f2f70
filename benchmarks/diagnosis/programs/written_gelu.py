"""GELU is written out as its formula, so that each term is a kernel over all the activations.

The twin calls the operator.
"""

import torch
import torch.nn.functional as F

import common


def gelu(x):
    if common.FIXED:
        return F.gelu(x, approximate="tanh")
    return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))  # cause: elementwise-chain


model = common.mlp(2 * common.FEATURES, 2 * common.CLASSES, depth=0)
optimizer = common.adamw(model)
batches = common.batches(2 * common.ROWS, 2 * common.FEATURES)
common.warm_up(model, batches[0][0])

for x, labels in batches:
    loss = F.cross_entropy(model[2](gelu(model[0](x))), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
