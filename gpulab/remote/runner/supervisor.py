"""The process that owns a pass: its GPU locks, its deadline, its status and the clean-up."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from gpulab.common import disk_space
from gpulab.common.cache import home, write_json
from gpulab.common.redaction import secret_values
from gpulab.errors import DiskFull, GpulabError
from gpulab.remote import files, guardian, processes
from gpulab.remote.runner import dcgm, nsight_launch, runs, sampler, scrubbing
from gpulab.remote.runner.control import CONTROL, DISK_FULL, STATUS
from gpulab.remote.runner.job_types import Job, Run, Status
from gpulab.remote.runner.launcher import Launcher
from gpulab.remote.workspace.leases import Leases, Written
from gpulab.remote.workspace.pass_folder import Workspace, fresh

LONGEST_TIMER_SECONDS = 10**8
LATE_EXPORT_SECONDS = 30
# If this variable's value turns up in a report, so has an environment.
CANARY = "GPULAB_CANARY"
RESERVE, RESERVE_BYTES = ".reserve", 64 << 10  # room for the last status, should the disk fill
DROPPED = (
    "{} was read and then deleted, since it could not be kept free of secrets. "
    "docs/reference/passes.md says what that takes."
)


class Ended(Exception):
    """The pass is cut short; the argument is its final state."""


def supervise(folder: str, job: Job) -> None:
    """Do the job, and leave its status in the folder."""
    exports, counter_check = job.get("exports", []), job.get("counter_check")

    def end(number: int, _frame: object) -> None:
        _ignore_signals()
        raise Ended("timed out" if number == signal.SIGALRM else "stopped")

    signal.signal(signal.SIGTERM, end)
    signal.signal(signal.SIGALRM, end)
    marks = {name: uuid.uuid4().hex for name in (guardian.PASS_ID, CANARY)}
    launcher = Launcher(Path(folder), {}, [], job.get("cwd"))
    status: Status = {"state": "waiting"}
    with contextlib.ExitStack() as held:
        try:
            (Path(folder) / RESERVE).write_bytes(os.urandom(RESERVE_BYTES))
            hooks = [files.store("hook", job["hook"])] if "hook" in job else []
            env = {**_own_temporary_folder(), **job["env"], **marks}
            launcher.env = _variables(env, PATH=job["path_first"], PYTHONPATH=hooks)
            launcher.secrets = secret_values(launcher.env, job.get("secrets", []))
            launcher.tool_env = nsight_launch.tool_variables(launcher, job.get("tool_preload"))
            locks = [held.enter_context(_lock_file(gpu)) for gpu in sorted(job["gpus"])]
            launcher.on_start = held.enter_context(guardian.guarding(marks))
            processes.adopt_orphans()
            _acquire(locks, Path(folder) / STATUS)
            status = {"state": "running", "started_ns": time.time_ns()}
            write_json(Path(folder) / STATUS, status)
            signal.setitimer(signal.ITIMER_REAL, min(job["timeout_seconds"], LONGEST_TIMER_SECONDS))
            with contextlib.ExitStack() as measuring:
                if counter_check:
                    measuring.enter_context(dcgm.paused(launcher, counter_check))
                measuring.enter_context(sampler.sampling(launcher.folder, job["gpus"]))
                status.update(_run_in_turn(launcher, job))
            for export in exports:
                runs.export(launcher, export)
            _check_room(launcher)
            _ignore_signals()
        except Ended as ended:
            status.update({"state": ended.args[0], "exit_code": None})
            launcher.end_all()
            if counter_check and status["state"] == "timed out":
                for export in exports:
                    runs.export(launcher, export, LATE_EXPORT_SECONDS)
        except (OSError, GpulabError) as error:
            _ignore_signals()
            status.update(_explain(launcher, error))
        launcher.end_all()
    (Path(folder) / RESERVE).unlink(missing_ok=True)
    _remove_secrets(launcher, job.get("compressed", {}), marks[CANARY], status)
    write_json(Path(folder) / STATUS, {**status, "problem": launcher.problem})


def _run_in_turn(launcher: Launcher, job: Job) -> Status:
    """Return the status of the last run, or of the first that fails."""
    status: Status = {}
    leases = Leases()
    for run in job["runs"]:
        earlier = set(launcher.folder.iterdir())
        while True:
            try:
                status = _run(launcher, run, job.get("workspace"), leases)
                break
            except Written as written:
                for path in set(launcher.folder.glob("[!.]*")) - earlier:
                    if path.suffix != ".log" and path.name != sampler.FILE:
                        path.unlink()
                launcher.note(f"starting again with a copy of {written}, which the program writes")
        if status["exit_code"]:
            break
    return status


def _run(launcher: Launcher, run: Run, workspace: Workspace | None, leases: Leases) -> Status:
    with contextlib.ExitStack() as held:
        held.callback(shutil.rmtree, launcher.folder / CONTROL, ignore_errors=True)
        if workspace:
            copy = fresh(workspace, launcher.note, leases)
            launcher.env["PWD"] = launcher.cwd = held.enter_context(copy)
        try:
            status = runs.run(launcher, leases, run)
        finally:
            launcher.end_all()
        leases.check()
        _check_room(launcher)  # while what filled the disk is still there
        return status


def _check_room(launcher: Launcher) -> None:
    """Fail if the disk is full: a tool that cannot write may silently leave half a trace."""
    launcher.check_logs()
    if disk_space.is_full(launcher.folder):
        raise disk_space.full_disk(launcher.folder)


def _explain(launcher: Launcher, error: OSError | GpulabError) -> Status:
    """Note why the pass could not go on, and return its status."""
    if isinstance(error, OSError):
        error = disk_space.explain(error, launcher.folder) or error
    launcher.note(str(error))
    state = DISK_FULL if isinstance(error, DiskFull) else "exited"
    if not isinstance(error, GpulabError):
        return {"state": state, "exit_code": 127}
    launcher.problem = launcher.without_secrets(error.cause)
    return {"state": state, "exit_code": 127, "advice": launcher.without_secrets(error.next_step)}


def _remove_secrets(
    launcher: Launcher, compressed: dict[str, str], canary: str, status: Status
) -> None:
    folder, signs = launcher.folder, [*launcher.secrets, canary.encode()]
    for report, export in compressed.items():
        was_dropped = scrubbing.drop_unless_clean(folder / report, folder / export, signs)
        if was_dropped and status["exit_code"] == 0:
            launcher.problem = launcher.problem or DROPPED.format(report)
    scrubbing.scrub(folder, launcher.secrets)


def _variables(env: dict[str, str | None], **first: Sequence[str]) -> dict[str, str]:
    """Merge our variables and `env`, where None unsets, and put folders first on search paths."""
    merged = {"PATH": os.defpath, **os.environ, **env}
    for name, folders in first.items():
        if folders:
            merged[name] = os.pathsep.join(filter(None, [*folders, merged.get(name)]))
    return {name: value for name, value in merged.items() if value is not None}


def _own_temporary_folder() -> dict[str, str]:
    """Set TMPDIR if the usual one is noexec: Triton and others load what they have built there."""
    if not os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0):
        return {}
    (home() / "tmp").mkdir(mode=0o700, exist_ok=True)
    return {"TMPDIR": str(home() / "tmp")}


def _ignore_signals() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)


@contextlib.contextmanager
def _lock_file(gpu: str) -> Iterator[IO[str]]:
    """Open the lock that lets one pass at a time use a GPU, across all of the host's users."""
    # TMPDIR may be each user's own, so /tmp comes first.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get("GPULAB_LOCKS") or shared) / f"gpulab-{gpu}.lock"
    # Linux refuses O_CREAT on another user's file in /tmp, so creating is a step of its own.
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    with path.open() as lock:
        os.set_inheritable(lock.fileno(), True)  # by the guardian
        yield lock


def _acquire(locks: list[IO[str]], status_file: Path) -> None:
    for lock in locks:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            write_json(status_file, {"state": "waiting"})
            fcntl.flock(lock, fcntl.LOCK_EX)
