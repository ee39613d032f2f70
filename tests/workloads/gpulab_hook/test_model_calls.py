"""The count of a model's calls that `tune` takes in its timed runs, on real PyTorch."""

import pytest

from playbooks.trials.versions import Version
from tests.support.versions import versions_of

pytestmark = pytest.mark.linux

# Three steps are the warm-up, so the episodes of 3 to 6 calls are measured.
EPISODES = """import torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{change}
for length in range(100):
    outputs = torch.stack([model(torch.ones(4)) for _ in range(length or 1)])
    nn.MSELoss()(outputs, torch.zeros_like(outputs)).backward()
    optimizer.step()
"""
COMPILING = """torch._dynamo.config.error_on_recompile = True
model = torch.compile(model, backend="eager", fullgraph=True)"""
ANSWERS = """import torch, transformers
sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "eos_token_id": None}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
for _ in range(100):
    model.generate(torch.ones(1, 3).long(), max_new_tokens=6)
    model(torch.ones(1, 3).long())
"""


@pytest.mark.parametrize(
    ("program", "fixes", "calls"),
    [
        (EPISODES.format(change=""), [], 4.5),
        (EPISODES.format(change=""), ["bf16"], 4.5),
        (EPISODES.format(change=COMPILING), [], 4.5),
        (ANSWERS, [], 6),
    ],
    ids=["episodes", "with a fix", "compiled", "answers"],
)
def test_outermost_calls_or_tokens_are_counted_in_the_measured_steps(
    tmp_path, program, fixes, calls
):
    assert versions_of(program, tmp_path, steps=4).time(Version(fixes)).calls_per_step == calls
