"""The folders in which programs that were launched with the tracer asleep keep their traces."""

from __future__ import annotations

import time

from gpulab.common.cache import home, private_folder, write_json


def create(name: str) -> str:
    return str(private_folder(home() / "launched" / name))


def names() -> list[str]:
    return sorted(path.name for path in home().glob("launched/*"))


def files(name: str) -> list[str]:
    return [str(path) for path in (home() / "launched" / name).glob("trace-*")]


def request(name: str, host_name: str, seconds: int) -> None:
    """Ask the tracers of one machine to record for so long. Others may share the folder."""
    until_ms = round((time.time() + seconds) * 1000)
    write_json(home() / "launched" / name / f"request-{host_name}", until_ms)
