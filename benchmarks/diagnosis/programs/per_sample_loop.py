"""Each sample of a batch is standardised on its own, with four tiny kernels.

The twin standardises the batch at once.
"""

import torch
import torch.nn.functional as F

import common

SAMPLES, FRAMES, BANDS = common.ROWS // 32, 32, 128


def standardise(clips):
    if common.FIXED:
        return (clips - clips.mean((1, 2), keepdim=True)) / clips.std((1, 2), keepdim=True)
    return torch.stack([(clip - clip.mean()) / clip.std() for clip in clips])  # cause: launch-bound


model = common.mlp(inputs=BANDS)
optimizer = common.adamw(model)
data = [(x.view(SAMPLES, FRAMES, BANDS), labels) for x, labels in common.batches(features=BANDS)]
common.warm_up(model, data[0][0])

for clips, labels in data:
    clips = standardise(clips)  # cause: launch-bound
    loss = F.cross_entropy(model(clips).flatten(0, 1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
