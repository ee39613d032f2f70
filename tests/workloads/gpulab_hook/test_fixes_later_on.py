"""What programs do after the steps that `tune` checks goes as it does without the fixes."""

import ast
import os
import subprocess

import pytest

from playbooks.tuning import fix_file
from tests.support.forking import workload_python

pytestmark = pytest.mark.linux

LOADING = """
import functools, random, resource, sys, warnings, torch
from torch.utils.data import DataLoader, Subset, default_collate, get_worker_info
class Numbers:
    scale = 1
    def __init__(self, **attributes): vars(self).update(attributes)
    def __len__(self): return 400
    def __getitem__(self, i): return self.value(i) * self.scale, get_worker_info() is not None
    def value(self, i): return i
class Counting(Numbers):
    def value(self, i): self.counts[i % 2] += 1; return int(self.counts[0])
class Caching(Numbers):
    def value(self, i): self.cache[i] = self.cache[i] or random.random(); return self.cache[i]
class Remembering(Numbers):
    @functools.cache
    def __getitem__(self, i): return random.random(), get_worker_info() is not None
class Drawing(Numbers):
    def value(self, i): return self.chance.random()
class Reading(Numbers):
    def value(self, i): self.file.seek(i); return self.file.read(1)[0]
class Global(Numbers):
    def __getitem__(self, i): return i * length, get_worker_info() is not None
class Homebound(Numbers):
    def value(self, i): assert not get_worker_info(); return i
def collate(items, chance):
    return default_collate([(i + chance.random(), where) for i, where in items])
class Collator(Numbers):
    def collate(self, items): return collate(items, self.chance)
class Inner(Numbers):
    def value(self, i): return [chance.random() for _ in "a"][0]
class Mining(Numbers):
    def value(self, i): return self.model.bias.item()
def epochs(dataset, change=bool, **options):
    torch.manual_seed(0); random.seed(0)
    loader, seen = DataLoader(dataset, **{"batch_size": 50, "shuffle": True} | options), []
    with warnings.catch_warnings(record=True) as told:
        for _ in range(2):
            batches = iter(loader)
            assert len(batches) == len(loader)
            for batch in batches:
                seen.append([torch.as_tensor(each).tolist() for each in batch])
                change(len(seen))
    values, from_workers = zip(*seen)
    reasons = [str(each.message) for each in told if "loader-workers" in str(each.message)]
    return values, int(torch.tensor(from_workers).float().mean() * 16), "".join(reasons)
course, length, chance = Numbers(scale=1), 1, random.Random(0)
torch.manual_seed(0)
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
tuned = sys.modules.get("tuned", Numbers())
tuned.STARTING_SECONDS = 60
print({
    "cheap": (epochs(Numbers()), setattr(tuned, "STARTING_SECONDS", 0))[0],
    "kept": (len([*DataLoader(Numbers())]), *epochs(Numbers())[1:]),
    "partial": epochs(Numbers(), collate_fn=functools.partial(collate, chance=random.Random(0))),
    "method": epochs(Numbers(), collate_fn=Collator(chance=random.Random(0)).collate),
    "comprehension": epochs(Inner()),
    "model": epochs(Mining(model=torch.nn.Linear(1, 1))),
    "plain": epochs(Numbers(unknown=float("nan")), lambda n: globals().update(scale=n)),
    "unbatched": epochs(Subset(Numbers(), range(8)), batch_size=None),
    "counts": epochs(Counting(counts=[0, 0])),
    "tensor": epochs(Counting(counts=torch.zeros(2))),
    "array": epochs(Counting(counts=torch.zeros(2).numpy())),
    "cache": epochs(Caching(cache=[None] * 400)),
    "memo": epochs(Remembering()),
    "generator": epochs(Drawing(chance=random.Random(0))),
    "file": epochs(Reading(file=open("program.py", "rb"))),
    "course": epochs(Subset(course, range(400)), lambda n: setattr(course, "scale", 1 + (n > 3))),
    "global": epochs(Global(), lambda n: globals().update(length=1 + (n > 3))),
    "failure": epochs(Homebound()),
    "silence": (
        setattr(tuned, "SILENT_SECONDS", 1),
        epochs(Numbers(), collate_fn=lambda items: (each for each in default_collate(items))),
    )[1],
})
"""
# The batches out of 16 that come from workers, and the reason why no more do.
LOADERS = {
    "cheap": (0, ""),
    "kept": (14, ""),
    "partial": (0, "cannot share collate_fn.keywords['chance']"),
    "method": (0, "cannot share collate_fn.__self__.chance"),
    "comprehension": (0, "cannot share chance"),
    "model": (0, "cannot share dataset.model._parameters['weight']"),
    "silence": (0, "failed with RuntimeError"),
    "plain": (14, ""),
    "unbatched": (14, ""),
    "counts": (0, "dataset.counts changes"),
    "tensor": (0, "dataset.counts changes"),
    "array": (0, "dataset.counts changes"),
    "cache": (0, "dataset.cache changes"),
    "memo": (0, "dataset.__getitem__ changes"),
    "generator": (0, "cannot share dataset.chance"),
    "file": (0, "cannot share dataset.file"),
    "course": (3, "dataset.dataset.scale changes"),
    "global": (3, "length changes"),
    "failure": (0, "failed with AssertionError"),
}
TRAINING = """
import copy, sys, torch
from torch import nn
torch.manual_seed(0)
images = torch.randn(4, 3, 8, 8)
def new_model(): return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
def weights(model): return nn.utils.parameters_to_vector(model.parameters()).tolist()
def train(model, optimizer, scaler=torch.amp.GradScaler("cpu", enabled=False)):
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(images).view(-1).square().mean()).backward()
        scaler.step(optimizer); scaler.update()
    return weights(model)
def resumed(file, layout):
    model = new_model()
    if "tuned" not in sys.modules:
        old = new_model().to(memory_format=layout)
        optimizer = torch.optim.AdamW(old.parameters(), lr=0.1)
        for weight in old.parameters(): weight.grad = torch.randn_like(weight)
        optimizer.step()
        torch.save((model.state_dict(), optimizer.state_dict()), file)
    optimizer = torch.optim.AdamW(model.parameters())
    for each, state in zip((model, optimizer), torch.load(file)): each.load_state_dict(state)
    torch.manual_seed(1)
    return train(model, optimizer, torch.amp.GradScaler("cpu"))
def unfrozen(**options):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **options)
    model, optimizer = copy.deepcopy((model, optimizer))
    for is_trained in (False, True):
        model[0].requires_grad_(is_trained)
        train(model, optimizer)
    return weights(model)
def set_by_hand():
    model, table = new_model(), nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.add_param_group({"params": table.parameters()})
    table(torch.tensor([1])).sum().backward()
    gradients = torch.autograd.grad(model(images).square().mean(), [*model.parameters()])
    for weight, gradient in zip(model.parameters(), gradients):
        turned = gradient.view(-1).view_as(weight).transpose(0, -1).contiguous()
        weight.grad = turned.transpose(0, -1)
    optimizer.step()
    return weights(model) + weights(table)
class Viewing(nn.Sequential):
    def forward(self, x): return super().forward(x).view(len(x), -1)
print({
    "gradients that are set by hand, or sparse": set_by_hand(),
    "a later model that calls view": Viewing(*new_model())(images)[0].tolist(),
    "per sample": torch.vmap(new_model())(images[:, None]).flatten().tolist(),
    "resumed": resumed("usual.pt", torch.contiguous_format),
    "resumed from another layout": resumed("other.pt", torch.channels_last),
    "unfrozen": unfrozen(),
    "unfrozen, with dampening": unfrozen(dampening=0.5),
})
"""
COMPILED = """
import functools, torch
torch.compile = functools.partial(
    lambda call, mode=None, real=torch.compile: real(call, backend="aot_eager")
)
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), torch.ones(1, 2)
model(x), model(x)
found = {"traced": torch.jit.trace(model, x)(x)}
found["exported"] = torch.export.export(model, (x,)).module()(x)
wanting = x.clone().requires_grad_()
(slope,) = torch.autograd.grad(model(wanting).sum(), wanting, create_graph=True)
slope.square().sum().backward()
found["penalised"] = model[0].weight.grad
model[0].register_forward_hook(lambda _, __, output: -output)
found["hooked"] = model(x)
print({name: tensor.flatten().tolist() for name, tensor in found.items()})
"""
COPYING = """
import copy, dataclasses, gc, pickle, weakref, torch
@dataclasses.dataclass
class Result:
    scores: torch.Tensor
class Model(torch.nn.Linear):
    def __getstate__(self): return vars(self)  # as Lightning's, DDP's and an LSTM's do
    def forward(self, x): return Result(super().forward(x))
gc.disable()
found, x = {"alive": []}, torch.ones(1)
for fold in range(3):
    model = Model(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    model(x)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    torch.nn.init.zeros_(model.weight)
    found["scores"] = [each(x).scores.detach().numpy().item() for each in (model, *copies)]
    copies[0].cycle = [copies[0]]
    gc.collect(1)
    references = weakref.ref(model), weakref.ref(copies[0])
    del model, copies
    found["alive"].append(float(bool(references[0]())))
    gc.collect()
    found["alive"].append(float(bool(references[1]())))
print(found)
"""
ATTENDING = """
import torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
config = transformers.LlamaConfig(vocab_size=50, attn_implementation="eager", **sizes)
model, tokens = transformers.LlamaForCausalLM(config), torch.arange(4)[None]
found = {"scores": model(tokens).logits}
found["weights"] = model(tokens, output_attentions=True).attentions[0]
print({name: tensor.flatten().tolist() for name, tensor in found.items()})
"""


