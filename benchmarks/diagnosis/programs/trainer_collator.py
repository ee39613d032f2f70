"""The Trainer's collator makes a tensor from a list of NumPy arrays, one number at a time.

The twin stacks them in NumPy first. After huggingface/transformers#19822.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer

import common

BATCH, FRAMES, BANDS = common.ROWS // 256, 256, 16
clips = np.random.default_rng(0).standard_normal((64, FRAMES, BANDS), dtype=np.float32)
dataset = [
    {"frames": clips[i % 64], "label": i % common.CLASSES} for i in range(BATCH * common.STEPS)
]


def collate(examples):
    frames = [example["frames"] for example in examples]
    if common.FIXED:
        frames = np.stack(frames)
    frames = torch.as_tensor(frames)  # cause: input-starved
    return {"frames": frames, "labels": torch.tensor([example["label"] for example in examples])}


class SoundClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = common.mlp(inputs=BANDS)

    def forward(self, frames, labels):
        logits = self.encoder(frames.to(common.HALF)).mean(1)
        return {"loss": F.cross_entropy(logits.float(), labels), "logits": logits}


model = SoundClassifier()
common.warm_up(model.encoder, common.randn(BATCH, FRAMES, BANDS))
arguments = common.trainer_arguments(BATCH)
trainer = Trainer(model=model, args=arguments, train_dataset=dataset, data_collator=collate)

trainer.train()
