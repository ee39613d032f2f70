"""Profiles two models, and sets each figure beside the one that PyTorch's own tools give."""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.analysis import Result, Show
from benchmarks.profiling import NEEDS, invoke
from gpulab.analysis.model.modules import NO_MODULE
from gpulab.errors import GpulabError, last_lines
from gpulab.project import project_root
from gpulab.remote import commands
from gpulab.report.wording import basis_of
from gpulab.session.manifest import Manifest
from gpulab.session.summary_format import Summary
from gpulab.units import format_share, format_time

PROGRAM = project_root() / "benchmarks/model/programs/train.py"
MODELS = ("transformer", "resnet")
SMALLEST_SHARE = 0.01


def measure(python: str, folder: Path, show: Show) -> Result:
    result: Result = {}
    for model in MODELS:
        show(model)
        command = shlex.join([python, PROGRAM.name, model])
        out, passes = folder / model, "--passes=baseline,trace,torch"
        summary = invoke("profile", python, command, PROGRAM.parent, out, passes, on=None)
        has_worked, printed = commands.ask(python, PROGRAM, model, "truth", timeout=None)
        if not has_worked:
            raise GpulabError(f"The {model} could not measure itself.", NEEDS, last_lines(printed))
        (folder / f"{model}.json").write_text(printed)
        figures = compared(summary, json.loads(printed))
        result |= {f"{model}: {name}": figure for name, figure in figures.items()}
    return result


def compared(summary: Summary, truth: dict[str, Any]) -> dict[str, str]:
    flops, memory = summary["flops"], summary["memory"]
    assert flops and memory, "The torch pass gives both."
    ours: Counter[str] = Counter()
    for row in summary["gpu_by_operator"]:
        ours[row["name"]] += row["gpu_ns"] + row["copy_ns"]
    theirs = Counter(truth["operator_ns"])
    steps = basis_of(summary).steps
    large = [name for name, ns in theirs.items() if ns >= SMALLEST_SHARE * theirs.total()]
    ratios = {name: ours[name] / steps / theirs[name] for name in large}
    worst = max(ratios, key=lambda name: abs(ratios[name] - 1))
    roots = [row for row in summary["gpu_by_module"] if not row["depth"]]
    in_modules = sum(row["backward_ns"] for row in roots if row["name"] != NO_MODULE)
    return {
        "worst operator over torch.profiler": f"{ratios[worst]:.3f} ({worst}, of {len(large)})",
        "FLOPs over FlopCounterMode": f"{flops['per_step'] / truth['flops']:.4f}",
        "peak over max memory allocated": f"{memory['peak_bytes'] / truth['peak_bytes']:.4f}",
        "backward time with a module": format_share(
            in_modules / sum(row["backward_ns"] for row in roots)
        ),
        "largest batch": f"{memory['largest_batch']} predicted, {truth['largest_batch']} found",
        "torch pass less start-up": _beyond_start_up(summary),
    }


def _beyond_start_up(summary: Summary) -> str:
    """Take the start-up to be all of the baseline pass but its measured steps."""
    passes, steps = Manifest.load(Path(summary["session"])).passes, summary["steps"]
    start_up_ns = (passes["baseline"].wall_ns or 0) - steps["count"] * steps["mean_ns"]
    return format_time((passes["torch"].wall_ns or 0) - start_up_ns)
