"""A small table of learned vectors is read by indexing, whose backward adds repeats up in turn.

The twin reads it as an embedding.
"""

import torch
import torch.nn.functional as F

import common

model = common.mlp(depth=0)
table = torch.nn.Parameter(common.randn(4, common.FEATURES))
optimizer = torch.optim.AdamW([table, *model.parameters()], lr=1e-4, fused=True)
segments = common.randint(2, common.STEPS, 4 * common.ROWS)
common.warm_up(model, table)

# Stored sessions in tests/fixtures/models name the lines below.
for kinds in segments:
    x = F.embedding(kinds, table) if common.FIXED else table[kinds]  # cause: slow-operator
    loss = F.cross_entropy(model(x), kinds)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
