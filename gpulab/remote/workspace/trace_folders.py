"""The folders in which programs that were launched with the tracer asleep keep their traces."""

from __future__ import annotations

import math
import time
from pathlib import Path

from gpulab.common.cache import home, private_folder, read_or_empty, write_json


def create(name: str) -> str:
    return str(private_folder(home() / "launched" / name))


def names() -> list[str]:
    return sorted(path.name for path in home().glob("launched/*"))


def files(name: str) -> list[str]:
    return [str(path) for path in (home() / "launched" / name).glob("trace-*")]


def request(name: str, host_name: str, seconds: int) -> None:
    """Ask the tracers of one machine to record for so long. Others may share the folder."""
    write_json(_request_file(name, host_name), int((time.time() + seconds) * 1000))


def requested_seconds(name: str, host_name: str) -> int:
    """Return what is left of the latest request."""
    until_ms = int(read_or_empty(_request_file(name, host_name)) or 0)
    return max(0, math.ceil(until_ms / 1000 - time.time()))


def _request_file(name: str, host_name: str) -> Path:
    return home() / "launched" / name / f"request-{host_name}"