def plain_and_tuned(folder, program, *fixes):
    """Run a program as it is, and then with the file that a user is handed."""
    (folder / "program.py").write_text(program)
    (folder / "tuned.py").write_text(fix_file.source(fixes))
    for start in ("import program", "import tuned, program"):
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        argv = [workload_python(), "-c", start]
        yield ast.literal_eval(subprocess.check_output(argv, cwd=folder, env=env, text=True))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return list(plain_and_tuned(tmp_path_factory.mktemp("loading"), LOADING, "loader-workers"))


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_has_workers_only_while_they_give_the_same_batches(loaded, name):
    (plain, _, _), (tuned, from_workers, told) = (each[name] for each in loaded)
    count, reason = LOADERS[name]

    assert tuned == plain
    assert from_workers == count
    assert reason in told and bool(told) == bool(reason)


@pytest.mark.parametrize(
    ("program", "fixes"),
    [
        (TRAINING, ["fused-optimizer", "channels-last"]),
        (COMPILED, ["compile"]),
        (COMPILED, ["cuda-graphs"]),
        (ATTENDING, ["sdpa"]),
        (COPYING, ["bf16", "no-gc-collect"]),
    ],
    ids=["resuming and unfreezing", "compile", "cuda-graphs", "sdpa", "copying and freeing"],
)
def test_the_results_stay_the_same(tmp_path, program, fixes):
    plain, tuned = plain_and_tuned(tmp_path, program, *fixes)

    assert tuned == {name: pytest.approx(values, abs=1e-4) for name, values in plain.items()}
