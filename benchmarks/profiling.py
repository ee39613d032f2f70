"""Runs `invoke profile` for a benchmark. Several can run at once, since they share no lock."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import cast

from gpulab.errors import GpulabError, last_lines
from gpulab.project import project_root
from gpulab.session.summary_format import Summary

NEEDS = "The programs need torch, transformers, Lightning, JAX, optax, pandas and sklearn."


def profile(python: str, command: str, cwd: Path, out: Path, passes: str, *more: str) -> Summary:
    flags = ["--host=local", f"--python={python}", f"--passes={passes}", "--json"]
    flags += [f"--command={command}", f"--out={out}", *more]
    (locks := out.with_suffix(".locks")).mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "invoke", "--search-root", project_root(), "profile", *flags],
        cwd=cwd,
        env=os.environ | {"GPULAB_LOCKS": str(locks)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise GpulabError(f"{out.name} could not be profiled.", NEEDS, last_lines(done.stderr))
    return cast(Summary, json.loads(done.stdout))
