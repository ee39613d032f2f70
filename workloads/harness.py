"""What every workload shares: its flags, the marked steps, and the result file."""

import argparse
import hashlib
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gpulab_hook import sampler, tuned
from gpulab_hook.probes import Probes
from gpulab_hook.wall_clock import now_ns
from torch import distributed

FORMAT_VERSION = 1
SEED = 0
DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
PROGRESS_SECONDS = 1

Options = argparse.Namespace


@dataclass(frozen=True)
class Outputs:
    """Enough to tell whether two variants compute the same, if their `inputs` are equal."""

    inputs: dict[str, object]
    tokens: list[int]
    values: list[float]
    finite: bool

    def as_json(self) -> dict[str, object]:
        return vars(self) | ({} if self.finite else {"values": []})  # JSON has no NaN


@dataclass(frozen=True)
class Job:
    step: Callable[[], None]
    outputs: Callable[[], Outputs]
    items_per_step: int  # over all ranks
    item: str
    details: dict[str, object]
    least_warmup: int = 0
    steps_done: int = 0  # by the run that this one resumes
    # Called between steps with whether one is due. It has the last word.
    go_on: Callable[[bool], bool] = bool


class Marks:
    """Names a stretch of the program for every tool, and times it for hosts with no NVTX."""

    def __init__(self, device: str, keep: bool = True) -> None:
        self.on_gpu, self.keep = device == "cuda", keep
        self.ranges: list[dict[str, object]] = []

    @contextmanager
    def range(self, name: str) -> Iterator[None]:
        with ExitStack() as marks:
            marks.enter_context(torch.profiler.record_function(name))
            if self.on_gpu:
                marks.enter_context(torch.cuda.nvtx.range(name))
            start_ns, began = now_ns(), time.perf_counter_ns()
            yield
            duration_ns = time.perf_counter_ns() - began
        if self.keep:
            timed = {"name": name, "start_ns": start_ns, "duration_ns": duration_ns}
            self.ranges.append(timed | {"pid": os.getpid(), "thread": threading.get_native_id()})


class Parser(argparse.ArgumentParser):
    """A workload's flags. Its switches are those that catalogue.toml lists for it."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, allow_abbrev=False)
        self.set_defaults(switches=[])
        flag = self.add_argument
        flag("--device", choices=["cuda", "cpu"], default="cuda")
        flag("--steps", type=int, default=10)
        flag("--duration", type=float, help="measure for this many seconds instead")
        flag("--warmup", type=int, default=2)
        flag("--result", type=Path, help="write versions, step times and outputs here, as JSON")
        flag("--probe", action="append", default=[], help="run this probe too, beside --result")
        self.switch("seed", SEED)
        self.switch("batch")
        self.switch("dtype", "fp32", *DTYPES)
        self.switch("graphs", "off", "on")
        self.switch("compile", "off", "on")

    def switch(self, name: str, default: int | str | None = None, *others: str) -> None:
        """Add a switch: a number, or one of some words. With no default, the workload chooses."""
        self.get_default("switches").append(name)
        if others:
            words = [word for word in dict.fromkeys([default, *others]) if word]
            self.add_argument(f"--{name}", default=default, choices=words)
        else:
            self.add_argument(f"--{name}", default=default, type=int)


def rank_and_ranks() -> tuple[int, int]:
    if not distributed.is_initialized():
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def run(parser: Parser, make_job: Callable[[Options, Marks], Job]) -> None:
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} cannot use this host's GPU: it is a CPU build, it needs a "
            "newer driver, or CUDA_VISIBLE_DEVICES hides the GPU."
        )
    if options.dtype == "tf32":
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(options.seed)
    marks = Marks(options.device, keep=bool(options.result))
    sampler.start()  # before a loader forks its workers
    try:
        folder = str(options.result.parent if options.result else Path.cwd())
        names = ["outputs", "peak_memory", *options.probe]
        probes = Probes(names, folder, lambda: job.outputs().as_json())
        tuned.apply()
        job = make_job(options, marks)
        _take_steps(job, options, marks, probes)
        probes.prepare()  # a run that was resumed at its end has taken no step
        results: Any = probes.stop()
        if options.result:
            _write_result(job, options, marks, results)
    except torch.cuda.OutOfMemoryError as error:
        sys.exit(f"{error}\nThe GPU ran out of memory. Try a smaller batch, or a 16-bit dtype.")
    if distributed.is_initialized():
        distributed.destroy_process_group()
    if not results["outputs"]["finite"]:
        sys.exit("The model's outputs are not finite, so its speed would mean nothing.")


def _take_steps(job: Job, options: Options, marks: Marks, probes: Probes) -> None:
    warmup = max(options.warmup, job.least_warmup)
    steps = sys.maxsize if options.duration else options.steps
    first = job.steps_done - warmup
    deadline, told = float("inf"), -float("inf")
    for index in itertools.count(first):
        if not job.go_on(index < steps and time.monotonic() < deadline):
            break
        if index == -1:
            probes.prepare()
        if index == max(first, 0):
            probes.start()
            deadline = time.monotonic() + (options.duration or float("inf"))
        if time.monotonic() > told + PROGRESS_SECONDS and rank_and_ranks()[0] == 0:
            told, total = time.monotonic(), "" if options.duration else f" of {steps}"
            print("warming up" if index < 0 else f"step {index + 1}{total}", flush=True)
        name = "warmup" if index < 0 else "step"
        with probes.step(name), marks.range(name):
            job.step()
            if marks.on_gpu:
                torch.cuda.synchronize()


def _scripts_hash() -> str:
    """Hash the script, and the modules beside it that it has imported."""
    here = sorted(Path(__file__).parent.glob("*.py"))
    used = [Path(sys.argv[0]), *(path for path in here if path.stem in sys.modules)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in used)).hexdigest()[:16]


def _write_result(job: Job, options: Options, marks: Marks, results: Any) -> None:
    (rank, ranks), ranges, peak_bytes = rank_and_ranks(), marks.ranges, results["peak_memory_bytes"]
    if ranks > 1:
        gathered: list[Any] = [None] * ranks
        distributed.all_gather_object(gathered, (ranges, peak_bytes))
        ranges = [timed | {"rank": n} for n, (own, _) in enumerate(gathered) for timed in own]
        peak_bytes = max(peak for _, peak in gathered)
    details = {
        **job.details,
        "items_per_step": job.items_per_step,
        "item": job.item,
        "dtype": options.dtype,
        "seed": options.seed,
        "switches": {name: str(getattr(options, name)) for name in options.switches},
        "gpu": torch.cuda.get_device_name() if marks.on_gpu else None,
        "python": sys.version.split()[0],
        "torch": torch.__version__,
        "scripts_hash": _scripts_hash(),
    }
    result = {
        "format_version": FORMAT_VERSION,
        "details": details,
        **results,
        "peak_memory_bytes": peak_bytes,
        "ranges": ranges,
    }
    if rank == 0:
        options.result.write_text(json.dumps(result))
