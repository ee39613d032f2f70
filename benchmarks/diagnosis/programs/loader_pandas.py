"""A dataset without workers filters a whole DataFrame for every sample.

The twin groups the frame once.
"""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import common

BATCH, USERS, CLICKS = common.ROWS // 256, 4096, 257
rng = np.random.default_rng(0)
users = rng.permutation(USERS * CLICKS) % USERS
log = pd.DataFrame({"user": users, "page": rng.integers(0, common.CLASSES, len(users))})


class Histories(Dataset):
    def __init__(self):
        if common.FIXED:
            self.by_user = {user: pages.to_numpy() for user, pages in log.groupby("user").page}

    def __len__(self):
        return BATCH * common.STEPS

    def __getitem__(self, user):
        if common.FIXED:
            return torch.tensor(self.by_user[user])
        return torch.tensor(log[log.user == user].page.to_numpy())  # cause: input-starved


model = common.tagger()
optimizer = common.adamw(model)
loader = DataLoader(Histories(), BATCH, shuffle=True, pin_memory=common.GPU)
common.warm_up(model, common.randint(common.CLASSES, BATCH, CLICKS - 1))

for pages in loader:
    pages = pages.to(common.DEVICE, non_blocking=True)
    loss = F.cross_entropy(model(pages[:, :-1]).flatten(0, 1), pages[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
