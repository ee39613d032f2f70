"""A small classifier whose training has common faults. docs/slow-training.md mends them."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

VOCABULARY, LENGTH, WIDTH, CLASSES = 8000, 256, 512, 20


class Sentences(Dataset):
    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        tokens = [(index * 31 + place * place) % VOCABULARY for place in range(LENGTH)]
        return torch.tensor(tokens), index % CLASSES


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True)
        self.encode = nn.TransformerEncoder(layer, 6)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        return self.head(self.encode(self.embed(tokens)).mean(1))


device, batch = ("cuda", 64) if torch.cuda.is_available() else ("cpu", 1)
model = Classifier().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step, (tokens, labels) in enumerate(DataLoader(Sentences(), batch, shuffle=True)):
    loss = nn.functional.cross_entropy(model(tokens.to(device)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    norm = sum(p.grad.norm().item() ** 2 for p in model.parameters()) ** 0.5
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}, gradient norm {norm:.2f}")
