"""Plain `pulumi` and `invoke` on the PATH."""

import shlex
import sys
from pathlib import Path

from gpulab.lab import stack
from gpulab.progress import stage
from gpulab.project import project_root
from gpulab.remote.cache import cached


def ensure_pulumi() -> Path:
    if found := stack.find_pulumi():
        return found
    with stage("Installing Pulumi"):
        return stack.install_pulumi()


def exports() -> str:
    """Launchers, since the programs' own folders hold a `python` that would hide the user's."""
    launchers = {
        "invoke": _launcher(Path(sys.executable).with_name("invoke"), _offer_tasks()),
        "pulumi": _launcher(ensure_pulumi(), _offer_passphrase()),
    }

    def write_launchers(folder: Path) -> None:
        for name, text in launchers.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)

    folder = cached("programs/launchers", launchers, write_launchers)
    return f'export PATH={shlex.quote(str(folder))}:"$PATH"'


def _launcher(program: Path, preamble: str = "") -> str:
    return f'#!/bin/sh\n{preamble}exec {shlex.quote(str(program))} "$@"\n'


def _offer_tasks() -> str:
    """Ours are found from any folder that has no tasks.py of its own."""
    return f'[ -e tasks.py ] || set -- --search-root {shlex.quote(str(project_root()))} "$@"\n'


def _offer_passphrase() -> str:
    """The one that `invoke up` makes: only in this project, and never over the user's own."""
    root, file = shlex.quote(str(project_root())), shlex.quote(str(stack.passphrase_file()))
    given = "".join(f"${{{name}+set}}" for name in stack.PASSPHRASE_VARIABLES)
    return (
        f'[ -z "{given}" ] && [ . -ef {root} ] && [ -f {file} ] &&\n'
        f"  export PULUMI_CONFIG_PASSPHRASE_FILE={file}\n"
    )
