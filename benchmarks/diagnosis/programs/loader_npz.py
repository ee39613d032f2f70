"""Loader workers decompress a whole volume to read one slice of it.

The twin maps an uncompressed file. After MIC-DKFZ/nnUNet#566.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import common

BATCH, SLICES = common.ROWS // 256, 24
folder = common.scratch()
scan = np.random.default_rng(0).integers(0, 64, (SLICES, 128, 128), dtype=np.uint8)
np.savez_compressed(folder / "scan.npz", volume=scan)
np.save(folder / "scan.npy", scan)


class Slices(Dataset):
    def __init__(self):
        self.mapped = np.load(folder / "scan.npy", mmap_mode="r") if common.FIXED else None

    def __len__(self):
        return BATCH * common.STEPS

    def __getitem__(self, index):
        volume = self.mapped
        if volume is None:
            volume = np.load(folder / "scan.npz")["volume"]  # cause: input-starved
        return torch.from_numpy(volume[index % SLICES].copy()), index % common.CLASSES


model = common.mlp(inputs=64)
optimizer = common.adamw(model)
loader = DataLoader(Slices(), BATCH, shuffle=True, num_workers=4, pin_memory=common.GPU)
common.warm_up(model, common.randn(BATCH, 256, 64))

for images, labels in loader:
    images = images.to(common.DEVICE, non_blocking=True)
    labels = labels.to(common.DEVICE, non_blocking=True)
    loss = F.cross_entropy(model(common.patches(images)).mean(1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
