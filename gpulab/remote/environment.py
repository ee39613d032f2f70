"""Python environments, made once for each set of pins."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from gpulab.errors import GpulabError
from gpulab.remote.cache import cached
from gpulab.remote.commands import ask, run

PYTORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def make(name: str, pins: list[str], base: str | None = None) -> str:
    """The interpreter of an environment that holds exactly these packages.

    With `base`, another such interpreter, it also sees that one's packages.
    pip is used because it follows whatever mirror the host is configured with.
    """
    if not importlib.util.find_spec("ensurepip"):
        raise GpulabError(
            "The host's Python cannot make virtual environments.",
            "On the host: sudo apt install python3-venv",
        )

    def fill(folder: Path) -> None:
        run([sys.executable, "-m", "venv", folder], "Could not make a venv.", "Check the disk.")
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--no-deps", "--no-compile"]
        pip += ["--disable-pip-version-check", "--only-binary", ":all:"]
        failure = f"Could not install the {name} packages for Python {sys.version.split()[0]}."
        advice = "Check the host's network and disk, or name an interpreter there with --python."
        cpu_builds = [pin for pin in pins if "+cpu" in pin]
        run([*pip, *(pin for pin in pins if pin not in cpu_builds)], failure, advice)
        if cpu_builds:
            try:
                run([*pip, *cpu_builds], failure, advice)
            except GpulabError:  # unless a mirror has them, only PyTorch's own index does
                run([*pip, "--index-url", PYTORCH_CPU_INDEX, *cpu_builds], failure, advice)
        if base:
            inherited = _site_packages(Path(base).parents[1])
            (_site_packages(folder) / "base.pth").write_text(f"{inherited}\n", encoding="utf-8")

    inputs = [pins, sys.version, sys.base_prefix, *([base] if base else [])]
    return str(cached(f"environments/{name}", inputs, fill) / "bin/python")


def _site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/python*/site-packages"))


def find_python(name: str) -> str:
    """The absolute path of the interpreter that --python names, links kept: a venv needs them."""
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111 (Path would drop a leading ./)
    if not found or ask(found, "-c", "print(6 * 7)") != (True, "42"):
        raise GpulabError(
            f"{name} is not a Python interpreter on the host.",
            "Give --python the full path of one, such as ~/venv/bin/python.",
        )
    return str(Path(found).absolute())
