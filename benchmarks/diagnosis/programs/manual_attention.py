"""Attention is written out by hand, so the whole matrix of scores goes through memory many times.

The twin calls scaled_dot_product_attention.
"""

import torch
import torch.nn.functional as F
from torch import nn

import common

BATCH, LENGTH, HEADS, HEAD = 2, common.size(2048, 32), common.size(32, 2), 128
WIDTH = HEADS * HEAD
future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=common.DEVICE).triu(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.ModuleList(common.linear(WIDTH, WIDTH) for _ in range(3))
        self.out = common.linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (f(x).view(BATCH, LENGTH, HEADS, HEAD).transpose(1, 2) for f in self.qkv)
        if common.FIXED:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.mT * HEAD**-0.5  # cause: unfused-attention
            scores = scores.masked_fill(future, -torch.inf).softmax(-1)  # cause: unfused-attention
            mixed = scores @ v  # cause: unfused-attention
        return x + self.out(mixed.transpose(1, 2).flatten(2))


model = nn.Sequential(*(Attention() for _ in range(4)), common.linear(WIDTH, common.CLASSES))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)
data = common.batches(BATCH * LENGTH, WIDTH)
common.warm_up(model, data[0][0].view(BATCH, LENGTH, WIDTH))

for x, labels in data:
    loss = F.cross_entropy(model(x.view(BATCH, LENGTH, WIDTH)).flatten(0, 1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
