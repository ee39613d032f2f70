"""A repetition penalty reads the scores from the GPU one at a time, in each generate() call.

The twin gathers and scatters on the GPU. After huggingface/transformers#8596.
The twin is not healthy.
"""

import torch
from transformers import GPT2LMHeadModel, LogitsProcessor, LogitsProcessorList

import common

BATCH, PROMPT, PENALTY = 8, 48, 1.3


class RepetitionPenalty(LogitsProcessor):
    def __call__(self, input_ids, scores):
        seen = scores.gather(1, input_ids)
        if common.FIXED:
            seen = torch.where(seen < 0, seen * PENALTY, seen / PENALTY)
        else:
            values = [score.item() for score in seen.flatten()]  # cause: blocking-sync
            values = [value * PENALTY if value < 0 else value / PENALTY for value in values]
            seen = seen.new_tensor(values).view_as(seen)
        return scores.scatter(1, input_ids, seen)


model: GPT2LMHeadModel = common.gpt2(width=1024, layers=6).eval()
requests = common.randint(common.VOCABULARY - 1, common.STEPS, BATCH, PROMPT) + 1
with torch.no_grad():
    common.warm_up(model, requests[0])

answers = []
for prompts in requests:
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=6,
        do_sample=False,
        logits_processor=LogitsProcessorList([RepetitionPenalty()]),
    )
    answers += output[:, PROMPT:].tolist()
print(len(answers), "answers")
