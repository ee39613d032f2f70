"""A background thread encodes the run's whole history after every step, and holds the GIL to do it.

The twin appends the new record only.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import torch.nn.functional as F

import common

path = common.scratch() / "history.json"
history = [{"step": step, "loss": random.random()} for step in range(40_000)]  # a resumed run


def record(loss):
    history.append({"step": len(history), "loss": loss})
    text = json.dumps(history[-1] if common.FIXED else history)  # cause: gil-contention
    with path.open("a" if common.FIXED else "w") as file:
        file.write(text + "\n")


model = common.mlp()
optimizer = common.adamw(model)
data = common.batches()
common.warm_up(model, data[0][0])

with ThreadPoolExecutor(1) as background:
    for x, labels in data:
        loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        background.submit(record, loss.item())
print(f"loss {history[-1]['loss']:.3f}")
