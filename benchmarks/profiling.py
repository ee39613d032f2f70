"""Runs `invoke profile` or `invoke tune` for a benchmark."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.sharing import PYTHONPATH, Machine
from gpulab.errors import GpulabError, last_lines
from gpulab.project import project_root

NEEDS = "docs/benchmarks.md lists the packages that the programs need."


def invoke(
    task: str, python: str, command: str, cwd: Path, out: Path, *flags: str, on: Machine | None
) -> Any:
    """Run it alone, or as a job `on` a machine that it shares."""
    flags += ("--host=local", f"--python={python}", f"--command={command}", f"--out={out}")
    if on:
        flags += (f"--env=PYTHONPATH={PYTHONPATH}",)
    tasks = str(project_root())
    argv = [sys.executable, "-m", "invoke", "--search-root", tasks, task, *flags, "--json"]
    with (log := out.with_suffix(".log")).open("w") as progress:
        options: dict[str, Any] = {"cwd": cwd, "stdout": subprocess.PIPE, "stderr": progress}
        process = (
            on.start(out.name, argv, {}, **options) if on else subprocess.Popen(argv, **options)
        )
        printed, _ = process.communicate()
    if process.returncode:
        raise GpulabError(f"`{task}` failed on {out.name}.", NEEDS, last_lines(log.read_text()))
    return json.loads(printed)
