"""A Trainer callback empties the CUDA cache after every step, so all memory is allocated anew.

The twin has no such callback. After huggingface/transformers#31372.
"""

import torch
from transformers import Trainer, TrainerCallback

import common

BATCH, LENGTH = common.size(24, 2), common.size(512, 32)


class FreeMemory(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        torch.cuda.empty_cache()  # cause: allocator-stalls


texts = torch.randint(1, common.VOCABULARY, (BATCH * common.STEPS, LENGTH))
model = common.gpt2(width=4096, layers=1)
model.config.use_cache = False
common.warm_up(model, texts[:BATCH].to(common.DEVICE))
trainer = Trainer(
    model=model,
    args=common.trainer_arguments(BATCH),
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
    callbacks=[] if common.FIXED else [FreeMemory()],
)

trainer.train()
