"""Runs the file of fixes that a pass gives in GPULAB_FIXES, as the program's own import would."""

from __future__ import annotations

import os
import sys
import types
from pathlib import Path

from gpulab_hook import call_stacks

_fixes = types.ModuleType("gpulab_hook.fix_file")


def apply(*_: object) -> None:
    if source := os.environ.get("GPULAB_FIXES"):
        sys.modules[_fixes.__name__] = _fixes  # where torch.compile looks for its names
        exec(compile(source, Path(__file__).with_name("fix_file.py"), "exec"), vars(_fixes))


def applied() -> dict[str, list[tuple[str, int | None, str]]]:
    """Return the program's own lines at which each fix has changed something."""
    places = {}
    for fix, notes in getattr(_fixes, "applied", {}).items():
        stacks = (
            [f for f in stack if call_stacks.is_users(f.filename)] for stack in notes.values()
        )
        lines = ((own[-1].filename, own[-1].lineno, own[-1].name) for own in stacks if own)
        if notes:
            places[fix] = list(dict.fromkeys(lines))
    return places


def withdrawn() -> dict[str, str]:
    return getattr(_fixes, "withdrawn", {})
