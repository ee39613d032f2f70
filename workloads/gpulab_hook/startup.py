"""Python runs this at start-up, through a sitecustomize.py that a pass puts on PYTHONPATH.

It looks for steps only once the program has imported PyTorch or JAX.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

HERE = __file__.rsplit(os.sep, 2)[0]


def watch_frameworks(settings: Any) -> None:
    from gpulab_hook.patching import on_import

    def ask_for_time() -> None:
        """Tell the runner to wait, since importing torch alone can take longer than --duration."""
        with contextlib.suppress(KeyError, OSError):
            os.close(os.open(f"{settings['control']}/hooked-{os.getpid()}", os.O_CREAT, 0o644))

    @functools.cache
    def finder() -> Any:
        return importlib.import_module("gpulab_hook.step_finder").Finder(settings)

    def attach(framework: Any) -> None:
        name = framework.__name__
        if "GPULAB_SAMPLER" in os.environ:
            importlib.import_module("gpulab_hook.sampler").start()
        if "steps" in settings:
            importlib.import_module(f"gpulab_hook.{name}_steps").attach(finder())
        elif "window" in settings and name == "torch":
            probe = importlib.import_module("gpulab_hook.probes.cuda_profiler")
            probe.follow_window(settings["window"])

    for name in ("torch", "jax"):
        on_import(name, attach, before=ask_for_time)


def run_the_one_we_hide() -> None:
    others = [folder for folder in sys.path if folder != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def import_from_the_copies(prefix: str, *originals: str) -> None:
    """Point editable installs at the copies, or their code would write in the user's folder."""

    def moved(path: str) -> str:
        is_inside = any(f"{path}/".startswith(f"{folder}/") for folder in originals)
        is_installed = any(part in path for part in ("site-packages", "/lib/python", HERE))
        return (
            prefix + path if is_inside and not (is_installed or path.startswith(prefix)) else path
        )

    sys.path[:] = map(moved, sys.path)
    for name, module in list(sys.modules.items()):
        places = getattr(module, "MAPPING", {}) if name.startswith("__editable__") else {}
        places.update({package: moved(path) for package, path in places.items()})


if "GPULAB_COPIES" in os.environ:
    import_from_the_copies(*json.loads(os.environ["GPULAB_COPIES"]))
if "GPULAB_EXITS" in os.environ:
    from gpulab_hook import exit_note

    exit_note.watch(os.environ["GPULAB_EXITS"], bool(os.environ.pop("GPULAB_WATCHED", None)))
if "GPULAB_HOOK" in os.environ:
    watch_frameworks(json.loads(os.environ["GPULAB_HOOK"]))
if "GPULAB_FIXES" in os.environ:
    from gpulab_hook import patching, tuned

    patching.on_import("torch", tuned.apply)
run_the_one_we_hide()
