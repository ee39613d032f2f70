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
    """Not the venv's own bin/: its `python` would hide the one that the user's programs need."""
    invoke = Path(sys.executable).with_name("invoke")

    def write_launcher(folder: Path) -> None:
        (folder / "invoke").write_text(f'#!/bin/sh\nexec {shlex.quote(str(invoke))} "$@"\n')
        (folder / "invoke").chmod(0o755)

    folders = [cached("programs/launchers", str(invoke), write_launcher), ensure_pulumi().parent]
    return f'export PATH={shlex.quote(str(folders[0]))}:"$PATH":{shlex.quote(str(folders[1]))}'
