"""Jobs to be captured: `endless.py JOB`. Each prints a line once it is warm, and never ends."""

import sys

import torch

LAYERS = 6
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(LAYERS))).cuda()
batch = torch.randn(256, 512, device="cuda")


def training():
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def serving():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            batch.mul_(0.5)

    def step():
        graph.replay()
        torch.cuda.synchronize()

    return step


if __name__ == "__main__":
    step = globals()[sys.argv[1]]()
    step()
    print(flush=True)
    while True:
        step()
