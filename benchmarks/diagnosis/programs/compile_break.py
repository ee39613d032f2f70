"""A debug message in a loop breaks the graph, so under model.compile() nothing is fused.

The twin has no such message.
"""

import logging

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn

import common

log = logging.getLogger("model")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            common.linear(inputs, common.WIDTH) for inputs in (common.FEATURES, common.WIDTH)
        )
        self.head = common.linear(common.WIDTH, common.CLASSES)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x * x * x)))
            if not common.FIXED:
                log.debug("hidden state: %s", x.shape)  # cause: graph-breaks
        return self.head(x)


model = Network()
model.compile()
optimizer = common.adamw(model)
data = common.batches()
common.warm_up(model, data[0][0])

for x, labels in data:
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
