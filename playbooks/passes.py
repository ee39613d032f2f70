"""The passes of a session. CUPTI serves one tool in a process, so each is a run of its own."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpulab.errors import GpulabError, suggest
from gpulab.readers import trace
from gpulab.readers.pytorch import read_pytorch
from gpulab.session.tables import TableWriter

RESULT = "result.json"
TORCH_TRACE = "torch-trace.json.gz"


@dataclass(frozen=True)
class Launch:
    """What a pass adds to the workload's own command and environment."""

    arguments: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PassKind:
    launch: Callable[[str, str | None], Launch]  # from its folder and the tracer, both on the host
    read: Callable[[Path, TableWriter], None]
    uses_tracer: bool = False
    needs_gpu: bool = False
    needs_built_in: bool = False


def _launch_baseline(folder: str, tracer: str | None) -> Launch:
    """NVTX alone: the library times the step marks and never loads CUPTI."""
    if not tracer:
        return Launch()
    return Launch(env={"NVTX_INJECTION64_PATH": tracer, "GPULAB_TRACE_DIR": folder})


def _launch_trace(folder: str, tracer: str | None) -> Launch:
    return Launch(env=_launch_baseline(folder, tracer).env | {"CUDA_INJECTION64_PATH": str(tracer)})


def _launch_torch(folder: str, tracer: str | None) -> Launch:
    return Launch(arguments=["--torch-trace", f"{folder}/{TORCH_TRACE}"])


def _read_trace(folder: Path, tables: TableWriter) -> None:
    trace.read_traces(list(folder.glob(trace.PATTERN)), tables)


def _read_baseline(folder: Path, tables: TableWriter) -> None:
    """Where there is no NVTX, a built-in workload's own clock serves."""
    if any(folder.glob(trace.PATTERN)) or not (folder / RESULT).exists():
        return _read_trace(folder, tables)
    for timed in json.loads((folder / RESULT).read_bytes())["ranges"]:
        tables.add("ranges", process=0, domain="", **timed)
    return None


def _read_torch(folder: Path, tables: TableWriter) -> None:
    read_pytorch(folder / TORCH_TRACE, tables)


PASSES = {
    "baseline": PassKind(_launch_baseline, _read_baseline, uses_tracer=True),
    "trace": PassKind(_launch_trace, _read_trace, uses_tracer=True, needs_gpu=True),
    "torch": PassKind(_launch_torch, _read_torch, needs_built_in=True),
}


def parse_names(text: str | None) -> list[str]:
    names = (text or "").lower().replace(",", " ").split()
    for name in names:
        if name not in PASSES:
            raise GpulabError(f"There is no pass named {name!r}.", suggest(name, PASSES))
    return [name for name in PASSES if name in names]


def choose(requested: list[str], on_gpu: bool, built_in: bool) -> list[str]:
    for name in requested:
        if PASSES[name].needs_gpu and not on_gpu:
            raise GpulabError(
                f"The {name} pass needs a GPU, and the host has none.",
                "Leave out --passes, or use a lab (invoke up) or --host USER@HOST.",
            )
        if PASSES[name].needs_built_in and not built_in:
            raise GpulabError(f"The {name} pass works with --model only.", "Leave it out.")
    return requested or ["baseline", *(["trace"] if on_gpu else ["torch"] if built_in else [])]
