"""The output layer is kept in float32 with TF32 off, so it runs without tensor cores.

The twin allows TF32. After pytorch/pytorch#153195.
"""

import torch
import torch.nn.functional as F
from torch import nn

import common

if common.FIXED:
    torch.set_float32_matmul_precision("high")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = common.mlp()[:-1]
        self.head = common.linear(common.WIDTH, common.CLASSES, torch.float32)

    def forward(self, x):
        hidden = self.body(x).float()
        return self.head(hidden)  # cause: tensor-cores-unused


model = Classifier()
optimizer = common.adamw(model)
data = common.batches()
common.warm_up(model, data[0][0])

for x, labels in data:
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
