"""Fixes, as the hook applies them, on real PyTorch."""

import ast
import os
import subprocess

import pytest

from gpulab.remote import files
from playbooks.passes.kind import hook_files
from playbooks.tuning import fix_file
from playbooks.tuning.fixes import FIXES
from playbooks.tuning.instructions import for_fix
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
THREE_MODELS = """
import torch
from torch import distributed as dist, nn
def backend(graph, inputs):
    is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
    print("dynamic" if is_dynamic else sum("linear" in str(n.target) for n in graph.graph.nodes))
    return graph
torch.compile = lambda function, mode=None, real=torch.compile: real(function, backend=backend)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
class Own(nn.Sequential):
    def forward(self, x): return super().forward(x)
layers = lambda depth: [nn.Linear(2, 2) for _ in range(depth)]
parallel = nn.parallel.DistributedDataParallel(Own(*layers(4)))
for rows, model in enumerate([nn.Sequential(*layers(2)), nn.Sequential(*layers(3)), parallel], 2):
    for _ in range(3):
        model(torch.ones(rows, 2)).sum().backward()
"""
MASKED = """
import torch
from torch import nn
graphs = []
backend = lambda graph, _: graphs.append(str(graph.graph).count("multi_head_attention")) or graph
torch.compile = lambda function, mode=None, real=torch.compile: real(function, backend=backend)
torch.manual_seed(0)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, dropout=0), 2)
    def forward(self, x, mask):
        return self.encoder(x, mask=mask)
model, causal = Model(), nn.Transformer.generate_square_subsequent_mask(5)
for mask in (causal, causal, causal.T.contiguous()):
    print(round(model(torch.randn(5, 3, 8), mask)[1, 0, 0].item(), 4), end=" ")
from gpulab_hook import tuned
print("\\n", (len(graphs), all(graphs), tuned.chosen()))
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
TWO_MODELS = """import torch
maker, judge = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
of_maker = torch.optim.Adam(maker.parameters())
of_judge = torch.optim.Adam(judge.parameters())
for _ in range(3):
    made = maker(torch.ones(1, 2))
    judge(made).backward()
from gpulab_hook import tuned
print({fix: [place["line"] for place in places] for fix, places in tuned.applied().items()})
"""


def printed(program, *fixes):
    env = {"PYTHONPATH": files.store("hook", hook_files()), "GPULAB_FIXES": fix_file.source(fixes)}
    return subprocess.check_output([workload_python(), *program], env=os.environ | env, text=True)


def test_each_model_and_each_optimizer_that_was_changed_has_its_line(tmp_path):
    (tmp_path / "gan.py").write_text(TWO_MODELS)

    lines = printed([tmp_path / "gan.py"], "bf16", "fused-optimizer")

    assert lines == "{'fused-optimizer': [3, 4], 'bf16': [6, 7]}\n"


def test_a_model_that_a_library_calls_has_the_programs_line_and_that_library(tmp_path):
    report = "from gpulab_hook import tuned\nprint(tuned.applied()['bf16'][0]['through'][0])"
    (tmp_path / "ask.py").write_text(GENERATING + report)

    *_, through = printed([tmp_path / "ask.py"], "bf16").splitlines()

    assert through == "transformers/generation/utils.py"


def test_the_workers_to_paste_are_those_that_a_rank_really_took(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    program = """import os, torch
os.sched_getaffinity = lambda _: range(32)
next(iter(loader := torch.utils.data.DataLoader(range(9), num_workers=1)))
from gpulab_hook import tuned
print(loader.num_workers, tuned.chosen())"""

    assert printed(["-c", program], "loader-workers") == "3 {'workers': 3}\n"


def test_only_a_call_like_the_one_before_is_compiled():
    assert printed(["-c", SHAPES], "cuda-graphs").split() == ["0", "1", "1", "1", "1", "1"]


@pytest.mark.parametrize("fix", ["compile", "cuda-graphs"])
def test_each_model_is_compiled_whole_and_for_its_own_shapes(fix, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    assert printed(["-c", THREE_MODELS], fix).split() == ["2", "3", "4"]


@pytest.mark.parametrize("fix", ["compile", "cuda-graphs"])
def test_the_line_to_paste_compiles_a_plain_sequential_too(fix):
    program = SHAPES.replace(", mode,", ", mode=None,")
    report = "from gpulab_hook import tuned\nprint(tuned.chosen())"
    chosen = ast.literal_eval(printed(["-c", f"{program}print()\n{report}"], fix).splitlines()[-1])
    line = for_fix(FIXES[fix], [], chosen)["lines"]

    pasted = program.replace("for rows", f"{line}\nfor rows")

    assert printed(["-c", pasted]).split()[0] == "1"


@pytest.mark.parametrize("fix", ["compile", "cuda-graphs"])
def test_a_transformer_with_a_mask_is_one_graph_by_the_file_and_by_the_pasted_lines(fix):
    def run(program, *fixes):
        outputs, compiled = printed(["-c", program], *fixes).splitlines()
        return outputs, *ast.literal_eval(compiled)

    outputs, graphs, has_attention, chosen = run(MASKED, fix)

    assert (outputs, graphs, has_attention) == (run(MASKED)[0], 1, True)
    call, argument = for_fix(FIXES[fix], [], chosen)["lines"].splitlines()
    pasted = MASKED.replace("mask=mask)", f"mask=mask, {argument}\n)")
    assert run(pasted.replace("for mask", f"{call}\nfor mask"))[:3] == (outputs, 1, True)


def test_two_fixes_that_share_a_helper_work_together():
    plain = printed(["-c", MASKED]).splitlines()[0]

    assert printed(["-c", MASKED], "compile", "cuda-graphs").splitlines()[0] == plain


def test_a_layer_that_goes_by_the_causal_hint_alone_still_gets_it():
    own_layer = """class Layer(nn.TransformerEncoderLayer):
    def forward(self, x, src_mask=None, src_key_padding_mask=None, is_causal=False):
        x = x.transpose(0, 1)
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)
        return x.transpose(0, 1)
class Model"""
    program = MASKED.replace("nn.TransformerEncoderLayer", "Layer").replace(
        "class Model", own_layer
    )

    plain, fixed = (printed(["-c", program], *fixes).splitlines()[0] for fixes in ([], ["compile"]))

    assert fixed == plain


def test_plain_and_replayed_calls_share_no_plan_of_cudnn_for_the_backward_pass():
    program = """import torch
model = torch.nn.Linear(2, 2)
for trains in (False, True):
    with torch.set_grad_enabled(trains):
        model(torch.ones(2))
    print(torch.backends.cuda.cudnn_sdp_enabled())"""

    assert printed(["-c", program], "cuda-graphs").split() == ["True", "False"]


def test_one_static_cache_serves_many_prompts_and_changes_no_answer():
    *answers, caches = printed(["-c", GENERATING], "static-cache").splitlines()

    assert answers == printed(["-c", GENERATING]).splitlines()[:-1]
    assert caches == "3"  # a second for the long prompt, and a third that the caller may keep
