"""Plain `pulumi` and `invoke` on the PATH."""

import shlex
import sys
from pathlib import Path

from gpulab.lab import stack
from gpulab.progress import stage
from gpulab.remote.cache import cached


def ensure_pulumi() -> Path:
    if found := stack.find_pulumi():
        return found
    with stage("Installing Pulumi"):
        return stack.install_pulumi()


def exports() -> str:
    """Launchers, since the programs' own folders hold a `python` that would hide the user's."""
    programs = [str(Path(sys.executable).with_name("invoke")), str(ensure_pulumi())]

    def write_launchers(folder: Path) -> None:
        for program in programs:
            launcher = folder / Path(program).name
            launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(program)} "$@"\n')
            launcher.chmod(0o755)

    folder = cached("programs/launchers", programs, write_launchers)
    return f'export PATH={shlex.quote(str(folder))}:"$PATH"'
