"""A small model with much elementwise work, for `gpulab tune` to speed up."""

import math

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(32, 128), nn.Linear(128, 32), nn.Dropout(0.1)

    def forward(self, x):
        h = self.up(x)
        h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        h = (h - h.mean(-1, keepdim=True)) / (h.var(-1, keepdim=True) + 1e-5).sqrt()
        return x + self.drop(self.down(h))


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(Block(), Block(), nn.Linear(32, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100_000):
    inputs = torch.randn(16384, 32, device=device)
    labels = torch.randint(10, (16384,), device=device)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
