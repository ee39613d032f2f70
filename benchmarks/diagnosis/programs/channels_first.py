"""Convolutions in 16 bits get their images with the channels first, and transpose them each time.

The twin keeps model and images with the channels last.
"""

import torch
from torch import nn

import common

CHANNELS, SIDE = common.size(256, 8), common.size(56, 8)
LAYOUT = torch.channels_last if common.FIXED else torch.contiguous_format

layers = [nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False) for _ in range(4)]
model = nn.Sequential(*layers).to(common.DEVICE, common.HALF, memory_format=LAYOUT)
optimizer = common.adamw(model)
images = common.randn(common.size(256, 2), CHANNELS, SIDE, SIDE).to(memory_format=LAYOUT)
gradient = torch.randn_like(images) / images.numel()
common.warm_up(model, images)

# Stored sessions in tests/fixtures/models name the lines below.
for _ in range(common.STEPS):
    features = model(images)  # cause: layout-conversions
    optimizer.zero_grad()
    features.backward(gradient)
    optimizer.step()
print(f"mean {features.mean().item():.3f}")
