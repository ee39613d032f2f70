"""Training in fp16 with a GradScaler reads each sample's loss from the GPU with .item().

The twin keeps the losses on the GPU until the end.
"""

import torch
import torch.nn.functional as F

import common

SAMPLES, LENGTH = common.size(2048, 32), 16

model = common.mlp(dtype=torch.float32)
optimizer = common.adamw(model)
scaler = torch.amp.GradScaler(common.DEVICE, init_scale=1024)
data = common.batches(rows=SAMPLES * LENGTH)
with torch.autocast(common.DEVICE, torch.float16):
    common.warm_up(model, data[0][0])

difficulty = []
for x, labels in data:
    with torch.autocast(common.DEVICE, torch.float16):
        losses = F.cross_entropy(model(x), labels, reduction="none")
    optimizer.zero_grad()
    scaler.scale(losses.mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    by_sample = losses.detach().view(SAMPLES, LENGTH).mean(1)
    if common.FIXED:
        difficulty.append(by_sample)
    else:
        difficulty.append([loss.item() for loss in by_sample])  # cause: blocking-sync
print(f"hardest sample: {torch.as_tensor(difficulty[-1]).argmax()}")
