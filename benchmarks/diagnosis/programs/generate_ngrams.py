"""In one long generate() call, a logits processor indexes the whole text again for every token.

The twin indexes only what is new. After huggingface/transformers#26130.
The twin is not healthy.
"""

import torch
from transformers import GPT2LMHeadModel, LogitsProcessor, LogitsProcessorList

import common

BATCH, PROMPT = 32, 1024


class NoRepeatedTrigrams(LogitsProcessor):
    def __init__(self):
        self.last = [{} for _ in range(BATCH)]  # what last came after each pair of tokens
        self.indexed = 0

    def __call__(self, input_ids, scores):
        texts = input_ids[:, self.indexed :].tolist()
        banned = []
        for text, last in zip(texts, self.last, strict=True):
            for i in range(len(text) - 2):  # cause: cpu-bound
                last[tuple(text[i : i + 2])] = text[i + 2]  # cause: cpu-bound
            banned.append([last.get(tuple(text[-2:]), 0)])
        if common.FIXED:
            self.indexed = input_ids.shape[1] - 2
        return scores.scatter(1, torch.tensor(banned, device=scores.device), -torch.inf)


model: GPT2LMHeadModel = common.gpt2(width=512, layers=common.size(12, 2)).eval()
prompts = common.randint(common.VOCABULARY - 1, BATCH, PROMPT) + 1
with torch.no_grad():
    common.warm_up(model, prompts)

output = model.generate(
    prompts,
    attention_mask=torch.ones_like(prompts),
    max_new_tokens=80,
    do_sample=False,
    logits_processor=LogitsProcessorList([NoRepeatedTrigrams()]),
)
print(output.shape)
