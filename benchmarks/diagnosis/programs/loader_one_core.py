"""The job is bound to one core, which its six loader workers have to share.

The twin keeps all of the machine's cores.
"""

import io
import os

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import common

BATCH = common.ROWS // 256
jpeg = io.BytesIO()
pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
Image.fromarray(pixels).resize((176, 176)).save(jpeg, "JPEG")


class Photos(Dataset):
    def __len__(self):
        return BATCH * common.STEPS

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(jpeg.getvalue())).convert("L").resize((128, 128))
        return torch.from_numpy(np.array(image)), index % common.CLASSES


model = common.mlp(inputs=64)
optimizer = common.adamw(model)
loader = DataLoader(Photos(), BATCH, num_workers=6, pin_memory=common.GPU)
common.warm_up(model, common.randn(BATCH, 256, 64))

if not common.FIXED:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cause: too-few-cores
for images, labels in loader:
    images = images.to(common.DEVICE, non_blocking=True)
    labels = labels.to(common.DEVICE, non_blocking=True)
    loss = F.cross_entropy(model(common.patches(images)).mean(1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
