"""Fixes that keep something between calls, as the hook applies them, on real PyTorch."""

import os
import subprocess

import pytest

from gpulab.remote import files
from playbooks.passes.kind import hook_files
from playbooks.tuning import fix_file
from tests.support.forking import workload_python

pytestmark = pytest.mark.linux

SHAPES = """
import torch
compiled = []
backend = lambda graph, _: compiled.append(graph) or graph
torch.compile = lambda function, mode, real=torch.compile: real(function, backend=backend)
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
for rows in (4, 4, 4, 3, 4, 4):
    model(torch.ones(rows, 2))
    print(len(compiled), end=" ")
"""
GENERATING = """
import torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
caches = []
model.register_forward_pre_hook(
    lambda _, __, options: caches.append(options["past_key_values"]), with_kwargs=True
)
for length, returns_cache in ((9, False), (5, False), (12, False), (200, False), (5, True)):
    prompt = torch.randint(3, 50, (1, length))
    answer = model.generate(prompt, max_new_tokens=6, return_dict_in_generate=returns_cache)
    print(getattr(answer, "sequences", answer)[0, length:].tolist())
count = len(set(map(id, caches)))
ask = lambda **options: model.generate(prompt, max_new_tokens=6, **options).tolist()
print(ask(logits_processor=[lambda _, scores: (ask(), scores)[1]]))
print(ask(prompt_lookup_num_tokens=2))
with torch.autocast("cpu", torch.bfloat16):
    ask()
print(count)
"""


def printed(program, *fixes):
    env = {"PYTHONPATH": files.store("hook", hook_files()), "GPULAB_FIXES": fix_file.source(fixes)}
    return subprocess.check_output(
        [workload_python(), "-c", program], env=os.environ | env, text=True
    )


def test_only_a_call_like_the_one_before_is_compiled():
    assert printed(SHAPES, "cuda-graphs").split() == ["0", "1", "1", "1", "1", "1"]


def test_one_static_cache_serves_many_prompts_and_changes_no_answer():
    *answers, caches = printed(GENERATING, "static-cache").splitlines()

    assert answers == printed(GENERATING).splitlines()[:-1]
    assert caches == "3"  # a second for the long prompt, and a third that the caller may keep
