"""gpulab's folder on a machine, and the things made there once."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

COMPLETE = ".complete"


def home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpulab"
    return Path(os.environ.get("GPULAB_HOME") or default).expanduser().absolute()


def digest(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def entry(kind: str, inputs: object) -> Path:
    return home() / f"{kind}-{digest(inputs)}"


def is_complete(folder: Path) -> bool:
    return (folder / COMPLETE).exists()


def cached(kind: str, inputs: object, make: Callable[[Path], object]) -> Path:
    """The folder that `make` fills for these inputs. An interrupted attempt is begun afresh."""
    folder = entry(kind, inputs)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_complete(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / COMPLETE).touch()
    return folder


def write_files(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Readers see the old document or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)
