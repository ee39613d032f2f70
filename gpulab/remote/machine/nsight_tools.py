"""NVIDIA's tools on this host, and what each can do."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

from gpulab.common.cache import entry, write_json
from gpulab.errors import last_lines
from gpulab.remote.commands import ask
from gpulab.remote.machine import nvml

HELP = {"nsys": ["profile", "--help"], "ncu": ["--help"]}
ONE_KERNEL = "gpulab.remote.provision.smoke_test"


class Toolbox(TypedDict):
    cuda: str | None  # the driver's version of it
    one_kernel: list[str]  # a command that launches a kernel and ends
    programs: dict[str, dict[str, object]]


def describe(programs: dict[str, str]) -> Toolbox:
    library = nvml.load() if shutil.which("nvidia-smi") else None
    return {
        "cuda": nvml.cuda_version(library) if library else None,
        # Python treats the agent's archive as a folder of modules.
        "one_kernel": ["env", f"PYTHONPATH={sys.argv[0]}", sys.executable, "-Sm", ONE_KERNEL],
        "programs": {name: _examine_cached(name, path) for name, path in programs.items()},
    }


def _examine_cached(name: str, path: str) -> dict[str, object]:
    """Examine a tool once, as that takes seconds. A broken one is tried anew: it may be mended."""
    note = entry("notes/tool", [path, Path(path).resolve().as_posix(), Path(path).stat().st_mtime])
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(note.read_text()))
    tool = _examine(name, path)
    if not tool["problem"]:
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, tool)
    return tool


def _examine(name: str, path: str) -> dict[str, object]:
    worked, answer = ask(path, "--version")
    version = re.search(r"20\d\d\.\d+\.\d+", answer)
    problem = None if worked and version else f"{path} does not run: {last_lines(answer, 1)}"
    options = sorted(set(re.findall(r"--[a-z][\w-]+", ask(path, *HELP[name])[1])))
    if name == "nsys":
        problem = problem or _import_problem(path)
    elif "--filter-mode" not in options:  # without it, --launch-count=1 means one kernel in all
        problem = problem or f"{path} is too old: gpulab needs Nsight Compute 2023.2 or newer"
    found = version[0] if version else None
    return {"path": path, "version": found, "options": options, "problem": problem}


def _import_problem(nsys: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--trace=nvtx", "--sample=none", "--cpuctxsw=none"]
        options.append(f"--output={folder}/try".replace("%", "%%"))
        answer = ask(nsys, "profile", *options, "true")[1]
        if Path(folder, "try.nsys-rep").exists():
            return None
        if Path(folder, "try.qdstrm").exists():
            return f"{nsys} cannot write reports: its importer is missing, or lacks libdw.so.1"
    return f"{nsys} does not work: {last_lines(answer, 1)}"
