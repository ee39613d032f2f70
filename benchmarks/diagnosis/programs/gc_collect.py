"""The loop runs a full garbage collection after every second step, to save memory.

The twin leaves it to Python. After huggingface/peft#2894.
"""

import gc

import torch.nn.functional as F

import common


def free_memory():
    gc.collect()  # cause: garbage-collection


model = common.mlp(depth=2)
optimizer = common.adamw(model)
data = common.batches()
common.warm_up(model, data[0][0])

for step, (x, labels) in enumerate(data):
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 2 == 0 and not common.FIXED:
        free_memory()  # cause: garbage-collection
print(f"loss {loss.item():.3f}")
