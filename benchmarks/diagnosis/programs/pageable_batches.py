"""Large batches of cached activations are uploaded from pageable memory, while the GPU waits.

The twin pins them, and uploads one while it trains on another.
"""

import torch.nn.functional as F

import common

model = common.mlp(inputs=common.WIDTH)
optimizer = common.adamw(model)
labels = common.randint(common.CLASSES, common.ROWS)
common.warm_up(model, common.randn(common.ROWS, common.WIDTH))

cache = [common.randn(common.ROWS, common.WIDTH).cpu() for _ in range(2)]
if common.FIXED:
    cache = [common.pinned(activations) for activations in cache]
epochs = cache * (common.STEPS // len(cache))

for activations in common.prefetched(epochs) if common.FIXED else epochs:
    x = activations.to(common.DEVICE)  # cause: pageable-copies
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
