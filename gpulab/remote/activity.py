"""Whether anybody is using this machine: passes, transfers, terminals and GPU work."""

from __future__ import annotations

import contextlib
import fcntl
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpulab.remote.commands import ask

AGENT = re.compile(r"(?P<home>.*)/agents/agent-\w+\.pyz")
PASSIVE_VERBS = ("monitor", "jupyter")
COPIER = re.compile(r"(^|/)(scp|sftp-server|rsync)$|@internal-sftp")
# An idle notebook holds the GPU too, but uses less of a core than this.
BUSY_CORE_SHARE = 0.02
TICKS_A_SECOND = 100


@dataclass(frozen=True)
class Snapshot:
    taken: float
    agent_verbs: set[str]
    passes: list[int]
    last_keystroke: float
    bytes_copied: dict[int, int]
    gpu_utilization: int
    gpu_process_ticks: dict[int, int]


def snapshot() -> Snapshot:
    commands = dict(_command_lines())
    copiers = [pid for pid, argv in commands.items() if COPIER.search(argv[0])]
    return Snapshot(
        taken=time.monotonic(),
        agent_verbs={verb for _, verb in agents()},
        passes=supervisors(),
        last_keystroke=_last_keystroke(),
        bytes_copied={pid: _bytes_moved(pid) for pid in copiers},
        gpu_utilization=max(_nvidia_numbers("--query-gpu=utilization.gpu"), default=0),
        gpu_process_ticks={pid: _ticks(pid) for pid in _nvidia_numbers("--query-compute-apps=pid")},
    )


def between(before: Snapshot, now: Snapshot) -> str | None:
    """What kept the machine in use, if anything did."""
    # MIG reports no utilisation, so a process on the GPU that also uses the CPU counts as well.
    busy_ticks = BUSY_CORE_SHARE * TICKS_A_SECOND * (now.taken - before.taken)
    computing = any(
        ticks - before.gpu_process_ticks.get(pid, 0) > busy_ticks
        for pid, ticks in now.gpu_process_ticks.items()
    )
    signs = {
        "a pass": now.passes,
        "a gpulab task": now.agent_verbs.difference(PASSIVE_VERBS),
        "a transfer": now.bytes_copied.items() - before.bytes_copied.items(),
        "terminal input": now.last_keystroke > before.last_keystroke,
        # With no process on it, each query starts the GPU up, and that can read as utilisation.
        "GPU work": (now.gpu_utilization and now.gpu_process_ticks) or computing,
    }
    return next((name for name, seen in signs.items() if seen), None)


def supervisors() -> list[int]:
    """The process IDs of the running passes' supervisors, whoever started them."""
    homes = {home for home, _ in agents()}
    patterns = ("sessions/*/.alive", "sessions/*/*/.alive")
    markers = [path for home in homes for pattern in patterns for path in home.glob(pattern)]
    return sorted({pid for pid in map(_holder, markers) if pid})


def _holder(marker: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError), marker.open() as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = int(alive.read())
            # Root acts on this number, so it may name only a process of the file's owner.
            if Path(f"/proc/{pid}").stat().st_uid == marker.lstat().st_uid:
                return pid
    return None


def agents() -> Iterator[tuple[Path, str]]:
    """The gpulab folder and the verb of each running agent. A supervisor is one of them."""
    for _, argv in _command_lines():
        for program, verb in zip(argv, argv[1:]):
            found = AGENT.fullmatch(program)
            if found:
                yield Path(found["home"]), verb


def _command_lines() -> Iterator[tuple[int, list[str]]]:
    for process in Path("/proc").glob("[0-9]*"):
        yield int(process.name), _read(process / "cmdline").split("\0")


def _last_keystroke() -> float:
    """A terminal's access time moves with input and not with output; `w` reads the same.

    In JupyterLab, typing and running cells show as automatic saves.
    """
    times = [0.0]
    for terminal in Path("/dev/pts").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            times.append(terminal.stat().st_atime)
    for home in {home for home, verb in agents() if verb == "jupyter"}:
        with contextlib.suppress(OSError):
            times += [path.stat().st_mtime for path in home.glob("notebooks/**/*.ipynb")]
    return max(times)


def _bytes_moved(pid: int) -> int:
    return sum(map(int, re.findall(r"[rw]char: (\d+)", _read(Path(f"/proc/{pid}/io")))))


def _ticks(pid: int) -> int:
    after_name = _read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return sum(map(int, after_name[11:13]))  # user and system time


def _nvidia_numbers(query: str) -> list[int]:
    table = ask("nvidia-smi", query, "--format=csv,noheader,nounits")[1]
    return [int(number) for number in re.findall(r"^ *(\d+) *$", table, re.MULTILINE)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # the process has just ended
        return ""
