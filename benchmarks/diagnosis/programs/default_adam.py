"""A large model is tuned on small batches, with AdamW as it comes.

The twin's AdamW is fused.
"""

import torch
import torch.nn.functional as F

import common

model = common.mlp(depth=8)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=common.FIXED or None)
batches = common.batches(common.ROWS // 16)
common.warm_up(model, batches[0][0])

# Stored sessions in tests/fixtures/models name the lines below.
for x, labels in batches:
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # cause: unfused-optimizer
print(f"loss {loss.item():.3f}")
