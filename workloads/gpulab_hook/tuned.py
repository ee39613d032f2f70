"""Runs the file of fixes that a pass gives in GPULAB_FIXES, as the program's own import would."""

from __future__ import annotations

import os
import sys
import types
from pathlib import Path
from traceback import StackSummary

from gpulab_hook import call_stacks

_fixes = types.ModuleType("gpulab_hook.fix_file")


def apply(*_: object) -> None:
    if source := os.environ.get("GPULAB_FIXES"):
        sys.modules[_fixes.__name__] = _fixes  # where torch.compile looks for its names
        exec(compile(source, Path(__file__).with_name("fix_file.py"), "exec"), vars(_fixes))


def applied() -> dict[str, list[dict[str, object]]]:
    """Return the program's own lines at which each fix has changed something."""
    places = {}
    for fix, notes in getattr(_fixes, "applied", {}).items():
        found = filter(None, map(_place, notes.values()))
        if notes:
            places[fix] = list({(each["file"], each["line"]): each for each in found}.values())
    return places


def _place(stack: StackSummary) -> dict[str, object] | None:
    """`through` lists the files of libraries, other than PyTorch, that the line went through."""
    through: list[str] = []
    for frame in reversed(stack):
        if call_stacks.is_users(frame.filename):
            own = {"file": frame.filename, "line": frame.lineno, "function": frame.name}
            return {**own, "through": through}
        _, is_installed, file = frame.filename.rpartition("-packages/")
        if is_installed and not file.startswith("torch/"):
            through.insert(0, file)
    return None


def withdrawn() -> dict[str, str]:
    return getattr(_fixes, "withdrawn", {})


def chosen() -> dict[str, object]:
    return getattr(_fixes, "chosen", {})
