"""Trains a transformer or a ResNet-50 on random data, under bf16 autocast.

usage: train.py transformer|resnet [truth]

With `truth` it measures itself with PyTorch's own tools, and prints the figures as JSON. Without
a GPU the models shrink, so that it can be rehearsed.
"""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
WIDTH, WORDS, LENGTH, SIDE = (1024, 32_000, 512, 224) if GPU else (64, 96, 16, 32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block() for _ in range(12 if GPU else 2)))

    def forward(self, words, labels):
        logits = self.head(self.blocks(self.embedding(words)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow = convolution(inputs, width, 1)
        self.mix = convolution(width, width, 3, stride)
        self.widen = convolution(width, 4 * width, 1)
        is_same = inputs == 4 * width
        self.shortcut = nn.Identity() if is_same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        y = self.widen(self.mix(self.narrow(x).relu_()).relu_())
        return (y + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, inputs = convolution(3, 64, 7, 2), nn.Sequential(), 64
        for width, count in zip((64, 128, 256, 512), (3, 4, 6, 3) if GPU else (1, 1), strict=False):
            for number in range(count):
                self.blocks.append(Bottleneck(inputs, width, 1 if number or width == 64 else 2))
                inputs = 4 * width
        self.head = nn.Linear(inputs, 1000)

    def forward(self, images, labels):
        features = self.blocks(F.max_pool2d(self.stem(images).relu_(), 3, 2, 1))
        return F.cross_entropy(self.head(features.mean((2, 3))), labels)


is_text = sys.argv[1] == "transformer"
BATCH = (16 if is_text else 128) if GPU else 4
with torch.device(DEVICE):
    model = Transformer() if is_text else ResNet()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def step(batch=BATCH):
    if is_text:
        inputs = labels = torch.randint(WORDS, (batch, LENGTH), device=DEVICE)
    else:
        inputs = torch.randn(batch, 3, SIDE, SIDE, device=DEVICE)
        labels = torch.randint(1000, (batch,), device=DEVICE)
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
        loss = model(inputs, labels)
    loss.backward()
    optimizer.step()


def fits(batch):
    optimizer.zero_grad()
    torch.cuda.empty_cache()
    try:
        for _ in range(2):
            step(batch)
    except torch.cuda.OutOfMemoryError:
        return False
    return True


def largest_batch(peak_bytes):
    """Search to within 2%, from a batch that must fit: not all of the peak grows with it."""
    low = int(0.8 * BATCH * torch.cuda.mem_get_info()[1] / peak_bytes)
    high = 2 * low
    while high - low > max(1, 0.02 * low):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def truth():
    from torch.utils.flop_counter import FlopCounterMode

    for _ in range(20):
        step()
    peak_bytes = torch.cuda.max_memory_allocated() if GPU else None
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profiler:
        for _ in range(4):
            step()
            if GPU:
                torch.cuda.synchronize()
            profiler.step()
    operators = (row for row in profiler.key_averages() if row.key.startswith("aten::"))
    times = {row.key: 1000 * row.self_device_time_total / 3 for row in operators}
    with FlopCounterMode(display=False) as counter:
        step()
    figures = {"operator_ns": times, "flops": counter.get_total_flops(), "peak_bytes": peak_bytes}
    return figures | {"largest_batch": largest_batch(peak_bytes) if GPU else None}


if "truth" in sys.argv:
    print(json.dumps(truth()))
else:
    for _ in range(40):
        step()
