"""A training loop that leaks, or that runs out of memory in its first or in a later step.

usage: memory.py healthy|leaks|too-large|fills-up
"""

import sys

import torch
from torch import nn

mode = sys.argv[1]
total_bytes = torch.cuda.mem_get_info()[1]
rows = total_bytes // 4096 // 4 // 6 if mode == "too-large" else 8192
layers = (each for _ in range(8) for each in (nn.Linear(4096, 4096), nn.Tanh()))
model = nn.Sequential(nn.Linear(16, 4096), *layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
history = []
torch.set_float32_matmul_precision("high")
for _ in range(40):
    features = model(torch.randn(rows, 16, device="cuda"))
    loss = features.square().mean()
    if mode == "leaks":
        history.append(features.softmax(-1).detach())
    if mode == "fills-up":
        history.append(torch.empty(total_bytes // 48, device="cuda"))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
