"""The loop saves the whole model every tenth step.

The twin saves every thousandth step. After a comment in Lightning-AI/pytorch-lightning#10389.
"""

import torch
import torch.nn.functional as F

import common

SAVE_EVERY = 1000 if common.FIXED else 10
path = common.scratch() / "last.pt"

model = common.mlp()
optimizer = common.adamw(model)
data = common.batches()
common.warm_up(model, data[0][0])

for step, (x, labels) in enumerate(data, 1):
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % SAVE_EVERY == 0:
        torch.save({"step": step, "model": model.state_dict()}, path)  # cause: checkpoints
print(f"loss {loss.item():.3f}")
