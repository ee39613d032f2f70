"""A language model's output layer has GPT-2's 50,257 words, which the tensor cores cannot align.

The twin pads them to 50,304.
"""

import torch.nn.functional as F

import common

WORDS = common.size(50_304 if common.FIXED else 50_257, 101)
ROWS = common.ROWS // 4

body = common.mlp(outputs=4 * common.FEATURES)
head = common.linear(4 * common.FEATURES, WORDS)
optimizer = common.adamw(body.append(head))
body = body[:-1]
batches = common.batches(ROWS)
common.warm_up(body, batches[0][0])

# Stored sessions in tests/fixtures/models name the lines below.
for x, labels in batches:
    hidden = body(x)
    logits = head(hidden)  # cause: misaligned-shapes
    loss = F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
