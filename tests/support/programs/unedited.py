"""Programs that know nothing of gpulab, each run in a fork under the hook: torch loads once.

Prints, for each, how its steps were found and how much of its work fell into the measured ones.
"""

import itertools
import json
import os
import pickle
import re
import signal
import sys
import time
from pathlib import Path

import torch
from gpulab_hook import step_finder, torch_steps
from torch import nn

torch.set_num_threads(1)
X = torch.zeros(1, 2)


def work():
    os.write(tally, b".")


def accumulating():
    model = nn.Linear(2, 2)
    for _ in range(6):
        model(X)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for _ in range(2)]
    with torch.no_grad():
        for _ in range(30):  # a validation run comes first
            model(X)
    while True:
        for _ in range(4):
            work()
            model(X).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def evaluating():
    model = nn.Linear(2, 2)
    for _ in range(30):
        model(X)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        work()
        optimizer.step()


def pipeline():
    encoder, transform = nn.Linear(2, 2), nn.ReLU()
    denoiser = nn.Sequential(*[nn.Linear(2, 2)] * 5)
    encoder(X)
    while True:
        denoiser(transform(transform(X)))
        work()


class Writer(nn.Linear):
    def generate(self, tokens=7):
        for _ in range(tokens):
            work()
            self(X)


def generating():
    model = Writer(2, 2)
    while True:
        model.generate()


def compiled():
    model = torch.compile(nn.Linear(2, 2), backend="eager", fullgraph=True)
    while True:
        model(X)
        work()


def scripted():
    eager = nn.Linear(2, 2)
    eager(X), eager(X)
    assert b"gpulab" not in pickle.dumps(eager)
    model = torch.jit.script(eager)
    while True:
        model(X)
        work()


def traced():
    model = torch.jit.trace(nn.Linear(2, 2), X)
    while True:
        model(X)
        work()


def marked():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        with torch.cuda.nvtx.range("step 1"):
            for _ in range(2):
                with torch.cuda.nvtx.range("step"):
                    work()
                    optimizer.step()


def subclassed():
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    optimizer = Own(nn.Linear(2, 2).parameters(), 0.1)
    while True:
        work()
        optimizer.step()


def scaled():
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu")
    for number in itertools.count():
        work()
        scaler.scale(weight * (float("inf") if number % 3 == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def never_stepping():
    model = nn.Linear(2, 2)
    torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(20):
        model(X)


def compiled_in_place():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model = Model(2, 2)
    model.compile(backend="eager", fullgraph=True)
    while True:
        model(X)
        work()


def compiled_function():
    model = nn.Linear(2, 2)

    @torch.compile(backend="eager", fullgraph=True)
    def predict(x):
        return model(model(x))

    while True:
        predict(X)
        work()


def compiled_optimizer():
    model = nn.Linear(2, 2)
    step = torch.compile(torch.optim.SGD(model.parameters(), 0.1).step, backend="eager")
    while True:
        model(X).sum().backward()
        step()
        work()


def compiled_inside():
    activation = torch.compile(lambda x: x.relu(), backend="eager")

    class Model(nn.Linear):
        def forward(self, x):
            return activation(activation(activation(x)))

    model = Model(2, 2)
    while True:
        model(X)
        work()


def generating_once():
    model = Writer(2, 2)
    model.generate(tokens=100)


def changing_modules():
    encoder, denoiser = nn.Linear(2, 2), nn.Linear(2, 2)
    encoder(X), encoder(X)
    while True:
        denoiser(X)


def fused():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    fast_path = torch._transformer_encoder_layer_fwd
    torch._transformer_encoder_layer_fwd = lambda *arguments: work() or fast_path(*arguments)
    with torch.no_grad():
        while True:
            layer(torch.ones(1, 2, 4))


def once():
    nn.Linear(2, 2)(X)


class NoNvtx:
    rangePushA = rangePop = staticmethod(lambda *_: 0)


results = {}
torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)  # its imports are slow
PROGRAMS = [accumulating, evaluating, marked, subclassed, scaled, never_stepping, once]
PROGRAMS += [pipeline, changing_modules, fused, generating, generating_once, scripted, traced]
PROGRAMS += [compiled, compiled_in_place, compiled_function, compiled_optimizer, compiled_inside]
for program in PROGRAMS:
    folder = Path(sys.argv[1], program.__name__)
    folder.mkdir()
    tally = os.open(folder / "tally", os.O_WRONLY | os.O_CREAT)
    if not (child := os.fork()):
        torch.cuda.nvtx._nvtx = NoNvtx  # a CPU build has none
        settings = {"folder": str(folder), "control": str(folder), "steps": 5, "warmup": None}
        if program not in (accumulating, evaluating):  # this file would make them all wait
            step_finder.WAIT_FOR_TRAINING_SECONDS = 0
            step_finder.TRAINS = re.compile(b"(?!)")
        settings |= {"duration_seconds": None, "probes": [], "step_name": "step ?1?"}
        settings |= {"warmup_name": "warmup", "marks_steps": False}
        torch_steps.attach(step_finder.Finder(settings))
        program()
        os._exit(0)
    while not (ended := os.waitpid(child, os.WNOHANG)[0]) and not any(folder.glob("enough-*")):
        time.sleep(0.01)
    if not ended:
        os.kill(child, signal.SIGTERM)
    steps = [
        json.loads(line) for f in folder.glob("steps-*") for line in f.read_text().splitlines()
    ]
    measured = [step for step in steps if step["name"] == "auto step"]
    measured = [
        s["found_by"].split(",")[0] for s in measured if s["attempt"] == measured[-1]["attempt"]
    ]
    results[program.__name__] = [*set(measured), len(measured), (folder / "tally").stat().st_size]
print(json.dumps(results))
