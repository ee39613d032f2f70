"""A frozen table of word vectors stays on the host, and is uploaded in every forward pass.

The twin moves it to the GPU once.
"""

import torch.nn.functional as F
from torch import nn

import common

WORDS = common.size(120_000, 1000)


class Tagger(nn.Module):
    def __init__(self, vectors):
        super().__init__()
        self.vectors = vectors.to(common.DEVICE) if common.FIXED else vectors
        self.net = common.mlp()

    def forward(self, words):
        vectors = self.vectors.to(words.device)  # cause: repeated-copies
        return self.net(F.embedding(words, vectors))


model = Tagger(common.randn(WORDS, common.FEATURES).cpu())
optimizer = common.adamw(model)
sentences = common.randint(WORDS, common.STEPS, common.ROWS)
common.warm_up(model, sentences[0])

for words in sentences:
    loss = F.cross_entropy(model(words), words % common.CLASSES)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
