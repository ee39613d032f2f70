"""Inference replays a CUDA graph, and polls for its end with a sleep that is far too long.

The twin waits for the event.
"""

import time

import torch

import common

model = common.mlp(depth=3).eval().requires_grad_(False)
requests = [x for x, _ in common.batches()]
inputs = requests[0].clone()
predictions = torch.zeros(common.ROWS, dtype=torch.long, device=common.DEVICE)


def predict():
    predictions.copy_(model(inputs).argmax(1))


graph = common.Graph(predict)
done = torch.get_device_module(common.DEVICE).Event()

replay = graph.capture()
answers = []
for request in requests:
    inputs.copy_(request)
    replay()
    answers.append(predictions.clone())
    done.record()
    if common.FIXED:
        done.synchronize()
    while not done.query():
        time.sleep(0.03)  # cause: sleep-or-io
print(len(torch.cat(answers)), "answers")
