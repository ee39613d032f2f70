"""Programs that pip cannot supply, installed from conda-forge into gpulab's cache."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from gpulab.common.cache import cached, entry, home, is_complete
from gpulab.errors import GpulabError
from gpulab.remote import commands

CHANNEL = "conda-forge"


def installed(name: str, packages: Sequence[str]) -> Path | None:
    prefix = entry(f"programs/{name}", packages)
    return prefix if is_complete(prefix) else None


def install(name: str, packages: Sequence[str]) -> Path:
    """Install these packages once, and return their prefix, whose programs are in its bin/."""
    return cached(f"programs/{name}", packages, lambda prefix: _install(packages, prefix))


def _install(packages: Sequence[str], prefix: Path) -> None:
    installer = [sys.executable, "-P", "-m", "gpulab.conda_install"]
    done, said = commands.ask(
        *installer, CHANNEL, prefix, home() / "conda", *packages, timeout=None
    )
    if not done:
        shutil.rmtree(prefix, ignore_errors=True)
        problem = f"Could not install {', '.join(packages)} from {CHANNEL}."
        raise GpulabError(problem, "Check the network and try again.", said)
